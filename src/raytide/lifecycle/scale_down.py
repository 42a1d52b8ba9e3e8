"""Decides which nodes leave, and gives each of the others its reason to stay."""

from collections import Counter
from collections.abc import Mapping

from raytide.lifecycle.draft import Draft
from raytide.lifecycle.scale_up import minimum_reason
from raytide.lifecycle.situation import serving
from raytide.model.claims import PENDING, Claim, Phase
from raytide.model.plan import EventKind
from raytide.model.ray import NodeStatus
from raytide.model.reasons import Reason, Why
from raytide.model.text import duration

UNNEEDED = Reason(Why.UNNEEDED, "no longer needed")
DRIFT = Reason(Why.DRIFT, "its type was edited")
# What a replacement is launched for: it takes the place of a node that was idle, yet kept.
STANDING = (Why.MINIMUM, Why.FLOOR)
CHEAPEST_TO_LOSE = {Phase.QUEUED: 0, Phase.LAUNCHING: 1, Phase.STARTING: 2, Phase.RUNNING: 3}


class ScaleDown:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._counts: Counter[str] = Counter()
        self._drain_slots = draft.tuning.max_drains - len(draft.within({Phase.DRAINING}))
        self.drains: list[Claim] = []
        self.unneeded_since: dict[str, float] = {}

    def enforce_limits(self) -> None:
        """After a limit was lowered: give up what is least missed, and never busy work."""
        draft, claims = self._draft, serving(self._draft)
        self._counts = Counter(claim.node_type for claim in claims)
        for limit in (self._over_own_limit, self._over_overall_limit):
            if not any(map(limit, self._counts)):
                continue
            for claim in self._least_missed_first(claims):
                if claim.id not in draft.kept and (text := limit(claim.node_type)):
                    self._shed(claim, text)

    def _over_own_limit(self, name: str) -> str:
        node_type = self._draft.config.worker_types.get(name)
        if node_type is None:
            return f"the type {name} is not in the config"
        over = self._counts[name] > node_type.max_workers
        return f"over max_workers: {node_type.max_workers} of {name}" if over else ""

    def _over_overall_limit(self, name: str) -> str:
        limit = self._draft.config.max_workers
        over = self._counts.total() > limit and not self._at_minimum(name)
        return f"over the cluster's max_workers: {limit}" if over else ""

    def _shed(self, claim: Claim, text: str) -> None:
        draft, reason = self._draft, Reason(Why.OVER_LIMIT, text)
        self._counts[claim.node_type] -= 1
        draft.kept[claim.id] = Reason(Why.OVER_LIMIT, f"{text}; it leaves once it is idle")
        node = draft.nodes.get(claim.id)
        if node is None:
            draft.retire(claim, reason)
        elif claim.phase is Phase.RUNNING and node.status is NodeStatus.IDLE:
            self._drain(claim, reason)

    def replace_drifted(self) -> None:
        """Drain the idle nodes of an edited type, a few at a time. The plan buys what is missed."""
        draft = self._draft
        drifted = [c for c in draft.within({Phase.RUNNING}) if draft.has_drifted(c)]
        if not drifted:
            return
        live = draft.within(set(Phase) - {Phase.ENDED})
        # A node is out of service from its drain until its replacement has joined.
        out = sum(
            c.reason.code in STANDING if c.phase in PENDING else c.reason.code is Why.DRIFT
            for c in live
            if c.phase is not Phase.RUNNING
        )
        allowed = max(1, len(live) // 10) - out
        for claim in self._least_missed_first(drifted):
            idle = self._idle_s(claim) >= draft.tuning.settle_s
            if allowed > 0 and idle and self._drain(claim, DRIFT):
                allowed -= 1
                self._counts[claim.node_type] -= 1

    def release_unneeded(self, needed: Mapping[str, Reason]) -> None:
        """`needed` has the claims that the plan counts on."""
        draft = self._draft
        spare = []
        for claim in serving(draft):
            node = draft.nodes.get(claim.id)
            if claim.id in draft.kept:
                continue
            if node and node.status is NodeStatus.BUSY:
                draft.kept[claim.id] = Reason(Why.BUSY, node.activity or "it has work")
            elif claim.id in needed:
                draft.kept[claim.id] = needed[claim.id]
            else:
                spare.append(claim)
        cancelling = set()
        for claim in self._least_missed_first(spare):
            if self._at_minimum(claim.node_type):
                draft.kept[claim.id] = minimum_reason(draft.config.worker_types[claim.node_type])
            elif claim.phase in PENDING:
                self._counts[claim.node_type] -= 1
                if not self._cancel(claim):
                    cancelling.add(claim.node_type)
            else:
                self._counts[claim.node_type] -= 1
                self._expire(claim, launches_go_first=claim.node_type in cancelling)

    def _cancel(self, claim: Claim) -> bool:
        draft = self._draft
        since = draft.snapshot.memory.unneeded_since.get(claim.id, draft.now)
        overdue = draft.now - since >= draft.tuning.cancel_after_s and claim.id not in draft.nodes
        if claim.phase is Phase.QUEUED or overdue:
            draft.retire(claim, UNNEEDED)
            return True
        self.unneeded_since[claim.id] = since
        draft.kept[claim.id] = Reason(Why.UNNEEDED, "no longer needed; about to be cancelled")
        return False

    def _expire(self, claim: Claim, launches_go_first: bool) -> None:
        draft = self._draft
        node_type = draft.config.worker_types[claim.node_type]
        idle_s = self._idle_s(claim)
        # Even with no timeout, a new node gets the moment that Ray needs to send it work.
        left_s = max(node_type.idle_timeout_s, draft.tuning.settle_s) - idle_s
        if claim.attempts and claim.retry_at > draft.now:
            draft.kept[claim.id] = claim.reason
        elif left_s > 0 or launches_go_first or not self._drain_slots:
            text = f"idle for {duration(idle_s)}; leaves in {duration(left_s)}"
            advice = "Lower idle_timeout_minutes, or the type's idle_timeout_s, to leave sooner."
            draft.kept[claim.id] = Reason(Why.IDLE_TIMEOUT, text, advice)
        else:
            self._drain(claim, Reason(Why.IDLE, f"idle for {duration(idle_s)}"))

    def _drain(self, claim: Claim, reason: Reason) -> bool:
        draft = self._draft
        if self._drain_slots <= 0 or claim.retry_at > draft.now:
            return False
        self._drain_slots -= 1
        claim = draft.move(claim, Phase.DRAINING, reason=reason, attempts=claim.attempts + 1)
        draft.tell(EventKind.DRAIN, claim, reason.text)
        self.drains.append(claim)
        return True

    def _at_minimum(self, name: str) -> bool:
        node_type = self._draft.config.worker_types.get(name)
        return node_type is not None and self._counts[name] <= node_type.min_workers

    def _idle_s(self, claim: Claim) -> float:
        # Ray's idle clock can start before the node registers.
        node = self._draft.nodes.get(claim.id)
        if node is None or node.status is not NodeStatus.IDLE:
            return -1.0
        return min(node.idle_s, self._draft.now - claim.joined_at)

    def _least_missed_first(self, claims: list[Claim]) -> list[Claim]:
        return sorted(
            claims, key=lambda c: (CHEAPEST_TO_LOSE[c.phase], -self._idle_s(c), -c.created_at)
        )
