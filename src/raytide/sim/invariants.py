"""The safety rules, judged by what the simulated cloud and Ray see done to them."""

from collections import Counter
from collections.abc import Iterable

from raytide.lifecycle.replicas import FAULTS
from raytide.model.claims import Claim
from raytide.model.config import ClusterConfig
from raytide.model.policy import PRICE_TOLERANCE
from raytide.model.provider import TAG_KIND, TAG_UID
from raytide.model.reasons import Why
from raytide.model.snapshot import State
from raytide.sim.cloud import SimMachine
from raytide.sim.node import Node
from raytide.sim.world import UID, World

# From the reading that a decision rests on until its call arrives, with the slowest calls.
ON_THE_WIRE_S = 5.0


class ViolationError(AssertionError):
    pass


def require(condition: object, rule: str, subject: object = "") -> None:
    if not condition:
        raise ViolationError(f"{rule}: {subject}".removesuffix(": "))


def is_ours(machine: SimMachine) -> bool:
    return machine.tags.get(TAG_UID) == UID and machine.tags.get(TAG_KIND) == "worker"


class Invariants:
    """Counts and prices rise only when a machine is created, so that is where they are checked."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._configs: list[ClusterConfig] = []  # each that was ever in force
        self._committed: dict[str, int] = {}  # by claim: the config at its first commit
        self._launched: set[str] = set()
        self._spent = 0.0
        world.store.on_commit.append(self._after_commit)
        world.cloud.on_create = self._before_creating
        world.cloud.on_terminate = self._before_terminating
        world.ray.on_drain = self._before_draining
        world.after_step = self._after_step

    def forget_spending(self) -> None:
        """It is lost with the store, since no machine's tags hold it."""
        self._spent = 0.0

    def _after_commit(self, state: State) -> None:
        if not self._configs or self._configs[-1] is not self._world.config:
            self._configs.append(self._world.config)
        for claim_id in state.claims:
            self._committed.setdefault(claim_id, len(self._configs) - 1)
        require(state.ledger.cost >= self._spent, "spending was forgotten")
        self._spent = state.ledger.cost

    def _after_step(self) -> None:
        problems = self._world.status.problems
        require("planner" not in problems, "planning failed", problems.get("planner"))

    def _before_creating(self, new: SimMachine) -> None:
        if not is_ours(new):
            return
        world, claim_id, name = self._world, new.claim_id, new.node_type.name
        require(claim_id in self._committed, "a machine was launched before its commit", claim_id)
        require(claim_id not in self._launched, "a claim has two machines", claim_id)
        self._launched.add(claim_id)
        types = [m.node_type for m in (*world.cloud.machines.values(), new) if is_ours(m)]
        counts, price = Counter(t.name for t in types), sum(t.price_per_hour for t in types)
        spent = world.store.state.ledger.at(world.timeline.now - ON_THE_WIRE_S).cost
        # An edit cannot call back what was decided before it.
        configs = self._configs[self._committed[claim_id] :]

        def within(rule: str, verdicts: Iterable[bool]) -> None:
            require(any(verdicts), rule, f"{dict(counts)} at {price:g}/h, by {claim_id}")

        within("over max_workers", (counts.total() <= c.max_workers for c in configs))
        within(
            "over a type's max_workers",
            (counts[name] <= t.max_workers for c in configs if (t := c.worker_types.get(name))),
        )
        within(
            "over max_price_per_hour",
            (
                price + c.head.price_per_hour <= c.policy.price_cap + PRICE_TOLERANCE
                for c in configs
            ),
        )
        within(
            "launched past max_total_cost",
            (c.policy.max_total_cost is None or spent < c.policy.max_total_cost for c in configs),
        )

    def _before_terminating(self, machine: SimMachine) -> None:
        require(is_ours(machine), "a foreign machine was ended", machine.id)
        node, state = machine.node, self._world.store.state
        if node is None or node.dead or node.silent or state.teardown:
            return
        claim = next((c for c in state.claims.values() if c.machine_id == machine.id), None)
        rule = f"a {'busy' if node.tasks else 'healthy'} node was ended without a drain"
        require(self._needs_no_drain(node, claim), rule, claim or machine.id)

    def _needs_no_drain(self, node: Node, claim: Claim | None) -> bool:
        if claim and claim.replica and claim.reason.code in (*FAULTS, Why.BROKEN_REPLICA):
            return True
        # A worker that joins while the order to end it is on its way cannot be saved.
        unseen = claim is None or claim.node_id != node.id
        return unseen and self._world.timeline.now - node.joined_at < ON_THE_WIRE_S

    def _before_draining(self, node: Node, if_idle: bool) -> None:
        machine = next((m for m in self._world.cloud.history if m.node is node), None)
        require(machine and is_ours(machine), "the head or a foreign node was drained", node.id)
        noticed = machine and machine.listed_as.preempt_at is not None
        require(if_idle or noticed, "a node was closed to work with no notice", node.id)
