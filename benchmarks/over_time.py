"""The bill and the waits of Raytide and of Ray v2, on the same traces and simulated cloud.

    scripts/isolated .venv/bin/python benchmarks/over_time.py [--types CASE.json] [--pods PODS.csv]

Without files, the node types and the pods are made up.
"""

import argparse
import statistics
import time
from random import Random

import traces

from raytide.sim.conditions import Conditions, Shortage
from raytide.sim.measure import measure
from raytide.sim.replay import Replay, play_all, replay_of

SHORTAGE = Shortage(out_s=2 * traces.HOUR, every_s=8 * traces.HOUR)
NAMES = {"a": "A week of pods", "b": "The week, with spot", "c": "Bursts", "d": "Steady"}


def setting(letter, types, pods, seed):
    config = traces.config_of(types, spot=letter == "b")
    spot = {name: SHORTAGE for name in config.worker_types if name.endswith("-spot")}
    make = {"c": traces.bursts, "d": traces.steady}.get(letter)
    trace = make(pods, Random(seed)) if make else traces.busiest_week(pods)
    return config, trace, Conditions(shortages=spot)


def play(contender, config, trace, conditions, seed):
    """Each plays until it has no workers. The head is free, so the windows need not be equal."""
    if contender == "raytide":
        replay = replay_of(config, trace, conditions, seed)
    else:
        from ray_autoscaler import RayWorld

        world = RayWorld(config, seed, paced=contender == "ray")
        conditions.impose(world, seed)
        replay = Replay(world, trace)
    play_all([replay])
    assert replay.world.run_until(lambda: not replay.world.cloud.machines, traces.DAY)
    measures = measure(replay, replay.world.elapsed_s)
    assert not measures.unfinished
    assert not measures.interrupted
    return measures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", help="a planner case, whose node_types are used")
    parser.add_argument("--pods", help="cpu_milli, memory_mib, gpu_milli, created_s, deleted_s")
    parser.add_argument("--traces", default="abcd")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--contenders", nargs="+", default=["raytide", "ray"], help="also ray-unpaced"
    )
    options = parser.parse_args()
    types = traces.read_types(options.types)
    pods, ratios = traces.read_pods(options.pods, types), {}
    print(f"{'':36}{'bill':>10}{'ours/it':>9}{'mean':>8}{'p95':>8}{'launched':>10}{'took':>7}")
    for letter in options.traces:
        ours = None
        for contender in options.contenders:
            began = time.monotonic()
            m = play(contender, *setting(letter, types, pods, options.seed), options.seed)
            ours = ours or m
            ratios.setdefault(contender, []).append(ours.cost / m.cost)
            print(
                f"{NAMES[letter]:22}{contender:14}{m.cost:10.2f}{ours.cost / m.cost:9.3f}"
                f"{m.mean_wait_s:7.0f}s{m.wait_s(0.95):7.0f}s{m.launched:10}"
                f"{time.monotonic() - began:6.0f}s",
                flush=True,
            )
    for contender in options.contenders[1:]:
        print(f"Mean bill over {contender}'s: {statistics.mean(ratios[contender]):.3f}")


if __name__ == "__main__":
    main()
