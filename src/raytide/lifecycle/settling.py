"""Keeps demand that was just placed from being bought again.

A node reports what it has given out, and the submitter's node reports what still waits. The two
are not in step, so for a moment a request can show both as running and as pending.
"""

from collections.abc import Mapping
from dataclasses import replace

from raytide.lifecycle.draft import Draft
from raytide.model.ray import RayState
from raytide.model.resources import Amounts
from raytide.model.snapshot import Memory


def remember_free(draft: Draft, ray: RayState, memory: Memory) -> Memory:
    recently_free = {
        node_id: kept
        for node_id, drops in memory.recently_free.items()
        if (kept := tuple(drop for drop in drops if drop[0] > draft.now))
    }
    arrivals = {c.node_id for c in draft.claims.values() if c.joined_at == draft.now}
    for node in ray.nodes:
        before = memory.free.get(node.id, node.total if node.id in arrivals else node.free)
        if before != node.free and _largest(before, node.free) != node.free:
            drop = (draft.now + draft.tuning.settle_s, before)
            recently_free[node.id] = (*recently_free.get(node.id, ()), drop)
    free = {node.id: node.free for node in ray.nodes}
    return replace(memory, free=free, recently_free=recently_free)


def hopeful_free(memory: Memory) -> Mapping[str, Amounts]:
    """By node: what is free if all that it took lately is also still counted as pending."""
    return {
        node_id: _largest(memory.free.get(node_id, ()), *(before for _, before in drops))
        for node_id, drops in memory.recently_free.items()
    }


def _largest(*options: Amounts) -> Amounts:
    # Sorting puts each name's largest amount last, and the last one wins.
    return tuple(dict(sorted(pair for option in options for pair in option)).items())
