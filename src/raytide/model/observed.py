"""What the controller has learned by watching the cluster. It outranks what the file declares."""

from dataclasses import dataclass

from raytide.model.resources import Amounts, Labels

UNKNOWN_BOOT_S = 90.0  # assumed for a type until one of its workers has joined


@dataclass(frozen=True, slots=True)
class IdleSpells:
    """How long it was, after a worker fell idle, until there was work for it again."""

    counts: tuple[float, ...] = ()  # by length, as `lifecycle/idle_timeouts.py` divides it
    counted_at: float = 0.0  # the counts decay
    departures: tuple[tuple[float, int], ...] = ()  # workers that left: idle since when, how many


@dataclass(frozen=True, slots=True)
class ObservedType:
    """What the workers of one type have shown. It is forgotten when the type is edited."""

    fingerprint: str
    amounts: Amounts | None = None  # what they offer in Ray; None until one has joined
    labels: Labels = ()  # those that all of them have had
    smaller_in_a_row: int = 0  # the latest workers that joined with less than was expected
    recheck_at: float = 0.0  # when one may be launched to see whether it is still so small
    boot_s: float = 0.0  # from the launch to joining Ray, with recent workers counting most
    interruptions: int = 0  # workers that were preempted or died
    # How many times over its workers were lost with no work seen to finish. This decays.
    restarts: float = 0.0
    restarts_at: float = 0.0
    unused_rounds: int = 0  # the latest launches whose workers took none of their work
    unused_at: float = 0.0
    idle_spells: IdleSpells = IdleSpells()


@dataclass(frozen=True, slots=True)
class Stall:
    """Requests that Ray did not place although idle workers had room for them."""

    count: int
    node_type: str  # of one such worker
    streak: int
    until: float  # nothing is launched or kept for them before this
