"""Finds out when a node's free GPUs are in pieces that are too small for what waits.

Ray reports only their sum, and two half-used GPUs look like one that is free. The sign is a
request that seems to fit, and that Ray goes on not placing while nothing moves on that node.
"""

from collections.abc import Mapping
from dataclasses import replace

from raytide.model.demand import Shape, selects
from raytide.model.ray import RayNode, RayState
from raytide.model.resources import GPU, UNIT, Amounts, amount_of
from raytide.model.snapshot import Memory

PATIENCE_S = 10.0


def remember_waits(now: float, ray: RayState, memory: Memory) -> Memory:
    """Call before `memory.free` is brought up to date."""
    shapes = [demand.shape for demand in ray.demands if amount_of(demand.shape.resources, GPU)]
    since = dict(memory.pending_since)
    changed_at = {node: at for node, at in memory.changed_at.items() if now - at < PATIENCE_S}
    if shapes:
        changed_at |= {n.id: now for n in ray.nodes if memory.free.get(n.id) != n.free}
    pending_since = tuple((shape, since.get(shape, now)) for shape in shapes)
    return replace(memory, changed_at=changed_at, pending_since=pending_since)


def usable_free(now: float, ray: RayState, memory: Memory) -> Mapping[str, Amounts]:
    """By node, where it differs: what is free, with the GPU cut to below what did not fit."""
    lingering = [shape for shape, since in memory.pending_since if now - since >= PATIENCE_S]
    usable = {}
    for node in ray.nodes if lingering else ():
        partly_used = 0 < amount_of(node.free, GPU) < amount_of(node.total, GPU) > UNIT
        if partly_used and node.id not in memory.changed_at and (asks := _asks(node, lingering)):
            usable[node.id] = tuple((r, min(asks) - 1 if r == GPU else n) for r, n in node.free)
    return usable


def _asks(node: RayNode, shapes: list[Shape]) -> list[int]:
    """The GPUs of each shape that the node seems to have room for."""
    free, labels = dict(node.free), dict(node.labels)
    return [
        amount_of(shape.resources, GPU)
        for shape in shapes
        if all(free.get(name, 0) >= amount for name, amount in shape.resources)
        and any(selects(selector, labels) for selector in shape.selectors)
    ]
