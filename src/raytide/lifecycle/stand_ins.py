"""Moves back to a cheap type after a shortage, without losing work.

Ray sends work to whatever is there. A dear worker that waited out its idle timeout would get
new work first, and could stay for ever.
"""

from collections import Counter
from collections.abc import Container

from raytide.lifecycle.draft import Draft
from raytide.lifecycle.drift import disruptions_allowed
from raytide.lifecycle.scale_down import ScaleDown
from raytide.model.claims import ALIVE
from raytide.model.reasons import Reason, Why


def release_stand_ins(draft: Draft, down: ScaleDown, needed: Container[str]) -> None:
    stand_ins = [
        unit
        for unit in (down.units if any(c.stands_in_for for c in draft.claims.values()) else ())
        if unit[0].stands_in_for and not any(claim.id in needed for claim in unit)
    ]
    allowed = disruptions_allowed(draft) if stand_ins else 0
    existing = (
        Counter(claim.node_type for claim in draft.within(ALIVE)) if allowed > 0 else Counter()
    )
    for unit in stand_ins:
        cheap = draft.config.worker_types.get(unit[0].stands_in_for)
        if allowed <= 0 or not cheap or cheap.name in draft.backoffs or down.at_minimum(unit):
            continue
        reason = Reason(Why.RIGHT_SIZING, f"idle, and the cheaper {cheap.name} is available again")
        has_room = existing[cheap.name] + cheap.hosts <= cheap.max_workers
        if has_room and down.has_settled(unit) and down.remove(unit, reason):
            allowed -= len(unit)
