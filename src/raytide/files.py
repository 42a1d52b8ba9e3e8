"""State files: readable only by their owner, and never seen half written."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import BinaryIO

SHARED_MEMORY = Path("/dev/shm")
IN_MEMORY_PREFIX = "raytide-"
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
TAIL_BYTES = 8192
LOG_DECORATION = re.compile(r"\x1b\[[0-9;]*m")
EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)
RAY_ERROR = re.compile(r"\tERROR \S+ -- (.*\S)")


def write_private(path: Path, content: bytes) -> None:
    _put_in_place(_write_new(path.parent, ".new-", content), path)


def write_vital(path: Path, content: bytes) -> None:
    """As `write_private`, for a small file without which a cluster or job could not be stopped.

    On a full disk the content goes to shared memory, and `path` becomes a symbolic link to it,
    which needs no space. A reboot then loses it, so `read_vital` returns what was there before.
    """
    try:
        write_private(path, content)
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        in_memory = _write_in_memory(content)
        link = path.with_name(f".new-{in_memory.name}")
        try:
            if path.exists() and not path.is_symlink():
                _last_on_disk(path).unlink(missing_ok=True)
                _last_on_disk(path).hardlink_to(path)
            link.symlink_to(in_memory)
        except OSError:
            _remove_from_memory(in_memory)
            raise
        _put_in_place(link, path)


def read_vital(path: Path) -> bytes:
    # Twice, since a writer may have replaced the link between our finding and following it.
    for _ in range(2):
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
    return (_last_on_disk(path) if path.is_symlink() else path).read_bytes()


def delete_state(directory: Path, ignore_errors: bool = False) -> None:
    """Delete a directory, with whatever `write_vital` has kept in shared memory for it."""
    for link in filter(Path.is_symlink, directory.rglob("*")):
        _remove_from_memory(link.readlink())
    shutil.rmtree(directory, ignore_errors=ignore_errors)


def _write_in_memory(content: bytes) -> Path:
    """Under a name that other users cannot see, or they could put a file there after a reboot.

    The path stays below 60 bytes, since ext4 needs a block for a longer link.
    """
    directory = Path(tempfile.mkdtemp(dir=SHARED_MEMORY, prefix=IN_MEMORY_PREFIX))
    try:
        return _write_new(directory, secrets.token_hex(8), content)
    except OSError:
        directory.rmdir()
        raise


def _remove_from_memory(file: Path) -> None:
    if file.parent.parent == SHARED_MEMORY and file.parent.name.startswith(IN_MEMORY_PREFIX):
        with contextlib.suppress(OSError):  # a reboot may have removed it
            file.unlink()
            file.parent.rmdir()


def _last_on_disk(path: Path) -> Path:
    return path.with_name(f".last-{path.name}")


def _write_new(directory: Path, prefix: str, content: bytes) -> Path:
    descriptor, name = tempfile.mkstemp(dir=directory, prefix=prefix)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)


def _put_in_place(new: Path, path: Path) -> None:
    """It also removes what `write_vital` needed while the disk was full."""
    old = path.readlink() if path.is_symlink() else None
    new.replace(path)
    if old:
        _remove_from_memory(old)
    if not path.is_symlink():
        _last_on_disk(path).unlink(missing_ok=True)


def open_private(path: Path) -> BinaryIO:
    """An empty file for a process's output, which others may append to as well."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags | os.O_APPEND, 0o600))


def tail(path: Path, size: int = TAIL_BYTES) -> str:
    """The end of a log, or nothing if there is no log."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return LOG_DECORATION.sub("", file.read().decode(errors="replace")).strip()
    except FileNotFoundError:
        return ""


def last_words(path: Path) -> str:
    return gist_of(tail(path))


def gist_of(output: str) -> str:
    """Why a process died: its last exception, since libraries may go on talking after it."""
    text = LOG_DECORATION.sub("", output).strip()
    exceptions = EXCEPTION.findall(text)
    # When its dashboard fails, Ray logs the cause and raises an exception that opens with no words.
    is_wordless = exceptions and not exceptions[-1].partition(":")[2].strip()
    if is_wordless and (logged := RAY_ERROR.search(text)):
        return logged[1][:300]
    return exceptions[-1][:300] if exceptions else text.rpartition("\n")[2][-300:]


def is_locked(path: Path) -> bool:
    """Whether any process holds a `flock` on it. The system drops one when its holders die."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def current_directory() -> str:
    """A pipeline may delete it under a job that goes on."""
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        return "/"


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def make_private_directory(path: Path) -> None:
    """With any parents that are missing, which `mkdir` alone would leave open to all."""
    if not path.parent.exists():
        make_private_directory(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def report(error: BaseException) -> None:
    """For a daemon, whose standard error is a file on a disk that may be full."""
    with contextlib.suppress(OSError):
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
