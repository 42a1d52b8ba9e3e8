"""Replaces the workers of an edited type: idle ones, a few at a time, once the edit has worked."""

import math

from raytide.lifecycle.draft import Draft
from raytide.lifecycle.replicas import Unit
from raytide.lifecycle.scale_down import ScaleDown
from raytide.lifecycle.scale_up import open_claims
from raytide.model.claims import ALIVE, JOINED, LEAVING, PENDING, Claim, Phase
from raytide.model.reasons import Reason, Why
from raytide.model.text import plural
from raytide.planning.problem import Problem, Purchase

DRIFT = Reason(Why.DRIFT, "its type was edited")
TRIAL = Reason(Why.DRIFT, "to see that the edited type starts, before its old workers go")
# What a replacement is launched for: it takes the place of a node that was idle, yet kept.
STANDING = (Why.MINIMUM, Why.FLOOR, Why.SPARE)
REPLACED = (Why.DRIFT, Why.RIGHT_SIZING)


def disruptions_allowed(draft: Draft) -> int:
    """A worker is out of service from its drain until its replacement has joined.

    Ask only when the plan buys nothing, or a replacement may not have its claim yet.
    """
    limit, alive = draft.config.policy.max_disruption, draft.within(ALIVE)
    most = 0 if draft.halt else max(math.floor(limit.of(len(alive))), limit.value > 0)
    return most - sum(
        claim.reason.code in (STANDING if claim.phase in PENDING else REPLACED)
        for claim in alive
        if claim.phase is not Phase.RUNNING
    )


class Drift:
    def __init__(self, draft: Draft, proven: frozenset[str]) -> None:
        """`proven` has the fingerprints with which a worker is known to have joined."""
        self._draft = draft
        drifted = [claim for claim in draft.within(JOINED) if draft.has_drifted(claim)]
        self._types = {c.node_type: draft.config.worker_types[c.node_type] for c in drifted}
        self.proven = frozenset[str]()
        if drifted:
            self.proven = proven | {
                c.fingerprint for c in draft.within(JOINED) if not draft.has_drifted(c)
            }
            draft.problems["drift"] = self._describe(drifted)

    @property
    def trials(self) -> dict[str, Reason]:
        pending = self._draft.within(PENDING) if self._types else ()
        return {c.id: TRIAL for c in pending if c.reason == TRIAL and c.node_type in self._types}

    def replace(self, down: ScaleDown, problem: Problem) -> None:
        """The next plan buys whatever is missed."""
        draft = self._draft
        allowed = disruptions_allowed(draft) if self._types else 0
        for unit in down.least_missed_first(down.units) if allowed > 0 else ():
            name = unit[0].node_type
            if allowed <= 0 or not draft.has_drifted(unit[0]) or not down.has_settled(unit):
                continue
            if self._types[name].fingerprint not in self.proven:
                if self._try_out(unit, down, problem):
                    return
            elif name not in draft.backoffs and down.remove(unit, DRIFT):
                allowed -= len(unit)

    def _try_out(self, unit: Unit, down: ScaleDown, problem: Problem) -> bool:
        """If the edit broke the type, the old workers are all that there is."""
        draft, node_type = self._draft, self._types[unit[0].node_type]
        offer = next(offer for offer in problem.offers if offer.node_type is node_type)
        backoff = draft.backoffs.get(node_type.name)
        under_way = any(c.node_type == node_type.name for c in draft.within(PENDING | LEAVING))
        if under_way or (backoff and not draft.reached(backoff.until)):
            return False
        affordable = node_type.price_per_hour * node_type.hosts <= problem.price_room
        if affordable and min(offer.room, problem.room) >= node_type.hosts:
            return bool(open_claims(draft, (Purchase(node_type.name, node_type.hosts, ()),), TRIAL))
        return not backoff and down.remove(unit, DRIFT)

    def _describe(self, drifted: list[Claim]) -> str:
        draft, limit = self._draft, self._draft.config.policy.max_disruption
        if draft.halt or not limit.value:
            pace = f"not replaced, as {draft.halt.text if draft.halt else 'max_disruption is 0'}"
        else:
            pace = f"replaced as they fall idle, within max_disruption: {limit}"
            if failing := sorted(self._types.keys() & draft.backoffs.keys()):
                pace += f", once {', '.join(failing)} can be launched again"
        subject = plural(len(drifted), "worker")
        return f"Launched before their type was edited: {subject}. They are {pace}."
