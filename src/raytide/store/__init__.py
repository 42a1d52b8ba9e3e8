"""Where the controller's state, events, status and history are kept."""

from collections.abc import Sequence
from typing import Protocol

from raytide.errors import ClusterError
from raytide.model.history import Sample
from raytide.model.plan import Event
from raytide.model.snapshot import State
from raytide.model.status import Status

MAX_EVENTS = 10_000
MAX_HISTORY_BYTES = 32 * 2**20


class StoreError(ClusterError):
    """The store cannot be used for now. The next commit that succeeds makes up for all before it.

    A store whose failure may mean that another controller has taken over raises something else.
    """


class Store(Protocol):
    def load(self) -> State: ...

    def commit(self, state: State, events: Sequence[Event]) -> None:
        """All or nothing. To lose it before the next `sync` is only like having been down."""
        ...

    def sync(self) -> None:
        """Make all commits durable. It comes before any call that changes something."""
        ...

    def publish(self, status: Status) -> None: ...

    def record(self, sample: Sample) -> None:
        """Add to the history, and drop its oldest part if it grows too large."""
        ...
