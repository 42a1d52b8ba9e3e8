"""What Ray tells the controller, and what the controller tells Ray."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from raytide.model.claims import Backoff, Claim
from raytide.model.config import NodeType
from raytide.model.demand import Demand, Group
from raytide.model.resources import Amounts, Labels


class NodeStatus(StrEnum):
    BUSY = "busy"
    IDLE = "idle"
    DRAINING = "draining"
    DEAD = "dead"


@dataclass(frozen=True, slots=True)
class RayNode:
    id: str
    status: NodeStatus
    instance_id: str = ""
    total: Amounts = ()
    free: Amounts = ()
    labels: Labels = ()
    groups: tuple[str, ...] = ()  # the placement groups with a bundle here
    address: str = ""
    is_head: bool = False
    activity: str = ""
    node_type: str = ""  # as it calls itself

    @property
    def used(self) -> Amounts:
        free = dict(self.free)
        return tuple(
            (name, n - free.get(name, 0)) for name, n in self.total if n > free.get(name, 0)
        )


@dataclass(frozen=True, slots=True)
class Drivers:
    attached: int = 0
    ever: int = 0  # this shows one that came and went between two readings


@dataclass(frozen=True, slots=True)
class RayState:
    head_id: str  # changes when the head restarts and forgets its workers
    nodes: tuple[RayNode, ...] = ()
    demands: tuple[Demand, ...] = ()
    groups: tuple[Group, ...] = ()
    floor: tuple[Demand, ...] = ()
    rival: bool = False  # another autoscaler is at work on this head
    drivers: Drivers | None = None  # only if they were asked for
    unreadable: tuple[str, ...] = ()  # the records that were set aside
    session: str = ""  # Ray's name for this run of the head
    version: str = ""  # of the head's Ray, if it says
    ignores_token: bool = False  # we have a token for it, and its Ray is too old to check one
    # By idle node. It grows between any two readings, and that alone is no news.
    idle_s: Mapping[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, slots=True)
class RayReport:
    """What `ray status`, the dashboard and Ray's libraries learn from the autoscaler."""

    head_id: str
    node_types: tuple[NodeType, ...]
    pending: tuple[Claim, ...] = ()
    failures: tuple[tuple[str, Backoff], ...] = ()
    infeasible: tuple[Amounts, ...] = ()
    # The types of the nodes that do not know their own, by Ray's id.
    joined: tuple[tuple[str, str], ...] = ()
    expired_floor: tuple[Demand, ...] = ()  # to be cleared, unless a driver has changed it


class RayLink(Protocol):
    """One head. Methods block, raise when it does not answer, and are safe to repeat."""

    def read(self, with_drivers: bool = False) -> RayState: ...

    def drain(self, head_id: str, node_id: str, message: str) -> str | None:
        """Retire the node if it is idle. Returns Ray's grounds if it refuses."""
        ...

    def cordon(self, head_id: str, node_id: str, message: str, deadline: float) -> None:
        """Give the node no more work, as its machine ends at `deadline`. What runs goes on."""
        ...

    def report(self, report: RayReport) -> None: ...
