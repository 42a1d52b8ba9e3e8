"""Keeps closed workers from stranding placement groups.

If no open node is large enough for a new group, Ray calls the group infeasible, and looks at it
again only when a node joins. Reopening a worker is not enough.
"""

from collections.abc import Iterator

from raytide.lifecycle.disruption.actions import Disruption, remember
from raytide.lifecycle.disruption.fitting import is_as_large
from raytide.lifecycle.draft import Draft
from raytide.lifecycle.scale_up import open_claims
from raytide.model.claims import PENDING, Claim, Phase
from raytide.model.plan import Waiting
from raytide.model.ray import RayState
from raytide.model.reasons import Reason, Why
from raytide.planning.problem import Purchase

EXPECT_GROUPS_FOR_S = 24 * 3600.0
PLACED_WITHIN_S = 5.0
TO_RETRY = Reason(
    Why.GROUP, "so that Ray looks again at a placement group that found no open worker"
)
MAKING_ROOM = Reason(Why.MAKING_ROOM, "a worker has to join before Ray looks again at a group")


def note_groups(draft: Draft, ray: RayState) -> None:
    memory = draft.memory.consolidation
    if not ray.groups and not memory.parked:
        if draft.now - (memory.groups_seen_at or 0.0) > 60 and any(n.groups for n in ray.nodes):
            remember(draft, groups_seen_at=draft.now)
        return
    is_any_closed = any(node.cordoned for node in ray.nodes)
    has_joined = any(claim.joined_at == draft.now for claim in draft.claims.values())
    parked = {
        group.id: draft.now if is_any_closed else memory.parked[group.id]
        for group in ray.groups
        if is_any_closed or (group.id in memory.parked and not has_joined)
    }
    parked |= {g: at for g, at in memory.parked.items() if g in parked and not has_joined}
    remember(draft, parked=parked, groups_seen_at=draft.now)


def may_close(disruption: Disruption, claim: Claim) -> bool:
    """The last worker of its size stays open where groups are in use, or none could be launched."""
    draft, seen_at = disruption.draft, disruption.draft.memory.consolidation.groups_seen_at
    expects_groups = seen_at is not None and draft.now - seen_at < EXPECT_GROUPS_FOR_S
    if not expects_groups and disruption.problem.room:
        return True
    closures, size = draft.memory.consolidation.closures, draft.nodes[claim.id].total
    return any(
        other.node_type == claim.node_type or is_as_large(draft.nodes[other.id].total, size)
        for unit in disruption.down.units
        for other in unit
        if other.phase is Phase.RUNNING and other.id != claim.id and other.id not in closures
    )


def retry_parked_groups(
    disruption: Disruption, waiting: tuple[Waiting, ...]
) -> Iterator[tuple[str, Reason]]:
    """Have some worker join, if a group has room and still waits. Yields the workers to keep."""
    draft, parked = disruption.draft, disruption.draft.memory.consolidation.parked
    with_room = {
        w.group for w in waiting if w.group in parked and w.reason.code is Why.BEING_PLACED
    }
    if not [group for group in with_room if draft.reached(parked[group] + PLACED_WITHIN_S)]:
        return
    if pending := draft.within(PENDING):
        yield pending[0].id, TO_RETRY
        return
    offers = sorted(disruption.problem.offers, key=lambda offer: offer.node_type.price_per_hour)
    for offer in offers:
        new = (Purchase(offer.node_type.name, offer.node_type.hosts, ()),)
        if offer.room >= offer.node_type.hosts and disruption.has_room_for(new):
            disruption.has_launched = True
            yield from ((claim_id, TO_RETRY) for claim_id in open_claims(draft, new, TO_RETRY))
            return
    if not disruption.problem.leaving and not draft.halt:
        down = disruption.down
        any(down.remove(unit, MAKING_ROOM) for unit in down.least_missed_first(down.units))
