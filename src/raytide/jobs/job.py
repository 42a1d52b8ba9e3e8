"""One command, run as a Ray job on a cluster of this machine."""

import contextlib
import re
import secrets
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from raytide.errors import ClusterError
from raytide.files import tail
from raytide.local import head
from raytide.local.home import ClusterDir, Record
from raytide.raylink.jobs import JobInfo, JobsApi, JobUnknownError

SILENCE_LIMIT_S = 60.0
STOP_WAIT_S = 5.0
CHUNK_BYTES = 2**20


class Job:
    def __init__(self, directory: ClusterDir, record: Record, command: Sequence[str]) -> None:
        self._api = JobsApi(directory.access(record, record.dashboard_address))
        self._id = f"raytide-{secrets.token_hex(6)}"
        logs = head.temp_dir(record) / "session_latest/logs"
        self._log = logs / f"job-driver-{self._id}.log"
        self._supervisor_log = logs / f"jobs/supervisor-{self._id}.log"
        # Ray opens the log with lines of its own. The command's output follows this marker.
        self._marker = f"\n{self._id}:\n".encode()
        self._offset: int | None = None
        self._entrypoint = (
            f"printf '\\n%s:\\n' {self._id} && cd {shlex.quote(str(Path.cwd()))} && "
            f"exec {shlex.join(command)}"
        )
        # One of Ray's lines is written late, and so can land among the command's.
        self._rays_line = f"Running entrypoint for job {self._id}: {self._entrypoint}\n".encode()
        self._submitted = False
        self._answered_at = time.monotonic()

    def poll(self) -> int | None:
        """Submit the job if need be. Returns the command's exit code once it has ended."""
        try:
            if not self._submitted:
                self._api.submit(self._id, self._entrypoint)
                self._submitted = True
            info = self._api.info(self._id)
        except ClusterError as error:
            lost = isinstance(error, JobUnknownError)
            if lost or time.monotonic() - self._answered_at > SILENCE_LIMIT_S:
                raise
            return None
        self._answered_at = time.monotonic()
        return _exit_code(info, self._supervisor_log) if info.ended else None

    def new_output(self) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as log:
            if self._offset is None:
                start = log.read(len(self._entrypoint) * 4 + CHUNK_BYTES).find(self._marker)
                if start < 0:
                    return
                self._offset = start + len(self._marker)
            log.seek(self._offset)
            # Only what is there now, so that a talkative job cannot keep us here.
            end = self._log.stat().st_size
            while self._offset < end and (chunk := log.read(CHUNK_BYTES)):
                self._offset += len(chunk)
                if chunk := chunk.replace(self._rays_line, b""):
                    yield chunk

    def stop(self) -> None:
        """Give the command its SIGTERM and a moment to act on it."""
        deadline = time.monotonic() + STOP_WAIT_S
        with contextlib.suppress(ClusterError):
            if self._submitted and self._api.info(self._id).status == "RUNNING":
                self._api.stop(self._id)
                while not self._api.info(self._id).ended and time.monotonic() < deadline:
                    time.sleep(0.1)


def _exit_code(info: JobInfo, supervisor_log: Path) -> int:
    if info.status == "SUCCEEDED":
        return 0
    # Older Ray drops the code if the output is not UTF-8, but has logged it by then.
    logged = re.search(r"exited with code (-?\d+)", tail(supervisor_log))
    code = info.exit_code or (int(logged[1]) if logged else None)
    if not code:
        cause = info.message.strip().partition("\n")[0]
        raise ClusterError(f"the job ended as {info.status} with no exit code. {cause}")
    return 128 - code if code < 0 else code
