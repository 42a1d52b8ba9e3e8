"""The one decision: from a snapshot to a plan. The same snapshot always gives the same plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from raytide.lifecycle.answers import take_answers
from raytide.lifecycle.deadlines import enforce_deadlines
from raytide.lifecycle.dispatch import close_batches, dispatch_launches, dispatch_terminations
from raytide.lifecycle.draft import FIRST_BACKOFF_S, Draft
from raytide.lifecycle.fragments import remember_doubts, without_fragments
from raytide.lifecycle.machines import match_machines, notice_losses
from raytide.lifecycle.nodes import follow_nodes, match_nodes
from raytide.lifecycle.replicas import retire_broken_replicas
from raytide.lifecycle.scale_down import ScaleDown
from raytide.lifecycle.scale_up import open_claims, reason_for
from raytide.lifecycle.settling import hopeful_free, remember_free
from raytide.lifecycle.situation import Situation, situation
from raytide.model.claims import Claim, Phase
from raytide.model.ledger import Ledger
from raytide.model.plan import NodeView, Plan, Waiting
from raytide.model.ray import NodeStatus, RayState
from raytide.model.reasons import Reason, Why
from raytide.model.snapshot import Memory, Snapshot
from raytide.planning.problem import Problem, Solution
from raytide.planning.solve import solve

Planner = Callable[[Problem], Solution]

RIVAL = "Another autoscaler is running on this head. Nothing is scaled until it stops."
TEARDOWN = Reason(Why.TEARDOWN, "the cluster is being torn down")
BLIND = Reason(Why.BLIND, "left alone while scaling is paused")
PREEMPTED = Reason(Why.PREEMPTED, "Ray is draining it; it leaves when its work ends")


@dataclass(frozen=True, slots=True)
class Scaling:
    memory: Memory
    waiting: tuple[Waiting, ...] = ()
    drains: tuple[Claim, ...] = ()


def decide(snapshot: Snapshot, planner: Planner = solve) -> Plan:
    draft = Draft(snapshot)
    ray, teardown = snapshot.fresh_ray, snapshot.state.teardown
    take_answers(draft)
    if ray and ray.rival and not teardown:
        draft.problems["rival"] = RIVAL
        return _plan(draft, Scaling(Memory()))

    sighted = ray is not None and snapshot.fresh_listing is not None
    _observe(draft)
    enforce_deadlines(draft, sighted)
    retire_broken_replicas(draft)
    scaling = Scaling(Memory())
    if teardown:
        for claim in list(draft.claims.values()):
            draft.retire(claim, TEARDOWN)
    elif ray and snapshot.knows_all_machines:  # or launching could double those to be adopted
        scaling = _scale(draft, ray, planner, sighted)
    close_batches(draft)
    launches = dispatch_launches(draft) if ray and not teardown else []
    terminations = dispatch_terminations(draft, sighted)
    return replace(
        _plan(draft, scaling), launches=tuple(launches), terminations=tuple(terminations)
    )


def _observe(draft: Draft) -> None:
    ray, listing = draft.snapshot.fresh_ray, draft.snapshot.fresh_listing
    machines = match_machines(draft, listing) if listing else {}
    if ray:
        match_nodes(draft, ray, machines)
    if listing:
        notice_losses(draft, listing, machines)
    if ray:
        follow_nodes(draft, ray, machines)
        if ray.unreadable:
            draft.problems["unreadable"] = "Set aside as unreadable: " + "; ".join(ray.unreadable)


def _scale(draft: Draft, ray: RayState, planner: Planner, may_remove: bool) -> Scaling:
    memory = remember_doubts(draft, ray, remember_free(draft, ray, draft.snapshot.memory))
    down = ScaleDown(draft)
    if may_remove:
        down.enforce_limits()
        down.replace_drifted()

    present = situation(draft, ray, without_fragments(memory, {}))
    try:
        solution = planner(present.problem)
        purchases = solution.purchases
        if purchases and memory.recently_free:
            # Keep nodes for all the demand that shows, but buy only for what is surely there.
            hopeful = situation(draft, ray, without_fragments(memory, hopeful_free(memory)))
            purchases = planner(hopeful.problem).purchases
            draft.look_again()
    except Exception as error:  # noqa: BLE001 - a fault in planning must not stop the clean-up
        draft.problems["planner"] = f"Planning failed, so scaling is paused: {error!r}"
        return Scaling(memory, drains=tuple(down.drains))

    if solution.fallback:
        draft.problems["planner"] = f"A simpler plan is in use, after {solution.fallback}."
    if may_remove:
        needed = dict(_awaiting_their_group(draft, solution)) | dict(_needed(present, solution))
        if squeeze := solution.squeeze:
            pairs = zip(present.members, squeeze.spared, strict=True)
            spared = {claim.id for claims, count in pairs for claim in claims[:count]}
            down.make_room(squeeze.places, needed, spared)
        down.release_unneeded(needed)
    open_claims(draft, purchases)
    placing = tuple(w.demand.shape for w in solution.waiting if w.reason.code is Why.BEING_PLACED)
    memory = replace(memory, unneeded_since=down.unneeded_since, being_placed=placing)
    return Scaling(memory, solution.waiting, tuple(down.drains))


def _needed(present: Situation, solution: Solution) -> Iterator[tuple[str, Reason]]:
    members = [iter(claims) for claims in present.members]
    for use in solution.uses:
        reason = reason_for(use.shares)
        for _, claim in zip(range(use.count), members[use.supply], strict=False):
            yield claim.id, reason


def _awaiting_their_group(draft: Draft, solution: Solution) -> Iterator[tuple[str, Reason]]:
    """Scarce machines are held for a while, or a large group could never collect enough."""
    stalled = {w.group for w in solution.waiting if w.group and w.reason.code in FIRST_BACKOFF_S}
    for claim in draft.claims.values() if stalled else ():
        shares = tuple(share for share in claim.shares if share.group in stalled)
        if shares and not draft.reached(claim.created_at + draft.tuning.start_timeout_s):
            yield claim.id, reason_for(shares)


def _plan(draft: Draft, scaling: Scaling) -> Plan:
    state = replace(
        draft.snapshot.state,
        claims=draft.claims,
        batches=draft.batches,
        backoffs=draft.backoffs,
        ledger=_bill(draft),
    )
    if draft.claims != draft.snapshot.state.claims or not draft.snapshot.knows_all_machines:
        draft.look_again()  # one step leads to the next, and sets its deadline
    for name, backoff in draft.backoffs.items():
        draft.problems[f"type {name}"] = f"{name}: {backoff.reason.text}"
    return Plan(
        state=state,
        memory=scaling.memory,
        launches=(),
        drains=scaling.drains,
        terminations=(),
        events=tuple(draft.events()),
        waiting=scaling.waiting,
        nodes=tuple(_view(draft, c) for c in draft.claims.values() if c.phase is not Phase.ENDED),
        problems=draft.problems,
        due_at=draft.due_at,
    )


def _bill(draft: Draft) -> Ledger:
    head = draft.config.head
    use = {} if draft.snapshot.state.teardown else {head.name: (1, head.price_per_hour)}
    for claim in draft.claims.values():
        if claim.machine_id and not claim.released and claim.phase is not Phase.ENDED:
            nodes, price = use.get(claim.node_type, (0, 0.0))
            use[claim.node_type] = (nodes + 1, price + claim.price_per_hour)
    return draft.snapshot.state.ledger.billing(draft.now, use)


def _view(draft: Draft, claim: Claim) -> NodeView:
    if claim.phase is Phase.RUNNING:
        node = draft.nodes.get(claim.id)
        if node is None:
            return NodeView(claim, "unknown", BLIND)
        fallback = PREEMPTED if node.status is NodeStatus.DRAINING else BLIND
        return NodeView(claim, node.status.value, draft.kept.get(claim.id, fallback))
    leaving = claim.phase in (Phase.DRAINING, Phase.TERMINATING)
    reason = claim.reason if leaving else draft.kept.get(claim.id, claim.reason)
    batch = draft.batches.get(claim.batch) if claim.phase is Phase.LAUNCHING else None
    if error := batch.error if batch else claim.error:
        reason = replace(reason, text=f"{reason.text}; retrying after: {error}")
    return NodeView(claim, claim.phase.value, reason)
