"""Fate sharing: a monitor that ends takes the workers above the minimums with it."""

from collections import Counter
from collections.abc import Iterable

from raytide.lifecycle.machines import is_ours
from raytide.model.config import ClusterConfig
from raytide.model.provider import TAG_NODE_TYPE, Machine, Provider

ROUNDS = 3  # a launch may still be under way


def above_minimums(config: ClusterConfig, uid: str, machines: Iterable[Machine]) -> list[str]:
    room = Counter({name: kind.min_workers for name, kind in config.worker_types.items()})
    doomed = []
    for machine in (machine for machine in machines if is_ours(config, uid, machine)):
        name = machine.tags.get(TAG_NODE_TYPE, "")
        if room[name] and not machine.stopped:
            room[name] -= 1
        else:
            doomed.append(machine.id)
    return doomed


def share_fate(config: ClusterConfig, uid: str, provider: Provider) -> int:
    """Without the controller, whose failure may be the very cause. Returns how many it ended."""
    ended: set[str] = set()
    for _ in range(ROUNDS):
        left = [machine for machine in provider.list() if machine.id not in ended]
        if not (doomed := above_minimums(config, uid, left)):
            break
        provider.terminate(doomed)
        ended.update(doomed)
    return len(ended)
