"""Puts the cluster into the planner's terms."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from raytide.lifecycle.budget import price_room
from raytide.lifecycle.draft import Draft
from raytide.lifecycle.headroom import headroom
from raytide.model.claims import ALIVE, LEAVING, PENDING, Claim, Phase
from raytide.model.config import NodeType
from raytide.model.demand import Demand, Purpose, Share
from raytide.model.ray import NodeStatus, RayNode, RayState
from raytide.model.reasons import Reason, Why
from raytide.model.resources import Amounts, Labels, is_accelerated
from raytide.model.text import plural
from raytide.planning.problem import Offer, Problem, Supply

PENDING_RANK = {Phase.STARTING: 2, Phase.LAUNCHING: 3, Phase.QUEUED: 4}
SUPERSEDED_RANK = 5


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
        or (
            claim.phase is Phase.RUNNING
            and claim.preempt_at is None
            and draft.nodes[claim.id].status is not NodeStatus.DRAINING
        )
    ]


def situation(draft: Draft, ray: RayState, free: Mapping[str, Amounts]) -> Situation:
    """`free` overrides what Ray reports as free, by node id."""
    claims, extra = serving(draft), headroom(draft, ray)
    wanted = ray.demands or ray.groups or ray.floor or extra
    classes = _classes(draft, ray, _Lens(ray, extra), claims, free) if wanted else []
    leaving = draft.within(LEAVING)
    # Machines that are leaving still count toward the limits: they exist and are paid for.
    existing = Counter(claim.node_type for claim in draft.within(ALIVE))
    useful = Counter(claim.node_type for claim in claims)
    pending = Counter(claim.node_type for claim in claims if claim.phase in PENDING)
    problem = Problem(
        offers=tuple(
            _offer(draft, ray, node_type, existing[name], useful[name], pending[name])
            for name, node_type in draft.config.worker_types.items()
        ),
        room=max(0, draft.config.max_workers - existing.total()),
        max_workers=draft.config.max_workers,
        supply=tuple(supply for supply, _ in classes),
        demands=ray.demands,
        groups=ray.groups,
        floor=ray.floor,
        headroom=extra,
        leaving=len(leaving),
        price_room=price_room(draft),
        max_price_per_hour=draft.config.policy.max_price_per_hour,
        leaving_price=sum(claim.price_per_hour for claim in leaving),
        gpu_nodes=draft.config.policy.gpu_nodes_for_cpu_work,
    )
    return Situation(problem, [members for _, members in classes])


def _offer(
    draft: Draft, ray: RayState, node_type: NodeType, existing: int, useful: int, pending: int
) -> Offer:
    room, held_back, doubted = max(0, node_type.max_workers - existing), None, False
    if draft.halt:
        room, held_back = 0, draft.halt
    elif room and (backoff := draft.backoffs.get(node_type.name)):
        cause = backoff.reason
        tries = f" ({plural(backoff.streak, 'time')} in a row)" if backoff.streak > 1 else ""
        reason = Reason(cause.code, f"{node_type.name}: {cause.text}{tries}", cause.advice)
        if not draft.reached(backoff.until):
            room, held_back = 0, reason
        elif cause.code is Why.START_FAILED:
            # A failed start is slow and is billed, so the type has to prove itself again on the
            # least that is of any use: one replica, or one whole group.
            groups = [sum(bundle.count for bundle in g.layouts[0].bundles) for g in ray.groups]
            trial = -(-max(groups, default=1) // node_type.hosts) * node_type.hosts
            room, held_back = min(room, max(0, trial - pending)), reason
            doubted = not draft.reached(backoff.last_at + draft.tuning.max_backoff_s)
    return Offer(node_type, room, max(0, node_type.min_workers - useful), held_back, doubted)


def _classes(
    draft: Draft, ray: RayState, lens: "_Lens", claims: list[Claim], free: Mapping[str, Amounts]
) -> list[tuple[Supply, list[Claim]]]:
    """Nodes that look alike to the present demand, in the order in which to count on them."""
    types = draft.config.worker_types
    counts = Counter(claim.node_type for claim in claims)
    at_minimum = {name for name, kind in types.items() if counts[name] <= kind.min_workers}
    classes: dict[tuple[tuple[int, float], Supply], list[Claim | None]] = {}
    for claim, node in _candidates(draft, ray, claims):
        node_type = types.get(claim.node_type) if claim else None
        shares = claim.shares if claim else ()
        busy = claim is None or (node is not None and node.status is NodeStatus.BUSY)
        kept = busy or (claim is not None and claim.node_type in at_minimum)
        if node:
            # Older heads report no labels.
            labels = node.labels or (node_type.ray_labels if node_type else ())
            if busy:  # what it was bought for has had its chance
                shares = tuple(share for share in shares if share.purpose is Purpose.FLOOR)
            stage = 0 if kept or (claim and draft.was_refused(claim)) else 1
            stage = SUPERSEDED_RANK if claim and claim.successors else stage
            supply = lens.supply(
                node.total, free.get(node.id, node.free), labels, node, kept, shares
            )
        elif claim and node_type:
            stage, amounts = PENDING_RANK[claim.phase], node_type.amounts
            supply = lens.supply(amounts, amounts, node_type.ray_labels, None, kept, shares)
        else:
            continue
        # Count first on what stays anyway, then on what is nearest, then on what is cheapest.
        rank = (stage, claim.price_per_hour if claim and not kept else 0.0)
        classes.setdefault((rank, supply), []).append(claim)
    return [
        (replace(supply, count=len(members), price=price), [claim for claim in members if claim])
        for ((_, price), supply), members in sorted(classes.items(), key=lambda entry: entry[0][0])
    ]


class _Lens:
    """Shows of a node only what some request asks about, so that more nodes look alike."""

    def __init__(self, ray: RayState, extra: tuple[Share, ...]) -> None:
        shapes = [demand.shape for demand in (*_all_demand(ray), *(s.demand for s in extra))]
        self._names = {name for shape in shapes for name, _ in shape.resources}
        self._keys = {c.key for shape in shapes for selector in shape.selectors for c in selector}
        self._keys |= {layout.domain_label for group in ray.groups for layout in group.layouts}
        self._groups = {group.id for group in ray.groups}

    def supply(
        self,
        total: Amounts,
        free: Amounts,
        labels: Labels,
        node: RayNode | None,
        kept: bool,
        shares: tuple[Share, ...],
    ) -> Supply:
        return Supply(
            count=1,
            total=tuple(pair for pair in total if pair[0] in self._names),
            free=tuple(pair for pair in free if pair[0] in self._names),
            labels=tuple(pair for pair in labels if pair[0] in self._keys),
            groups=tuple(group for group in node.groups if group in self._groups) if node else (),
            arrived=node is not None,
            kept=kept,
            shares=shares,
            has_gpu=node is None and is_accelerated(total),
        )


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
