"""Says why a request could not be given a node, and what would change that."""

import numpy as np

from raytide.model.config import NodeType
from raytide.model.demand import selects
from raytide.model.reasons import Reason, SharedLimit, Why
from raytide.model.resources import describe_amount
from raytide.model.text import money
from raytide.planning.problem import Problem
from raytide.planning.rack import Rack
from raytide.planning.space import Mask, Space

TYPES_SHOWN = 3
LIMITED = (Why.AT_LIMIT, Why.OVER_BUDGET)


def why_unplaced(
    rack: Rack, options: list[int], domain: Mask | None = None, domain_label: str = ""
) -> Reason:
    """`rack` is as it stood when none of the request's `options` could be placed."""
    space = rack.space
    fits = (space.fit[:, options] > 0).any(axis=1)
    if domain is not None and fits.any() and not (fits & domain[: space.types]).any():
        text = f"no types that fit its bundles share a value of the label {domain_label}"
        return Reason(Why.NO_TYPE_FITS, text, f"Give those types the label {domain_label}.")
    if domain is not None:
        fits &= domain[: space.types]
    if space.shuns_gpu[options].all() and fits.any():
        fits &= ~space.has_gpu
        if not fits.any():
            text = "only types with an accelerator fit it, and it asks for none"
            advice = "Add a type without one, or set policy.gpu_nodes_for_cpu_work: last_resort."
            return Reason(Why.GPU_RESERVED, text, advice)
    if fits.any():
        return _why_not_launched(rack, np.flatnonzero(fits)[np.argsort(space.cost[fits])].tolist())
    if any(_fits_a_present_node(space, item) for item in options):
        text = "only nodes that are already there can hold it, and they are in use"
        return Reason(Why.NODES_BUSY, text, "Wait, or add a worker type that fits it.")
    return _why_no_type(space, options[-1])


def _why_not_launched(rack: Rack, types: list[int]) -> Reason:
    problem = rack.space.problem
    offers = [problem.offers[kind] for kind in types]
    held_back = next((offer.held_back for offer in offers if offer.held_back), None)
    full = rack.overall_room < rack.space.hosts[types].min()
    if held_back and not full:
        return held_back
    in_stock = (rack.type_room >= rack.space.hosts)[types]
    dear = in_stock & (rack.affordable < rack.space.hosts)[types]
    if dear.any() and not full:
        return _why_too_dear(problem, offers[int(dear.argmax())].node_type)
    if held_back or in_stock.any():
        text = f"it needs more workers than the cluster's max_workers: {problem.max_workers}"
        return Reason(
            Why.AT_LIMIT,
            text,
            "Raise max_workers, or wait for running work to end.",
            SharedLimit.WORKERS,
        )
    limits = [f"{o.node_type.name} ({o.node_type.max_workers})" for o in offers[:TYPES_SHOWN]]
    more = f" and {len(offers) - TYPES_SHOWN} more" if len(offers) > TYPES_SHOWN else ""
    text = f"it needs more workers than max_workers of {', '.join(limits)}{more}"
    advice = f"Raise max_workers of {offers[0].node_type.name}, or wait for running work to end."
    return Reason(Why.AT_LIMIT, text, advice)


def _why_too_dear(problem: Problem, cheapest: NodeType) -> Reason:
    price, cap = cheapest.price_per_hour * cheapest.hosts, problem.max_price_per_hour or 0.0
    text = f"{cheapest.name}, at {money(price)}/h, would exceed max_price_per_hour: {money(cap)}"
    if price > cap:
        return Reason(Why.OVER_BUDGET, text, "Raise policy.max_price_per_hour.")
    advice = "Raise policy.max_price_per_hour, or wait for running work to end."
    return Reason(Why.OVER_BUDGET, text, advice, SharedLimit.PRICE)


def _fits_a_present_node(space: Space, item: int) -> bool:
    sources = np.arange(space.types, len(space.total))
    roomy = (space.total[sources] >= space.need[item]).all(axis=1)
    return bool((roomy & space.selected(sources, item)).any())


def _why_no_type(space: Space, item: int) -> Reason:
    if not space.types:
        return Reason(Why.NO_TYPE_FITS, "there is no worker type", "Add one that fits it.")
    need, selector = space.need[item], space.items.all[item].selector
    capacity = space.total[: space.types]
    missing = (np.maximum(need - capacity, 0) / np.maximum(need, 1)).sum(axis=1)
    unmet = [
        [c for c in selector if not selects((c,), dict(labels))]
        for labels in space.labels[: space.types]
    ]
    closest = int(np.lexsort((space.cost, missing + [len(u) for u in unmet]))[0])
    gaps = [
        f"has {name}: {describe_amount(name, int(has))} of {describe_amount(name, int(needs))}"
        for name, has, needs in zip(space.names, capacity[closest], need, strict=True)
        if has < needs
    ] + [f"does not match {constraint}" for constraint in unmet[closest]]
    name = space.problem.offers[closest].node_type.name
    text = f"no type fits; the closest, {name}, {' and '.join(gaps)}"
    return Reason(Why.NO_TYPE_FITS, text, f"Ask for less, or add what is missing to {name}.")
