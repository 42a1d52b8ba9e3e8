import os
import subprocess
import sys

import pytest


@pytest.fixture
def cli(tmp_path):
    def run(*arguments, home=tmp_path / "home"):
        return subprocess.run(
            [sys.executable, "-m", "raytide", *map(str, arguments)],
            env={**os.environ, "RAYTIDE_HOME": str(home)},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )

    return run
