"""What Ray tells the controller, and what the controller tells Ray."""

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
    # It grows between any two readings, and that alone is no news.
    idle_s: float = field(default=0.0, compare=False)


@dataclass(frozen=True, slots=True)
class RayState:
    head_id: str  # changes when the head restarts and forgets its workers
    nodes: tuple[RayNode, ...] = ()
    demands: tuple[Demand, ...] = ()
    groups: tuple[Group, ...] = ()
    floor: tuple[Demand, ...] = ()
    rival: bool = False  # another autoscaler is at work on this head
    unreadable: tuple[str, ...] = ()  # the records that were set aside


@dataclass(frozen=True, slots=True)
class RayReport:
    """What `ray status`, the dashboard and Ray's libraries learn from the autoscaler."""

    head_id: str
    node_types: tuple[NodeType, ...]
    pending: tuple[Claim, ...] = ()
    failures: tuple[tuple[str, Backoff], ...] = ()
    infeasible: tuple[Amounts, ...] = ()


class RayLink(Protocol):
    """One head. Methods block, raise when it does not answer, and are safe to repeat."""

    def read(self) -> RayState: ...

    def drain(self, head_id: str, node_id: str, message: str) -> str | None:
        """Retire the node if it is idle. Returns Ray's grounds if it refuses."""
        ...

    def report(self, report: RayReport) -> None: ...
