"""The time by which Raytide measures durations, deadlines and spending.

It is in epoch seconds and counts sleep, but it does not follow when the wall clock is set. So
convert with `to_wall` and `from_wall` wherever a time is shown to people, or is exchanged with
Ray, a cloud or another machine.
"""

import contextlib
import os
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from raytide.files import SHARED_MEMORY, boot_id


class Clock:
    """The machine's uptime, plus what the wall clock was ahead of it when it was first read.

    `remember` is offered the present offset, and returns the first that it was ever offered.
    """

    def __init__(
        self,
        wall: Callable[[], float],
        uptime: Callable[[], float],
        remember: Callable[[float], float] = lambda offset: offset,
    ) -> None:
        self._wall, self._uptime = wall, uptime
        self._offset = remember(wall() - uptime())

    def now(self) -> float:
        return self._uptime() + self._offset

    def skew_s(self) -> int:
        """How far the wall clock is ahead. It is rounded, so that conversions are repeatable."""
        return round(self._wall() - self.now())


def remember_offset(directory: Path, offset: float) -> float:
    """The first offset of this boot. A symbolic link is made atomically, and needs no space."""
    link = directory / f"raytide-clock-{os.getuid()}-{boot_id()}"
    with contextlib.suppress(OSError):
        link.symlink_to(repr(offset))
    with contextlib.suppress(OSError, ValueError):
        if link.lstat().st_uid == os.getuid():
            return float(link.readlink().name)
    return offset


@cache
def _machine_clock() -> Clock:
    uptime = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
    return Clock(time.time, uptime, partial(remember_offset, SHARED_MEMORY))


def now() -> float:
    """The same in all of this user's processes, until the machine is restarted."""
    return _machine_clock().now()


def skew_s() -> int:
    return _machine_clock().skew_s()


def to_wall(moment: float) -> float:
    return moment + skew_s()


def from_wall(moment: float) -> float:
    return moment - skew_s()
