"""Finished replays as plain data: what `simulate --json` prints and its reports are made from."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from raytide.model.demand import Demand, Shape
from raytide.model.resources import quantities
from raytide.sim.conditions import Conditions
from raytide.sim.measure import measure
from raytide.sim.replay import TRYING, Replay
from raytide.sim.world import START

Json = dict[str, Any]


def compare(
    trace: str,
    names: Sequence[str],
    replays: Sequence[Replay],
    window_s: float,
    conditions: Conditions,
    seed: int,
) -> Json:
    types = {t.name: t for replay in replays for t in replay.world.config.worker_types.values()}
    return {
        "trace": trace,
        "tasks": len(replays[0].tasks),
        "window_s": window_s,
        "seed": seed,
        "boot_s": {name: conditions.boot_s_of(node_type) for name, node_type in types.items()},
        "sold_out": {
            name: {"out_s": shortage.out_s, "every_s": shortage.every_s}
            for name, shortage in conditions.shortages.items()
        },
        "mean_life_s": dict(conditions.mean_life_s),
        "configs": [_describe(n, r, window_s) for n, r in zip(names, replays, strict=True)],
    }


def _describe(name: str, replay: Replay, window_s: float) -> Json:
    measures, config = measure(replay, window_s), replay.world.config
    types = {config.head.name: config.head, **config.worker_types}
    why = replay.world.store.state.teardown_reason
    result = {
        "file": name,
        "total_cost": measures.cost,
        "estimated_prices": [
            t.name
            for t in map(types.__getitem__, measures.bill)
            if t.price_is_estimate and t.price_per_hour
        ],
        "bill": [{"type": kind, **asdict(line)} for kind, line in measures.bill.items()],
        "wait_s": {
            "mean": measures.mean_wait_s,
            "p50": measures.wait_s(0.5),
            "p95": measures.wait_s(0.95),
            "max": measures.wait_s(1),
        },
        "utilisation": dict(measures.utilisation),
        "workers": {
            "mean": measures.mean_workers,
            "peak": measures.peak_workers,
            "launched": measures.launched,
        },
        "restarted": measures.interrupted,
        "unfinished": [_unfinished(demand, replay) for demand in measures.unfinished],
        "shut_down": {"after_s": replay.shut_down_at - START, "reason": why} if why else None,
        "series": asdict(measures.series),
    }
    rounded: Json = _rounded(result)
    return rounded


def _unfinished(demand: Demand, replay: Replay) -> Json:
    return {
        "request": str(demand),
        "resources": quantities(demand.shape.resources),
        "count": demand.count,
        "reason": _why_unfinished(demand.shape, replay),
    }


def _why_unfinished(shape: Shape, replay: Replay) -> str:
    if replay.world.store.state.teardown:
        return "the cluster had shut itself down"
    reasons = [w.reason for w in replay.world.status.waiting if w.demand.shape == shape]
    causes = [reason.text for reason in reasons if reason.code not in TRYING]
    if not causes and not any(run.shape == shape for run in replay.runs):
        causes = [
            f"{name}: {b.reason.text}" for name, b in replay.world.store.state.backoffs.items()
        ]
    return causes[0] if causes else "its workers were preempted again and again"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value
