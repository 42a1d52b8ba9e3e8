"""Commands that read a file and start nothing."""

import sys
from pathlib import Path

from raytide.cli import render
from raytide.cli.terminal import plain
from raytide.config.load import load_config
from raytide.model.config import ClusterConfig, NodeType
from raytide.model.resources import describe
from raytide.model.text import duration, money, plural


def load(file: Path) -> ClusterConfig:
    config = load_config(file)
    for warning in config.warnings:
        print(f"warning: {plain(warning)}", file=sys.stderr)
    return config


def highest_price(config: ClusterConfig) -> float:
    """The hourly price if the cluster grew as dear as its limits allow."""
    types = sorted(config.worker_types.values(), key=lambda t: -t.price_per_hour)
    room = config.max_workers - sum(t.min_workers for t in types)
    price = config.head.price_per_hour
    for node_type in types:
        extra = min(room, node_type.max_workers - node_type.min_workers)
        price += (node_type.min_workers + extra) * node_type.price_per_hour
        room -= extra
    cap = config.policy.max_price_per_hour
    return price if cap is None else min(price, cap)


def limits(config: ClusterConfig) -> str:
    most = min(config.max_workers, sum(t.max_workers for t in config.worker_types.values()))
    return f"up to {plural(most, 'worker')} and {money(highest_price(config))}/h"


def price_of(node_type: NodeType) -> str:
    return money(node_type.price_per_hour) + (" (estimate)" if node_type.price_is_estimate else "")


def validate(file: Path, as_json: bool) -> None:
    config = load(file)
    types = config.worker_types.values()
    if as_json:
        render.show_json(
            {
                "name": config.name,
                "provider": config.provider,
                "max_workers": config.max_workers,
                "highest_price_per_hour": round(highest_price(config), 6),
                "head": _describe(config.head),
                "worker_types": [_describe(node_type) for node_type in types],
                "warnings": list(config.warnings),
            }
        )
        return
    rows = [
        (
            t.name,
            describe(t.amounts),
            f"{t.min_workers} to {t.max_workers}",
            duration(t.idle_timeout_s),
            price_of(t),
        )
        for t in types
    ]
    render.show(f"{config.name} is valid: {limits(config)}.")
    if rows:
        render.show("\n" + render.table(("TYPE", "RESOURCES", "WORKERS", "IDLE", "PRICE/H"), rows))


def _describe(node_type: NodeType) -> render.Json:
    return {
        "name": node_type.name,
        "resources": node_type.resources,
        "labels": dict(node_type.labels),
        "min_workers": node_type.min_workers,
        "max_workers": node_type.max_workers,
        "idle_timeout_s": node_type.idle_timeout_s,
        "price_per_hour": node_type.price_per_hour,
        "price_is_estimate": node_type.price_is_estimate,
    }
