"""Puts the cluster into the planner's terms."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from raytide.lifecycle.draft import Draft
from raytide.model.claims import PENDING, Claim, Phase
from raytide.model.config import NodeType
from raytide.model.demand import Demand, Purpose
from raytide.model.ray import NodeStatus, RayNode, RayState
from raytide.model.reasons import Reason, Why
from raytide.model.resources import Amounts
from raytide.model.text import plural
from raytide.planning.problem import Offer, Problem, Supply

PENDING_RANK = {Phase.STARTING: 2, Phase.LAUNCHING: 3, Phase.QUEUED: 4}


@dataclass(frozen=True, slots=True)
class Situation:
    problem: Problem
    members: list[list[Claim]]  # our claims in each supply, the first to use first


def serving(draft: Draft) -> list[Claim]:
    """The claims that can take work, now or once they arrive."""
    return [
        claim
        for claim in draft.claims.values()
        if claim.phase in PENDING
        or (claim.phase is Phase.RUNNING and draft.nodes[claim.id].status != NodeStatus.DRAINING)
    ]


def situation(draft: Draft, ray: RayState, free: Mapping[str, Amounts]) -> Situation:
    """`free` overrides what Ray reports as free, by node id."""
    claims = serving(draft)
    classes = _classes(draft, ray, claims, free) if ray.demands or ray.groups or ray.floor else []
    # Machines that are leaving still count toward the limits: they exist and are paid for.
    existing = Counter(c.node_type for c in draft.claims.values() if c.phase is not Phase.ENDED)
    useful = Counter(claim.node_type for claim in claims)
    pending = Counter(claim.node_type for claim in claims if claim.phase in PENDING)
    problem = Problem(
        offers=tuple(
            _offer(draft, node_type, existing[name], useful[name], pending[name])
            for name, node_type in draft.config.worker_types.items()
        ),
        room=max(0, draft.config.max_workers - existing.total()),
        max_workers=draft.config.max_workers,
        supply=tuple(supply for supply, _ in classes),
        demands=ray.demands,
        groups=ray.groups,
        floor=ray.floor,
    )
    return Situation(problem, [members for _, members in classes])


def _offer(draft: Draft, node_type: NodeType, existing: int, useful: int, pending: int) -> Offer:
    room, held_back = max(0, node_type.max_workers - existing), None
    if room and (backoff := draft.backoffs.get(node_type.name)):
        cause = backoff.reason
        tries = f" ({plural(backoff.streak, 'time')} in a row)" if backoff.streak > 1 else ""
        reason = Reason(cause.code, f"{node_type.name}: {cause.text}{tries}", cause.advice)
        if backoff.until > draft.now:
            room, held_back = 0, reason
        elif cause.code is Why.START_FAILED:
            # A failed start is slow and is billed, so one node has to prove the type again.
            room, held_back = max(0, 1 - pending), reason
    return Offer(node_type, room, max(0, node_type.min_workers - useful), held_back)


def _classes(
    draft: Draft, ray: RayState, claims: list[Claim], free: Mapping[str, Amounts]
) -> list[tuple[Supply, list[Claim]]]:
    """Nodes that look alike to the present demand, in the order in which to count on them."""
    shapes = [demand.shape for demand in _all_demand(ray)]
    names = {name for shape in shapes for name, _ in shape.resources}
    keys = {c.key for shape in shapes for selector in shape.selectors for c in selector}
    keys |= {layout.domain_label for group in ray.groups for layout in group.layouts}
    waiting_groups = {group.id for group in ray.groups}

    def relevant(amounts: Amounts) -> Amounts:
        return tuple(pair for pair in amounts if pair[0] in names)

    counts: Counter[tuple[tuple[int, bool, float], Supply]] = Counter()
    members: dict[tuple[tuple[int, bool, float], Supply], list[Claim]] = {}
    for claim, node in _candidates(draft, ray, claims):
        node_type = draft.config.worker_types.get(claim.node_type) if claim else None
        shares = claim.shares if claim else ()
        if node:
            kept = claim is None or node.status is NodeStatus.BUSY
            total, available, labels = node.total, free.get(node.id, node.free), node.labels
            stage, groups = int(not kept), tuple(g for g in node.groups if g in waiting_groups)
            if node_type and not labels:
                labels = node_type.ray_labels  # older heads report none
            if kept:
                shares = tuple(share for share in shares if share.purpose is Purpose.FLOOR)
        elif claim and node_type:
            kept, stage, groups = False, PENDING_RANK[claim.phase], ()
            total, available, labels = node_type.amounts, node_type.amounts, node_type.ray_labels
        else:
            continue
        labels = tuple(pair for pair in labels if pair[0] in keys)
        supply = Supply(
            1, relevant(total), relevant(available), labels, groups, bool(node), kept, shares
        )
        # Count first on what stays anyway, then on what is nearest, then on what is cheapest.
        optional = not (node_type and node_type.min_workers)
        rank = (stage, optional, claim.price_per_hour) if claim and not kept else (0, False, 0.0)
        counts[rank, supply] += 1
        members.setdefault((rank, supply), []).extend([claim] if claim else [])
    return [
        (_times(supply, counts[rank, supply]), members[rank, supply])
        for rank, supply in sorted(counts, key=lambda key: key[0])
    ]


def _times(s: Supply, count: int) -> Supply:
    return Supply(count, s.total, s.free, s.labels, s.groups, s.arrived, s.kept, s.shares)


def _candidates(
    draft: Draft, ray: RayState, claims: list[Claim]
) -> Iterator[tuple[Claim | None, RayNode | None]]:
    # The head and other people's nodes take work too, though they are never touched.
    ours = {node.id for node in draft.nodes.values()} | {c.node_id for c in draft.claims.values()}
    for node in ray.nodes:
        if node.id not in ours and node.status in (NodeStatus.BUSY, NodeStatus.IDLE):
            yield None, node
    for claim in claims:
        yield claim, draft.nodes.get(claim.id)


def _all_demand(ray: RayState) -> Iterator[Demand]:
    yield from ray.demands
    yield from ray.floor
    for group in ray.groups:
        for layout in group.layouts:
            yield from layout.bundles
