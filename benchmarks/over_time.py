"""The bill and the waits of Raytide and of Ray v2, on the same traces and simulated cloud.

    scripts/isolated .venv/bin/python benchmarks/over_time.py [--types CASE.json] [--pods PODS.csv]

Without files, the node types and the pods are made up.
"""

import argparse
import statistics
from dataclasses import replace
from random import Random

import traces

from raytide.sim.conditions import Conditions, Shortage
from raytide.sim.measure import measure
from raytide.sim.replay import Replay, play_all, replay_of

OUT_S, EVERY_S = 2 * traces.HOUR, 8 * traces.HOUR
NAMES = {"a": "A week of pods", "b": "The week, with spot", "c": "Bursts", "d": "Steady"}


def setting(letter, types, pods, seed):
    config = traces.config_of(types, spot=letter == "b")
    # All spot types are out together. Four seeds put that at each part of the cycle in turn.
    shortage = Shortage(OUT_S, EVERY_S, first_at_s=seed * OUT_S % EVERY_S)
    spot = {name: shortage for name in config.worker_types if name.endswith("-spot")}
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
    return measures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", help="a planner case, whose node_types are used")
    parser.add_argument("--pods", help="cpu_milli, memory_mib, gpu_milli, created_s, deleted_s")
    parser.add_argument("--traces", default="abcd")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument(
        "--contenders", nargs="+", default=["raytide", "ray"], help="or ray-unpaced"
    )
    options = parser.parse_args()
    types = traces.read_types(options.types)
    pods, ratios = traces.read_pods(options.pods, types), {}
    print(f"{'':36}{'bill':>8}{'first/it':>9}{'mean':>7}{'p95':>7}  bill and p95 by seed")
    for letter in options.traces:
        bills = []
        for name in options.contenders:
            runs = [play(name, *setting(letter, types, pods, s), s) for s in range(options.seeds)]
            bills.append(statistics.mean(run.cost for run in runs))
            ratios.setdefault(name, []).append(bills[0] / bills[-1])
            pooled = replace(runs[0], waits_s=sorted(w for run in runs for w in run.waits_s))
            print(
                f"{NAMES[letter]:22}{name:14}{bills[-1]:8.0f}{ratios[name][-1]:9.3f}"
                f"{pooled.mean_wait_s:6.0f}s{pooled.wait_s(0.95):6.0f}s ",
                ", ".join(f"{run.cost:.0f} {run.wait_s(0.95):.0f}s" for run in runs),
                *[f"{n} restarted" for n in [sum(run.interrupted for run in runs)] if n],
                flush=True,
            )
    for name in options.contenders[1:]:
        print(f"Mean bill over that of {name}: {statistics.mean(ratios[name]):.3f}")


if __name__ == "__main__":
    main()
