import os
import subprocess
import sys
import time

import pytest

from raytide import clock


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


@pytest.fixture(autouse=True)
def clock_that_agrees_with_the_wall(monkeypatch):
    """The wall clock of the machine that runs the tests may have been set since it started."""
    agreeing = clock.Clock(time.time, time.monotonic)
    monkeypatch.setattr(clock, "_machine_clock", lambda: agreeing)
