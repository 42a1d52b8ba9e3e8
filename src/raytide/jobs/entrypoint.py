"""The shell line that Ray runs for a command, and the way back from Ray's log to its output."""

import shlex
from collections.abc import Sequence

# Ray's opening lines, and the command's line twice over.
MAX_PREAMBLE_BYTES = 2**20
# To stop a job, Ray lists the shell's descendants and then signals those, so it misses a command
# that begins in between. This is no descendant, and ends the shell's group after Ray's grace.
# If it was listed all the same, Ray will kill it then, so it does not wait.
SWEEPER = (
    "s=$(trap '' TERM INT; (g=${RAY_JOB_STOP_WAIT_TIME_S:-3}; trap g=0 TERM; "
    "while kill -0 $$; do sleep 1; done; sleep $g; kill -9 -$$) >/dev/null 2>&1 & echo $!)"
)
# Ray would give the command its log file, which a write to /dev/stderr then truncates. So it gets
# a pipe. The reader outlasts a stop, and is waited for only briefly if a child keeps the pipe open.
# The shell's own stderr is closed, or it would add "Killed".
PIPED = (
    'p=$(mktemp -u) && mkfifo -m 600 "$p" || exit 125; {sweeper}; '
    '(trap \'\' TERM INT; exec <"$p"; rm "$p"; exec cat) & r=$!; exec 2>/dev/null; '
    '({enter}exec {command}) >"$p" 2>&1; c=$?; '
    "(sleep 1; kill -9 $r) >/dev/null & t=$!; wait $r; kill $t; kill -9 $s; exit $c"
)


def entrypoint(key: str, command: Sequence[str], directory: str = "") -> str:
    """Ray opens the log with lines of its own. The command's output follows a marker."""
    enter = f"cd {shlex.quote(directory)} || exit 125; " if directory else ""
    marker = f"printf '\\n%s:\\n' {shlex.quote(key)}; "
    return marker + PIPED.format(sweeper=SWEEPER, enter=enter, command=shlex.join(command))


def closing_line(key: str) -> str:
    """Where logs arrive late, this shows that one is whole."""
    return f"~{key}: done\n"


class OutputFilter:
    """Takes a driver's log in pieces of any size, and gives back what the command wrote."""

    def __init__(self, key: str, line: str, has_begun: bool = False) -> None:
        self._marker = b"" if has_begun else f"\n{key}:\n".encode()
        # Ray writes its own late, so that it can land among the command's.
        rays = f"Running entrypoint for job {key}: {line}\n"
        self._hidden = [rays.encode(), closing_line(key).encode()]
        self._held = b""

    @property
    def held(self) -> int:
        return len(self._held)

    def feed(self, piece: bytes) -> bytes:
        data = self._held + piece
        for line in [line for line in self._hidden if line in data]:
            data = data.replace(line, b"", 1)
            self._hidden.remove(line)
        if self._marker:
            before, found, data = data.partition(self._marker)
            if not found:
                self._held = before[-MAX_PREAMBLE_BYTES:]
                return b""
            self._marker = b""
        end = min((_where_it_may_begin(line, data) for line in self._hidden), default=len(data))
        self._held = data[end:]
        return data[:end]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return b"" if self._marker else held


def _where_it_may_begin(line: bytes, data: bytes) -> int:
    start = data.find(line[:1], max(0, len(data) - len(line)))
    while start >= 0 and not line.startswith(data[start:]):
        start = data.find(line[:1], start + 1)
    return len(data) if start < 0 else start
