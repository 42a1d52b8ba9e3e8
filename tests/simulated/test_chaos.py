"""The chaos run on fixed seeds, and proof that its checks catch a controller that breaks a rule."""

from dataclasses import replace

import pytest

from raytide.control.controller import Controller
from raytide.lifecycle import dispatch, drift, machines, scale_down, situation
from raytide.model.claims import Phase
from raytide.model.ledger import Ledger
from raytide.model.policy import Policy
from raytide.sim import world
from raytide.sim.chaos import Chaos
from raytide.sim.invariants import Invariants, ViolationError
from tests.support import config, kind


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 200))]
)
def test_safe_under_faults_and_settled_once_they_stop(seed):
    Chaos(seed).run()


def test_a_seed_replays_exactly():
    first, second = Chaos(7), Chaos(7)
    first.run()
    second.run()
    assert first.story == second.story
    assert first.world.store.events == second.world.store.events


def launch_before_the_commit(patch):
    commit, act, held = world.WatchedStore.commit, Controller._act, []
    patch.setattr(world.WatchedStore, "commit", lambda *arguments: held.append(arguments))

    def act_then_commit(self, plan, snapshot):
        arguments = held.pop()
        act(self, plan, snapshot)
        commit(*arguments)

    patch.setattr(Controller, "_act", act_then_commit)


def repeat_under_a_new_token(patch):
    real = dispatch.dispatch_launches

    def launches(draft):
        return [replace(request, token=draft.new_id("again")) for request in real(draft)]

    patch.setattr("raytide.lifecycle.decide.dispatch_launches", launches)


def count_only_machines_that_have_joined(patch):
    patch.setattr(situation, "ALIVE", frozenset({Phase.RUNNING}))


def trust_the_first_listing(patch):
    patch.setattr(machines, "_proves_absence", lambda *_: True)


def terminate_without_a_drain(patch):
    def remove(self, unit, reason):
        if idle := not any(map(self._work_on, unit)):
            for claim in unit:
                self._draft.retire(claim, reason)
        return idle

    patch.setattr(scale_down.ScaleDown, "_remove", remove)


def own_every_machine(patch):
    patch.setattr(machines, "is_ours", lambda *_: True)


def ignore_the_hourly_price(patch):
    patch.setattr(situation, "price_room", lambda *_: Policy().price_cap)
    patch.setattr(dispatch, "price_room", lambda *_: Policy().price_cap)


def forget_to_bill(patch):
    patch.setattr(Ledger, "billing", lambda self, *_: self)


def tear_down_unasked(patch):
    def watch(draft):
        if draft.now > world.START + 120:
            draft.shut_down("no reason")

    patch.setattr("raytide.lifecycle.decide.watch_spending", watch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (launch_before_the_commit, "launched before its commit"),
        (repeat_under_a_new_token, "a claim has two machines"),
        (count_only_machines_that_have_joined, "max_workers"),
        (trust_the_first_listing, "max_workers"),
        (terminate_without_a_drain, "ended without a drain"),
        (own_every_machine, "foreign"),
        (ignore_the_hourly_price, "max_price_per_hour"),
        (forget_to_bill, "the ledger is short"),
        (tear_down_unasked, "a teardown had no cause"),
    ],
)
def test_a_broken_rule_is_caught(monkeypatch, sabotage, complaint):
    sabotage(monkeypatch)
    assert any(complaint in verdict(seed) for seed in range(200))


def verdict(seed):
    try:
        Chaos(seed).run()
    except ViolationError as violation:
        return str(violation)
    return ""


def test_replacing_too_many_at_once_is_caught(monkeypatch):
    """A chaos run seldom has enough idle workers of an edited type for this."""
    monkeypatch.setattr(drift, "disruptions_allowed", lambda _: 100)
    w = world.World(config({"a": kind(CPU=1, least=5)}))
    Invariants(w)
    w.run(60)
    w.configure(config({"a": kind(CPU=2, least=5)}))
    with pytest.raises(ViolationError, match="over max_disruption"):
        w.run(60)
