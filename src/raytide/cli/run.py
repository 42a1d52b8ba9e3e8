"""`raytide run`: a fresh cluster for one job, taken down however the job ends."""

import contextlib
import time
from pathlib import Path

from raytide.cli import render
from raytide.cli.offline import limits, load
from raytide.cli.terminal import Interrupted, Progress, ignore_signals
from raytide.errors import ClusterError, RaytideError
from raytide.jobs.job import Job
from raytide.local import home
from raytide.local.cluster import Cluster
from raytide.local.view import read_events
from raytide.model.reasons import Why
from raytide.model.text import duration

INFRASTRUCTURE_FAILED = 125
POLL_S = 0.1
STATUS_EVERY_S = 0.5


def run(file: Path, command: list[str]) -> int:
    config, began = load(file), time.monotonic()
    with Progress() as progress:
        progress.stage(f"Starting {config.name}, with {limits(config)}")
        cluster = None
        try:
            cluster = Cluster.temporary(config)
            progress.line(f"{cluster.name} is up after {duration(time.monotonic() - began)}")
            code = _attend(cluster, command, progress)
            progress.line(f"The job exited with code {code}")
        except ClusterError as error:
            progress.line(f"raytide: {error}")
            code = INFRASTRUCTURE_FAILED
        finally:
            ignore_signals()
            if cluster:
                progress.stage(f"Taking {cluster.name} down")
                if bill := cluster.down():
                    took = duration(time.monotonic() - began)
                    progress.line(f"{cluster.name} is down after {took}\n{render.bill(bill)}")
    return code


def _attend(cluster: Cluster, command: list[str], progress: Progress) -> int:
    directory = home.cluster_dir(cluster.name)
    record = directory.read()
    assert record
    job, news = Job(directory, record, command), _News(cluster, progress)
    try:
        while True:
            # In this order, so that the last lines are shown before the result.
            code = job.poll()
            for chunk in job.new_output():
                progress.output(chunk)
            news.relay()
            if code is not None:
                return code
            time.sleep(POLL_S)
    except Interrupted:
        progress.stage("Interrupted; stopping the job")
        job.stop()
        with contextlib.suppress(Interrupted, OSError):
            for chunk in job.new_output():
                progress.output(chunk)
        raise


class _News:
    """Relays the controller's events, and says once what will never be placed."""

    def __init__(self, cluster: Cluster, progress: Progress) -> None:
        self._cluster, self._progress = cluster, progress
        self._after, self._due = 1, 0.0  # the first event only says that the controller started
        self._warned: set[str] = set()

    def relay(self) -> None:
        directory = home.cluster_dir(self._cluster.name)
        if (record := directory.read()) is None or record.state != "up":
            why = f": {record.stop_reason}" if record and record.stop_reason else ""
            raise ClusterError(f"{directory.name} was taken down under the job{why}.")
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + STATUS_EVERY_S
        with contextlib.suppress(RaytideError):  # trouble with the store is no reason to stop
            for serial, event in read_events(directory, self._after):
                self._after = serial
                self._progress.line(render.event_line(event))
            status = self._cluster.status()
            self._progress.footer(render.summary(status))
            for waiting in status["waiting"]:
                reason = waiting["reason"]
                if waiting["reason_code"] == Why.NO_TYPE_FITS and reason not in self._warned:
                    self._warned.add(reason)
                    self._progress.line(f"warning: {render.request(waiting)} waits: {reason}")
