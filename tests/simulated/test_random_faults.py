"""Random work under random faults. The seed alone replays a failure."""

import math
from collections import Counter
from random import Random

import pytest

from raytide.model.demand import Strategy
from raytide.sim.cloud import Fault, Weather
from raytide.sim.world import World
from tests.support import config, demand, kind, machines, shape

TYPES = {
    "small": kind(0.1, least=1, most=5, CPU=2),
    "large": kind(0.35, most=3, CPU=8),
    "gpu": kind(2.0, most=4, also={"hosts_per_replica": 2}, CPU=4, GPU=2),
}
MAX_WORKERS = 9
SHAPES = [shape(CPU=1), shape(CPU=2), shape(CPU=6), shape(CPU=1, GPU=0.5), shape(GPU=2)]


def watch(w):
    """Asserts the safety rules after every step and at every termination."""
    cloud = w.cloud

    def after_step():
        assert len(cloud.machines) <= MAX_WORKERS
        for name, count in machines(w).items():
            assert count <= TYPES[name]["max_workers"]
        assert max(Counter(m.claim_id for m in cloud.history).values(), default=0) <= 1
        assert "planner" not in w.status.problems

    def on_terminate(machine):
        node = machine.node
        if node and node.tasks and not (node.silent or node.dead):
            claim = next(c for c in w.store.state.claims.values() if c.machine_id == machine.id)
            # A worker that joins while the order to end it is on its way cannot be saved.
            just_joined = not claim.node_id and w.timeline.now - node.joined_at < 5
            assert just_joined or claim.reason.code == "broken_replica", claim

    w.after_step, cloud.on_terminate = after_step, on_terminate


def disturb(w, random, tasks):
    weather, some_machine = w.cloud.weather, random.choice([None, *w.cloud.machines.values()])
    name, seconds = random.choice(list(TYPES)), random.uniform(5, 90)
    match random.randrange(14):
        case 0 | 1 | 2:
            tasks += w.ray.submit(random.choice(SHAPES), random.randint(1, 8), seconds)
        case 3:
            tasks += w.ray.submit_group(random.choice(list(Strategy)), [shape(CPU=2)] * 2, seconds)
        case 4:
            w.ray.finish([task for task in tasks if not task.gang and random.random() < 0.7])
        case 5:
            w.ray.floor = random.choice([(), (demand(6, CPU=1),)])
        case 6 | 7:
            w.run_until(lambda: w.store.state.batches, 5)
            w.crash(down_s=random.uniform(0, 30))
        case 8:
            weather.capacity = {name: random.randint(0, 2)}
        case 9:
            weather.crashes_on_boot = {name} if random.random() < 0.4 else set()
        case 10 if some_machine:
            w.cloud.destroy(some_machine)
        case 11 if some_machine:
            w.cloud.stop(some_machine, "preempted")
        case 12:
            w.ray.reachable = random.random() < 0.6
        case 13 if random.random() < 0.3:
            w.ray.restart_head()


@pytest.mark.parametrize("seed", range(20))
def test_safe_under_faults_and_settled_once_they_stop(seed):
    random, tasks = Random(seed), []
    weather = Weather(
        boot_s=lambda _: math.inf if random.random() < 0.03 else random.uniform(5, 60),
        listing_lag_s=random.choice((0, 7)),
        names_machines=random.random() < 0.5,
        fault=lambda *_: random.choice(list(Fault)) if random.random() < 0.15 else None,
    )
    w = World(config(TYPES, max_workers=MAX_WORKERS, idle_timeout_minutes=0.3), weather, seed)
    w.latency_s = lambda: random.uniform(0.01, 1)
    watch(w)
    for _ in range(30):
        disturb(w, random, tasks)
        w.run(random.uniform(0, 20))

    w.cloud.weather = Weather(names_machines=weather.names_machines)
    w.ray.reachable, w.ray.floor = True, ()
    assert w.run_until(lambda: all(task.done for task in tasks), 3000), w.status

    def at_rest():
        return machines(w) == {"small": 1} and [n.state for n in w.status.nodes] == ["idle"]

    assert w.run_until(at_rest, 1500), w.status
    events = len(w.store.events)
    w.run(100)
    assert len(w.store.events) == events
