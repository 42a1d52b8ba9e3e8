"""What the controller publishes for people to read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raytide.model.plan import Waiting
from raytide.model.reasons import Reason


@dataclass(frozen=True, slots=True)
class NodeLine:
    id: str
    node_type: str
    state: str
    reason: Reason
    price_per_hour: float
    created_at: float
    drifted: bool = False  # its type was edited after its launch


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
