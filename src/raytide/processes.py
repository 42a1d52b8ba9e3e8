"""Starts processes that outlive their parent, and ends those and only those."""

import contextlib
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from raytide.errors import ClusterError
from raytide.files import boot_id, open_private, write_vital

# Set for each node and inherited by all that it starts. It finds the orphans of a dead node.
MARK = "RAYTIDE_NODE"
END_TIMEOUT_S = 30.0


@dataclass(frozen=True, slots=True)
class ProcessId:
    """A pid alone is not enough, since the system hands it out again."""

    pid: int
    started: str  # the boot, and the clock tick within it: setting the time changes neither

    @staticmethod
    def of(pid: int) -> "ProcessId":
        after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return ProcessId(pid, f"{boot_id()}/{int(after_name[19])}")

    @staticmethod
    def read(path: Path) -> "ProcessId | None":
        try:
            return ProcessId(**json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):  # a crash may leave it empty
            return None

    def write(self, path: Path) -> None:
        write_vital(path, json.dumps(asdict(self)).encode())

    def find(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error, FileNotFoundError, ProcessLookupError):
            process = psutil.Process(self.pid)
            if ProcessId.of(self.pid) == self and not _has_ended(process):
                return process
        return None


def running(pid_file: Path) -> psutil.Process | None:
    recorded = ProcessId.read(pid_file)
    return recorded.find() if recorded else None


def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    directory: str,
    output: Path,
    record: Callable[[ProcessId], None],
) -> None:
    """Start `command` in a session of its own, but only once `record` has stored who it is.

    It waits behind a pipe until then. If we die first, the pipe closes and it exits, so no
    process ever runs without a record.
    """
    with open_private(output) as log:
        child = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _ && exec "$@" </dev/null', "raytide", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=directory if Path(directory).is_dir() else "/",
            start_new_session=True,
        )
    threading.Thread(target=child.wait, daemon=True).start()  # leaves no zombie
    assert child.stdin
    with child.stdin as gate:
        record(ProcessId.of(child.pid))
        gate.write(b"\n")


def detach(command: Sequence[str], given: bytes = b"", keep: Sequence[int] = ()) -> None:
    """Start a process that looks after itself. It reads `given`, and inherits `keep`."""
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if name != MARK},
        pass_fds=keep,
        start_new_session=True,
    )
    threading.Thread(target=child.wait, daemon=True).start()  # leaves no zombie
    assert child.stdin
    with contextlib.suppress(BrokenPipeError), child.stdin as pipe:
        pipe.write(given)


def end(process: psutil.Process | None) -> None:
    """End one process and leave its children alone."""
    if process and process.pid != os.getpid():
        _kill_until_gone(lambda: [] if _has_ended(process) else [process])


def end_nodes(leaders: Iterable[ProcessId], marked: Callable[[str], bool]) -> None:
    """End `leaders`, every process whose mark passes `marked`, and all their descendants."""
    known = {process for leader in leaders if (process := leader.find())}

    def members() -> list[psutil.Process]:
        children: dict[int, list[psutil.Process]] = {}
        born: dict[int, float] = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                born[pid] = process.create_time()
                children.setdefault(process.ppid(), []).append(process)
                if marked(process.environ().get(MARK, "")):
                    known.add(process)
        found = [process for process in known if not _has_ended(process)]
        for process in found:  # grows as it goes
            found.extend(children.pop(process.pid, ()))
        known.update(found)
        living = (p for p in set(found) if p.pid != os.getpid() and not _has_ended(p))
        # Parents first, or a shell would take its child's end for a cue to run its next command.
        return sorted(living, key=lambda p: (born.get(p.pid, 0.0), p.pid))

    _kill_until_gone(members)


def _kill_until_gone(find: Callable[[], list[psutil.Process]]) -> None:
    deadline = time.monotonic() + END_TIMEOUT_S
    while processes := find():
        if time.monotonic() > deadline:
            raise ClusterError(f"process {processes[0].pid} does not end")
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()  # psutil checks the start time first
        time.sleep(0.02)


def _has_ended(process: psutil.Process) -> bool:
    try:
        # A killed process shows as a zombie while its other threads still hold its files.
        zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return zombie or not process.is_running()
    except psutil.NoSuchProcess:
        return True
