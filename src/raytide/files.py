"""State files: readable only by their owner, and never seen half written."""

import fcntl
import os
import re
import tempfile
from pathlib import Path
from typing import BinaryIO

TAIL_BYTES = 8192
LOG_DECORATION = re.compile(r"\x1b\[[0-9;]*m")
EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)
RAY_ERROR = re.compile(r"\tERROR \S+ -- (.*\S)")


def write_private(path: Path, content: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".new-", delete=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)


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
