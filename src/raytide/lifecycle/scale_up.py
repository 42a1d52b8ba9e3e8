"""Turns the planner's purchases into claims."""

import re

from raytide.lifecycle.draft import Draft
from raytide.model.claims import Claim, Phase
from raytide.model.config import NodeType
from raytide.model.demand import Purpose, Share
from raytide.model.reasons import Reason, Why
from raytide.planning.problem import Purchase

SHARES_SHOWN = 3


def open_claims(draft: Draft, purchases: tuple[Purchase, ...]) -> None:
    for purchase in purchases:
        node_type = draft.config.worker_types[purchase.node_type]
        reason = reason_for(purchase.shares) if purchase.shares else minimum_reason(node_type)
        for _ in range(purchase.count):
            claim = Claim(
                id=draft.new_id(_slug(node_type.name)),
                node_type=node_type.name,
                phase=Phase.QUEUED,
                reason=reason,
                created_at=draft.now,
                since=draft.now,
                price_per_hour=node_type.price_per_hour,
                fingerprint=node_type.fingerprint,
                shares=purchase.shares,
            )
            draft.claims[claim.id] = claim


def _slug(name: str) -> str:
    """Claim ids become names of files, hosts and pods."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:20].strip("-") or "worker"


def reason_for(shares: tuple[Share, ...]) -> Reason:
    if groups := sorted({share.group for share in shares if share.purpose is Purpose.GROUP}):
        more = f" and {len(groups) - 1} more" if len(groups) > 1 else ""
        return Reason(Why.GROUP, f"for placement group {groups[0][:8]}{more}")
    work = [share.demand for share in shares if share.purpose is Purpose.WORK]
    if work:
        shown = ", ".join(map(str, work[:SHARES_SHOWN]))
        return Reason(Why.DEMAND, f"for {shown}{' and more' if len(work) > SHARES_SHOWN else ''}")
    advice = "The request outlives its driver. Clear it with request_resources(num_cpus=0)."
    return Reason(Why.FLOOR, "for request_resources", advice)


def minimum_reason(node_type: NodeType) -> Reason:
    text = f"for min_workers: {node_type.min_workers} of {node_type.name}"
    return Reason(Why.MINIMUM, text, f"Lower min_workers of {node_type.name} to let it go.")
