"""Runs calls in the background, each under a deadline, and hands their results to the loop."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from raytide.errors import RaytideError

MAX_ERROR_CHARS = 500


class Runner(Protocol):
    """Where background work runs: on threads, or in a simulator's virtual time."""

    def start(self, work: Callable[[], Any], done: Callable[[Any, Exception | None], None]) -> None:
        """Run `work` without blocking, then give `done` its result or its error."""
        ...


class ThreadRunner:
    """Daemon threads: a call that hangs for good must not keep the process from ending."""

    def __init__(self) -> None:
        self._wake = threading.Event()

    def wait(self, seconds: float) -> None:
        """Sleep, but only until some call ends."""
        self._wake.wait(seconds)
        self._wake.clear()

    def wake(self) -> None:
        self._wake.set()

    def start(self, work: Callable[[], Any], done: Callable[[Any, Exception | None], None]) -> None:
        def run() -> None:
            try:
                done(work(), None)
            except Exception as error:  # noqa: BLE001 - whatever it is, it is that call's result
                done(None, error)
            self._wake.set()

        threading.Thread(target=run, daemon=True).start()


@dataclass(eq=False, slots=True)
class Call:
    kind: str
    subject: Any
    began_at: float
    deadline: float
    value: Any = None
    error: str = ""


class Calls:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._open: dict[Call, None] = {}  # a set that keeps its order
        self._ended: deque[tuple[Call, Any, Exception | None]] = deque()
        self.abandoned = 0  # past their deadline, and still running

    def start(
        self, kind: str, subject: Any, work: Callable[[], Any], now: float, timeout_s: float
    ) -> None:
        call = Call(kind, subject, now, now + timeout_s)
        self._runner.start(work, lambda value, error: self._ended.append((call, value, error)))
        self._open[call] = None

    def subjects(self, kind: str) -> list[Any]:
        return [call.subject for call in self._open if call.kind == kind]

    def collect(self, now: float) -> list[Call]:
        """The calls that have returned, failed or run out of time."""
        ended = []
        while self._ended:
            call, value, error = self._ended.popleft()
            if call in self._open:
                del self._open[call]
                call.value, call.error = value, describe_error(error) if error else ""
                ended.append(call)
            else:
                self.abandoned -= 1
        for call in [call for call in self._open if now >= call.deadline]:
            del self._open[call]
            self.abandoned += 1
            call.error = f"no answer within {call.deadline - call.began_at:.0f} s"
            ended.append(call)
        return ended


def describe_error(error: Exception) -> str:
    text = str(error) if isinstance(error, RaytideError) else f"{type(error).__name__}: {error}"
    return text[:MAX_ERROR_CHARS]
