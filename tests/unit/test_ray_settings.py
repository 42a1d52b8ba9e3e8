"""Ray reports all its shapes of demand where we start it, and a warning is given elsewhere."""

import pytest

from raytide.config.document import Document
from raytide.config.manifests.load import cluster_spec
from raytide.model import ray_settings
from raytide.model.ray_settings import SHAPE_LIMIT
from raytide.monitor.records import MonitorDir
from raytide.providers.process import raystart
from tests.manifests import cluster, group, legacy, template
from tests.support import demand
from tests.unit.monitored import Head, Site


def node_types(manifest):
    config = cluster_spec(Document("", manifest), None).config
    return [config.head, *config.worker_types.values()]


def limits(manifest):
    return [
        variable["value"]
        for node_type in node_types(manifest)
        for variable in node_type.node_config["spec"]["containers"][0]["env"]
        if variable["name"] == SHAPE_LIMIT
    ]


@pytest.mark.parametrize("manifest", [cluster("c", group("a")), legacy("c")])
def test_every_pod_gets_the_settings_and_none_is_replaced_for_them(manifest, monkeypatch):
    assert limits(manifest) == ["-1", "-1"]
    fingerprints = [node_type.fingerprint for node_type in node_types(manifest)]
    monkeypatch.setattr(ray_settings, "DEFAULTS", {})
    assert [node_type.fingerprint for node_type in node_types(manifest)] == fingerprints


def test_the_users_own_setting_wins():
    own = template(env=[{"name": SHAPE_LIMIT, "value": "7"}])
    assert limits(cluster("c", group("a", pod=own))) == ["-1", "7"]
    assert raystart.environment({}, "uid", "node", "a")[SHAPE_LIMIT] == "-1"
    assert raystart.environment({SHAPE_LIMIT: "7"}, "uid", "node", "a")[SHAPE_LIMIT] == "7"


def test_a_monitor_warns_only_while_rays_limit_may_be_hiding_demand(tmp_path, monkeypatch):
    site, directory = Site(tmp_path, monkeypatch), MonitorDir.named("test-dry-run")
    head = site.heads["127.0.0.1:1"] = Head("h")
    # With 150 shapes from a single node, the limit has plainly been raised.
    steps = [(100, True), (150, False), (100, True), (5, False)]

    def take_a_step():
        shapes, is_warned = steps[0]
        head.wants = tuple(demand(1, GPU=n + 1) for n in range(shapes))
        status = directory.status()
        problems = " ".join(problem["message"] for problem in status["problems"])
        if (len(status["waiting"]), f"{SHAPE_LIMIT}=-1" in problems) == (shapes, is_warned):
            steps.pop(0)
        return not steps

    site.run("127.0.0.1:1", take_a_step, dry_run=True)
    assert not steps
