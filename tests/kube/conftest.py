import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def named_cluster():
    """These tests replace CRDs, so they take no cluster but the one that was named for them."""
    if not os.environ.get("RAYTIDE_TEST_KUBECONFIG"):
        pytest.exit("Run `make test-kube`, or set RAYTIDE_TEST_KUBECONFIG.", returncode=2)
    os.environ["KUBECONFIG"] = os.environ["RAYTIDE_TEST_KUBECONFIG"]
