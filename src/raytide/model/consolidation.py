"""What consolidation remembers between passes. None of it is stored.

So a controller that starts afresh wants no worker closed, and reopens those that Ray shows closed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raytide.model.policy import Policy
from raytide.model.reasons import Reason


@dataclass(frozen=True, slots=True)
class Closure:
    """A worker takes no new work, and leaves when it is empty. It can be reopened at once."""

    reason: Reason
    since: float
    successors: tuple[str, ...] = ()  # the workers that were launched to take its place
    # A type that is as large and cheaper. New work goes there for as long as it can be launched.
    yields_to: str = ""
    is_empty: bool = False


@dataclass(frozen=True, slots=True)
class Pause:
    """A worker or a type is left alone until then, after a removal came to nothing."""

    until: float
    tries: int


@dataclass(frozen=True, slots=True)
class Emptied:
    claim_id: str
    node_type: str
    until: float  # when its idle timeout runs out, or would have


@dataclass(frozen=True, slots=True)
class Regret:
    """How often work came for closed workers soon after they had emptied. The counts decay."""

    emptied: tuple[Emptied, ...] = ()  # those of which it is too early to say
    missed: float = 0.0
    not_missed: float = 0.0
    counted_at: float = 0.0


@dataclass(frozen=True, slots=True)
class Consolidation:
    closures: Mapping[str, Closure] = field(default_factory=dict)  # by claim, as are the next two
    pauses: Mapping[str, Pause] = field(default_factory=dict)
    oversized_since: Mapping[str, float] = field(default_factory=dict)
    # By type: when one of its workers was last replaced, and the pause if that proved a mistake.
    replaced_at: Mapping[str, float] = field(default_factory=dict)
    type_pauses: Mapping[str, Pause] = field(default_factory=dict)
    resized: Mapping[str, tuple[bool, float]] = field(default_factory=dict)  # by claim
    regret: Regret = Regret()
    look_at: float | None = None  # when to look for workers to close; None if nothing has changed
    policy: Policy | None = None  # as it was at the last change
    groups_seen_at: float | None = None
    # Placement groups that Ray may have given up on, and since when they have had room.
    parked: Mapping[str, float] = field(default_factory=dict)
