"""A cordon that can be undone: a node's CPUs are resized away, and a resource notes how many.

The note is in Ray's own record of the node, so it outlives our crashes and a lost store.
"""

from dataclasses import replace

from raytide.model.ray import RayNode
from raytide.model.resources import CPU, UNIT, Amounts

MARKER = "raytide_cordoned_cpus"
# This much CPU is left to the node, in Ray's steps. It is too little for any ordinary task.
REMNANT = 10
# Ray leaves a resource of zero out, so one step stands for a node that has no CPUs at all.
NO_CPUS = 1


def resources_for(cpus: int, cordoned: bool) -> dict[str, float]:
    """The totals to ask for. Ray takes away no CPU that is in use."""
    if not cordoned:
        return {CPU: cpus / UNIT, MARKER: 0}
    return {CPU: min(REMNANT, cpus) / UNIT, MARKER: (cpus or NO_CPUS) / UNIT}


def as_if_open(node: RayNode) -> RayNode:
    total, free = dict(node.total), dict(node.free)
    if (noted := total.pop(MARKER, None)) is None:
        return node
    free.pop(MARKER, None)
    cpus, left_free = 0 if noted == NO_CPUS else noted, free.get(CPU, 0)
    in_use = total.get(CPU, 0) - left_free
    return replace(
        node,
        total=_sorted(total | {CPU: cpus}),
        free=_sorted(free | {CPU: cpus - in_use}),
        cordoned=True,
        exposed=left_free > REMNANT,
    )


def _sorted(steps: dict[str, int]) -> Amounts:
    return tuple(sorted(pair for pair in steps.items() if pair[1] > 0))
