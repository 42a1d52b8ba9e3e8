"""One plan for both directions: what to launch, what to keep and what to let go."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from raytide.lifecycle import right_sizing
from raytide.lifecycle.draft import FIRST_BACKOFF_S, Draft
from raytide.lifecycle.drift import Drift
from raytide.lifecycle.fragments import remember_doubts, without_fragments
from raytide.lifecycle.health import replace_unready
from raytide.lifecycle.idle_cluster import watch_idleness
from raytide.lifecycle.progress import Uses, watch_progress, without_stalled
from raytide.lifecycle.right_sizing import RightSizing
from raytide.lifecycle.rounds import TwoRounds
from raytide.lifecycle.scale_down import ScaleDown
from raytide.lifecycle.scale_up import open_claims, reason_for
from raytide.lifecycle.settling import hopeful_free, remember_free
from raytide.lifecycle.situation import Situation, situation
from raytide.lifecycle.sizes import explain_sizes, one_on_each_guess
from raytide.lifecycle.stand_ins import release_stand_ins
from raytide.lifecycle.supply import shapes_wanted
from raytide.model.claims import Claim
from raytide.model.plan import Waiting
from raytide.model.ray import RayState
from raytide.model.reasons import Reason, Why
from raytide.model.snapshot import Memory
from raytide.planning.problem import Planner, Problem, Solution

# While a refused type is tried again, its demand looks served. The spare waits for the answer.
SPARE_AGAIN_AFTER_S = 30.0
UNPLANNED = Reason(Why.BLIND, "work that waits could use it, and planning has failed")


@dataclass(frozen=True, slots=True)
class Scaling:
    memory: Memory
    waiting: tuple[Waiting, ...] = ()
    drains: tuple[Claim, ...] = ()
    planner_error: Exception | None = None


def scale(draft: Draft, seen: RayState, planner: Planner, may_remove: bool) -> Scaling:
    memory = remember_doubts(draft, seen, remember_free(draft, seen, draft.snapshot.memory))
    memory = watch_idleness(draft, seen, memory)
    ray, stalled = without_stalled(draft, seen)
    right_sizing.drop_failed_swaps(draft)
    down, rounds = ScaleDown(draft), TwoRounds(draft, ray, memory.rounds)
    if may_remove:
        down.enforce_limits()
        replace_unready(draft, down)

    present = situation(draft, ray, without_fragments(memory, {}))
    try:
        solution = planner(present.problem)
        if memory.crowded and not solution.crowded:
            memory = replace(memory, spare_again_at=draft.now + SPARE_AGAIN_AFTER_S)
        purchases = solution.purchases
        if purchases:
            sure = _worth_buying_for(draft, ray, present.problem, solution, memory)
            wanted = rounds.purchases(sure, planner)
            purchases = tuple(one_on_each_guess(draft, wanted, present.hoped))
        uses, buying = _uses(present, solution), bool(solution.purchases)
        idle = right_sizing.candidates(draft, down, uses) if may_remove else []
        if idle and not buying and draft.reached(memory.right_size_at):
            memory = replace(memory, right_size_at=draft.now + right_sizing.LOOK_EVERY_S)
            buying = RightSizing(draft, present, solution, uses, planner).start(idle, down)
    except Exception as error:  # noqa: BLE001 - a fault in planning must not stop the clean-up
        draft.problems["planner"] = f"Planning failed, so nothing is launched: {error!r}"
        if may_remove:
            down.release_unneeded(dict(_possibly_needed(draft, ray, present)), spare_yields=False)
        memory = replace(memory, unneeded_since=down.unneeded_since)
        return Scaling(memory, drains=tuple(down.drains), planner_error=error)

    if solution.fallback:
        draft.problems["planner"] = f"A simpler plan is in use, after {solution.fallback}."
    drift = Drift(draft)
    if may_remove:
        needed = drift.on_trial | _needed(draft, down, solution, uses)
        if not buying:  # what is missing comes first, and has changed the room that is left
            drift.replace(down, present.problem)
            release_stand_ins(draft, down, needed)
        if squeeze := solution.squeeze:
            pairs = zip(present.members, squeeze.spared, strict=True)
            down.make_room(squeeze, needed, {c.id for claims, n in pairs for c in claims[:n]})
        down.release_unneeded(needed, spare_yields=solution.crowded)
    rounds.opened(open_claims(draft, purchases))
    placing = tuple(w.demand.shape for w in solution.waiting if w.reason.code is Why.BEING_PLACED)
    memory = replace(
        watch_progress(draft, seen, uses, solution.waiting, memory),
        unneeded_since=down.unneeded_since,
        being_placed=placing,
        rounds=rounds.memory,
        crowded=solution.crowded,
    )
    waiting = (explain_sizes(draft, rounds.explained(one)) for one in solution.waiting)
    return Scaling(memory, (*waiting, *stalled), tuple(down.drains))


def _possibly_needed(
    draft: Draft, ray: RayState, present: Situation
) -> Iterator[tuple[str, Reason]]:
    """With no plan to go by, a worker stays if any request that waits could use it."""
    shapes, types = shapes_wanted(ray, present.problem.headroom), {**draft.types, **present.hoped}
    useful = {name for name, node_type in types.items() if any(map(node_type.fits, shapes))}
    for claim in draft.claims.values():
        if claim.node_type in useful:
            yield claim.id, UNPLANNED


def _worth_buying_for(
    draft: Draft, ray: RayState, problem: Problem, solution: Solution, memory: Memory
) -> Problem:
    """Nodes are kept for all the demand that shows, but bought only for what is surely there."""
    if memory.recently_free:
        problem = situation(draft, ray, without_fragments(memory, hopeful_free(memory))).problem
        draft.look_again()
    # A plan for less demand could find room for the spare, which the whole plan would cancel.
    yields = solution.crowded or not draft.reached(memory.spare_again_at)
    return replace(problem, headroom=()) if yields else problem


def _needed(draft: Draft, down: ScaleDown, solution: Solution, uses: Uses) -> dict[str, Reason]:
    needed = dict(_awaiting_their_group(draft, solution))
    needed |= right_sizing.finish_swaps(draft, down, uses)
    return needed | {claim_id: reason_for(shares) for claim_id, shares in uses.items()}


def _uses(present: Situation, solution: Solution) -> Uses:
    members = [iter(claims) for claims in present.members]
    return {
        claim.id: use.shares
        for use in solution.uses
        for _, claim in zip(range(use.count), members[use.supply], strict=False)
    }


def _awaiting_their_group(draft: Draft, solution: Solution) -> Iterator[tuple[str, Reason]]:
    """Scarce machines are held for a while, or a large group could never collect enough."""
    stalled = {w.group for w in solution.waiting if w.group and w.reason.code in FIRST_BACKOFF_S}
    for claim in draft.claims.values() if stalled else ():
        shares = tuple(share for share in claim.shares if share.group in stalled)
        if shares and not draft.reached(claim.created_at + draft.tuning.start_timeout_s):
            yield claim.id, reason_for(shares)
