"""A claim is the stored intent for one machine. It exists before the machine and outlives it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from raytide.model.demand import WORK, Shape, Share
from raytide.model.provider import LaunchRequest, Queue
from raytide.model.reasons import Reason


class Phase(StrEnum):
    QUEUED = "queued"  # no provider has heard of it
    LAUNCHING = "launching"  # asked for; a machine may or may not exist
    STARTING = "starting"  # the machine exists; Ray has not seen it
    RUNNING = "running"
    DRAINING = "draining"  # Ray was asked to retire it if it is idle
    TERMINATING = "terminating"  # unwanted, and not yet known to be gone
    ENDED = "ended"  # kept a while, to catch a machine that turns up late


TRANSITIONS: dict[Phase, frozenset[Phase]] = {
    Phase.QUEUED: frozenset({Phase.LAUNCHING, Phase.ENDED}),
    Phase.LAUNCHING: frozenset({Phase.STARTING, Phase.TERMINATING, Phase.ENDED}),
    Phase.STARTING: frozenset({Phase.RUNNING, Phase.TERMINATING}),
    Phase.RUNNING: frozenset({Phase.DRAINING, Phase.TERMINATING}),
    Phase.DRAINING: frozenset({Phase.RUNNING, Phase.TERMINATING}),
    Phase.TERMINATING: frozenset({Phase.RUNNING, Phase.ENDED}),
    Phase.ENDED: frozenset({Phase.TERMINATING}),
}

PENDING = frozenset({Phase.QUEUED, Phase.LAUNCHING, Phase.STARTING})
JOINED = frozenset({Phase.RUNNING, Phase.DRAINING})
LEAVING = frozenset({Phase.DRAINING, Phase.TERMINATING})
ALIVE = frozenset(Phase) - {Phase.ENDED}


@dataclass(frozen=True, slots=True)
class Claim:
    id: str
    node_type: str
    phase: Phase
    reason: Reason  # for the latest move
    created_at: float
    since: float  # when it entered this phase
    price_per_hour: float = 0.0
    fingerprint: str = ""
    # What it was bought for. Planning starts from this, so that it never buys the same twice.
    shares: tuple[Share, ...] = ()
    replica: str = ""  # shared by the hosts that launch and leave together
    batch: str = ""
    machine_id: str = ""
    node_id: str = ""
    joined_at: float = 0.0
    # The last write to the provider. Only listings begun after it can prove absence.
    written_at: float = 0.0
    released: bool = False  # the provider accepted its termination, so it is no longer billed
    attempts: int = 0  # of the drain or termination under way
    retry_at: float = 0.0
    error: str = ""  # of the last termination
    preempt_at: float | None = None
    stands_in_for: str = ""  # a cheaper type for the same, which could not be launched at the time
    successors: tuple[str, ...] = ()  # the cheaper workers that were launched in its place
    evacuation: Reason | None = None  # why Ray is to give it no more work, for good
    evacuation_at: float = 0.0
    queue: Queue | None = None  # that its machine waits in while it is starting
    queued_at: float = 0.0  # when it entered that queue
    queued_s: float = 0.0  # how long it had waited in queues before that
    unready_since: float | None = None  # by its provider's account, while it is alive in Ray

    @property
    def work_shapes(self) -> list[Shape]:
        """Of the tasks, actors and bundles that it was launched for."""
        return [share.demand.shape for share in self.shares if share.purpose in WORK]

    def time_in_queues_s(self, now: float) -> float:
        return self.queued_s + (now - self.queued_at if self.queue else 0.0)


def hourly_price(claims: Iterable[Claim]) -> float:
    return sum(claim.price_per_hour for claim in claims)


@dataclass(frozen=True, slots=True)
class Batch:
    """A launch call that has no definite answer yet, stored so that a repeat is identical."""

    request: LaunchRequest
    attempts: int = 0
    retry_at: float = 0.0
    error: str = ""


@dataclass(frozen=True, slots=True)
class Backoff:
    """A node type's recent failures. It is not launched before `until`."""

    reason: Reason
    streak: int
    nodes: int
    first_at: float
    last_at: float
    until: float
    fingerprint: str = ""  # of the type that failed; an edit gives it a fresh start


@dataclass(frozen=True, slots=True)
class Trial:
    """Whether an edited type starts. It is kept for as long as the type has old workers."""

    fingerprint: str
    passed: bool = False
    launches: int = 0
    retry_at: float = 0.0
    gave_way: bool = False  # an old worker left to make room for it
