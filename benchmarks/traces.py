"""The four workloads of `over_time.py`, from made-up data or from files that the user names."""

import bisect
import csv
import json
from pathlib import Path
from random import Random

import cases

from raytide.config.load import parse_config
from raytide.model.demand import Shape
from raytide.model.resources import amounts
from raytide.model.trace import Submission

MINUTE, HOUR, DAY = 60, 3600, 86400
WEEK = 7 * DAY
SPOT_PRICE = 0.35
BURSTS, BURST_TASKS = 6, 500
STEADY_TASKS, STEADY_S = 200, 6 * HOUR


def read_types(path):
    return json.loads(Path(path).read_text())["node_types"] if path else cases.catalogue()


def config_of(types, spot=False):
    offerings = {"": 1, "-spot": SPOT_PRICE} if spot else {"": 1}
    sections = {
        name + suffix: {
            "resources": kind["resources"],
            "labels": kind["labels"],
            "price_per_hour": kind["price"] * share,
            "max_workers": kind["max"],
        }
        for name, kind in types.items()
        for suffix, share in offerings.items()
    }
    document = {
        "cluster_name": "benchmark",
        "provider": {"type": "process"},
        "max_workers": 100_000,
        "idle_timeout_minutes": 5,
        "head_node_type": "head",
        "available_node_types": {"head": {"price_per_hour": 0}, **sections},
    }
    return parse_config(json.dumps(document).encode(), Path("benchmark.yaml"))


def read_pods(path, types):
    """`(created_s, deleted_s, shape)` for each pod that some type can hold, oldest first."""
    pods = list(_made_up_pods() if path is None else _pods_in(path))
    sizes = [dict(amounts(kind["resources"])) for kind in types.values()]

    def fits(shape):
        return any(all(size.get(r, 0) >= n for r, n in shape.resources) for size in sizes)

    kept = sorted(pod for pod in pods if fits(pod[2]))
    print(f"{len(pods) - len(kept)} of {len(pods):,} pods fit no type, and are left out")
    return kept


def _pods_in(path):
    with Path(path).open(newline="") as file:
        for row in csv.DictReader(file):
            resources = {
                "CPU": int(row["cpu_milli"]) / 1000,
                "memory": int(row["memory_mib"]) * 2**20,
                "GPU": int(row["gpu_milli"]) / 1000,
            }
            yield int(row["created_s"]), int(row["deleted_s"]), Shape(amounts(resources))


def _made_up_pods():
    random = Random(0)
    shapes = [Shape(amounts(kind["resources"])) for kind in cases.shapes(100, random, 0.85)]
    for shape in random.choices(shapes, [1 / rank for rank in range(1, 101)], k=2000):
        created_s = random.randrange(WEEK)
        yield created_s, created_s + round(random.lognormvariate(6, 2)), shape


def busiest_week(pods):
    times = [created_s for created_s, _, _ in pods]
    first = max(range(len(pods)), key=lambda i: bisect.bisect_left(times, times[i] + WEEK) - i)
    start, end = times[first], times[first] + WEEK
    return tuple(
        Submission(created_s - start, min(deleted_s, end) - created_s, shape)
        for created_s, deleted_s, shape in pods[first:]
        if created_s < end
    )


def bursts(pods, random):
    return tuple(
        Submission(burst * 30 * MINUTE, random.uniform(10, 120), random.choice(pods)[2])
        for burst in range(BURSTS)
        for _ in range(BURST_TASKS)
    )


def steady(pods, random):
    """Each task is submitted when the one before it in its lane would end, had it not waited."""
    rows = []
    for _ in range(STEADY_TASKS):
        at_s = 0.0
        while at_s < STEADY_S:
            duration_s = random.uniform(10, 60) * MINUTE
            rows.append(Submission(at_s, min(duration_s, STEADY_S - at_s), random.choice(pods)[2]))
            at_s += duration_s
    return tuple(sorted(rows, key=lambda row: row.at_s))
