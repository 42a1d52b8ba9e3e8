"""Replaces the workers of an edited type: idle ones only, and a few at a time."""

import math

from raytide.lifecycle.draft import Draft
from raytide.lifecycle.scale_down import ScaleDown
from raytide.model.claims import ALIVE, JOINED, PENDING, Phase
from raytide.model.reasons import Reason, Why
from raytide.model.text import plural

DRIFT = Reason(Why.DRIFT, "its type was edited")
# What a replacement is launched for: it takes the place of a node that was idle, yet kept.
STANDING = (Why.MINIMUM, Why.FLOOR, Why.SPARE)
REPLACED = (Why.DRIFT, Why.RIGHT_SIZING)


def disruptions_allowed(draft: Draft) -> int:
    """A worker is out of service from its drain until its replacement has joined."""
    limit, alive = draft.config.policy.max_disruption, draft.within(ALIVE)
    most = max(math.floor(limit.of(len(alive))), limit.value > 0)
    return most - sum(
        claim.reason.code in (STANDING if claim.phase in PENDING else REPLACED)
        for claim in alive
        if claim.phase is not Phase.RUNNING
    )


def replace_drifted(draft: Draft, down: ScaleDown) -> None:
    """The plan then buys whatever is missed."""
    drifted = [claim for claim in draft.within(JOINED) if draft.has_drifted(claim)]
    if not drifted:
        return
    # If the edit broke the type, the old workers are all that there is.
    failing = sorted({claim.node_type for claim in drifted} & draft.backoffs.keys())
    limit = draft.config.policy.max_disruption
    if draft.halt or not limit.value:
        pace = f"not replaced, as {draft.halt.text if draft.halt else 'max_disruption is 0'}"
    else:
        pace = f"replaced as they fall idle, within max_disruption: {limit}"
        pace += f", once {', '.join(failing)} can be launched again" * bool(failing)
    subject = plural(len(drifted), "worker")
    draft.problems["drift"] = f"Launched before their type was edited: {subject}. They are {pace}."

    allowed = 0 if draft.halt else disruptions_allowed(draft)
    for unit in down.least_missed_first(down.units):
        due = allowed > 0 and draft.has_drifted(unit[0]) and unit[0].node_type not in failing
        if due and down.has_settled(unit) and down.remove(unit, DRIFT):
            allowed -= len(unit)
