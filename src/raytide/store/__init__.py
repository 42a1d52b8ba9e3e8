"""Where the controller's state, events and status are kept."""

from collections.abc import Sequence
from typing import Protocol

from raytide.model.plan import Event
from raytide.model.snapshot import State
from raytide.model.status import Status

MAX_EVENTS = 10_000


class Store(Protocol):
    def load(self) -> State: ...

    def commit(self, state: State, events: Sequence[Event]) -> None:
        """All or nothing, and durable once it returns."""
        ...

    def publish(self, status: Status) -> None: ...
