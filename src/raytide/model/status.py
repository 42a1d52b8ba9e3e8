"""What the controller publishes for people to read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from raytide.model.demand import Purpose
from raytide.model.floor import Floor
from raytide.model.plan import Waiting
from raytide.model.reasons import Reason, Why
from raytide.model.resources import Amounts, describe


class Mode(StrEnum):
    SCALING = "scaling"
    READ_ONLY = "read_only"
    DRY_RUN = "dry_run"


@dataclass(frozen=True, slots=True)
class NodeLine:
    id: str
    node_type: str
    state: str
    reason: Reason
    price_per_hour: float
    created_at: float
    drifted: bool = False  # its type was edited after its launch
    machine: str = ""


@dataclass(frozen=True, slots=True)
class Status:
    ready: bool = False  # both Ray and the provider answer
    config_digest: str = ""
    nodes: tuple[NodeLine, ...] = ()
    waiting: tuple[Waiting, ...] = ()
    problems: Mapping[str, str] = field(default_factory=dict)  # by topic
    estimated_types: tuple[str, ...] = ()
    max_price_per_hour: float | None = None
    max_total_cost: float | None = None
    mode: Mode = Mode.SCALING
    capacity: Amounts = ()
    used: Amounts = ()
    floor: Floor | None = None
    floor_timeout_s: float | None = None


def infeasible_requests(status: Status) -> dict[str, str]:
    """Work that no node type can ever take: each request, and a sentence about it."""
    found = {}
    for waiting in status.waiting:
        is_work = waiting.purpose in (Purpose.WORK, Purpose.GROUP)
        if is_work and waiting.reason.code is Why.NO_TYPE_FITS:
            shape = waiting.demand.shape
            request = describe(shape.resources) + (f" on {shape.where}" if shape.where else "")
            found[request] = f"a request for {request} can never run: {waiting.reason.text}"
    return found
