"""The shell line that Ray runs for a command, and the way back from Ray's log to its output."""

import shlex
from collections.abc import Sequence

# Ray's opening lines, and the command's line twice over.
MAX_PREAMBLE_BYTES = 2**20


def entrypoint(key: str, command: Sequence[str], directory: str = "") -> str:
    """Ray opens the log with lines of its own. The command's output follows a marker."""
    enter = f"cd {shlex.quote(directory)} && " if directory else ""
    return f"printf '\\n%s:\\n' {key} && {enter}exec {shlex.join(command)}"


class OutputFilter:
    """Takes a driver's log in pieces of any size, and gives back what the command wrote."""

    def __init__(self, key: str, line: str) -> None:
        self._marker: bytes | None = f"\n{key}:\n".encode()
        # Ray writes this one late, so it can land among the command's.
        self._rays_line: bytes | None = f"Running entrypoint for job {key}: {line}\n".encode()
        self._held = b""

    def feed(self, piece: bytes) -> bytes:
        data, self._held = self._held + piece, b""
        if self._rays_line and self._rays_line in data:
            data, self._rays_line = data.replace(self._rays_line, b"", 1), None
        if self._marker:
            before, found, data = data.partition(self._marker)
            if not found:
                self._held = before[-MAX_PREAMBLE_BYTES:]
                return b""
            self._marker = None
        if line := self._rays_line:
            start = data.find(line[:1], max(0, len(data) - len(line)))
            while start >= 0 and not line.startswith(data[start:]):
                start = data.find(line[:1], start + 1)
            if start >= 0:
                data, self._held = data[:start], data[start:]
        return data

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return b"" if self._marker else held
