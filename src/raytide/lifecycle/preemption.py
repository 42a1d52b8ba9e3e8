"""A worker that the cloud will take back gets no more work, and its replacement starts at once."""

from collections.abc import Iterator, Mapping

from raytide.lifecycle.draft import Draft
from raytide.model.claims import Claim, Phase
from raytide.model.demand import Constraint, Demand, Shape
from raytide.model.plan import EventKind
from raytide.model.provider import Machine
from raytide.model.ray import NodeStatus
from raytide.model.reasons import Reason, Why
from raytide.model.resources import GPU, UNIT, Amounts
from raytide.model.text import duration

PIECES = (1, 2, 4, 8, 16, 32)


def notice(draft: Draft, preempt_at: float) -> Reason:
    text = f"the provider takes it back in {duration(preempt_at - draft.now)}"
    return Reason(Why.PREEMPTED, text)


def take_notices(draft: Draft, machines: Mapping[str, Machine]) -> None:
    for claim_id, machine in machines.items():
        if machine.preempt_at is None:
            continue
        claim = draft.claims[claim_id]
        reason = notice(draft, machine.preempt_at)
        if claim.phase is Phase.STARTING:
            draft.retire(claim, reason)
        elif claim.phase is Phase.RUNNING and claim.preempt_at is None:
            draft.update(claim, preempt_at=machine.preempt_at, retry_at=0.0)
            draft.tell(EventKind.DRAIN, claim, reason.text)


def due_cordons(draft: Draft) -> list[Claim]:
    """Ray is told until it shows the node as draining."""
    return [
        draft.update(claim, retry_at=draft.now + draft.tuning.drain_retry_s)
        for claim in draft.within({Phase.RUNNING})
        if claim.preempt_at is not None
        and draft.nodes[claim.id].status is not NodeStatus.DRAINING
        and draft.reached(claim.retry_at)
    ]


def work_to_rehouse(draft: Draft) -> Iterator[Demand]:
    """What runs on each node that is being taken away.

    It lasts until Ray shows the node as dead, which is when the work itself turns into demand.
    """
    for claim_id, node in draft.nodes.items():
        claim = draft.claims[claim_id]
        if claim.preempt_at is None and node.status is not NodeStatus.DRAINING:
            continue
        if (node_type := draft.config.worker_types.get(claim.node_type)) is None:
            continue
        declared = dict(node_type.amounts).keys() - {"object_store_memory"}
        used = {name: amount for name, amount in node.used if name in declared}
        # Ray does not say which labels the work asked for, so a node with the same is safest.
        alike = tuple(Constraint(key, (value,)) for key, value in node_type.labels)
        if used:
            piece, count = _in_pieces(draft, used)
            yield Demand(Shape(piece, (alike, ()) if alike else ((),)), count)


def _in_pieces(draft: Draft, used: Mapping[str, int]) -> tuple[Amounts, int]:
    """Whole, so that each task is sure to fit, unless only smaller types can be launched."""
    types = draft.config.worker_types.values()
    sizes = [dict(t.amounts) for t in types if t.max_workers and t.name not in draft.backoffs]

    def piece(count: int) -> Amounts:
        parts = {name: -(-amount // count) for name, amount in used.items()}
        if parts.get(GPU, 0) > UNIT:
            parts[GPU] = -(-parts[GPU] // UNIT) * UNIT
        return tuple(parts.items())

    def fits(count: int) -> bool:
        return any(all(size.get(name, 0) >= n for name, n in piece(count)) for size in sizes)

    count = next(filter(fits, PIECES), 1)
    return piece(count), count
