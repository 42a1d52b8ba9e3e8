"""Keeps small requests from taking every place under the overall limit.

A request *starves* if it could not run even once all the nodes of the plan fell idle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from raytide.model.reasons import Why
from raytide.planning.packing import Packing
from raytide.planning.problem import Squeeze
from raytide.planning.shopping import Buyer
from raytide.planning.space import UNBOUNDED, Space

MAX_CONSIDERED = 32  # of the largest requests


@dataclass(frozen=True, slots=True)
class Request:
    size: float
    items: list[int]
    place: Callable[[Packing], bool]  # one copy of a task or actor, or the whole of a group


def pack_fairly(space: Space, buyer: Buyer) -> tuple[Packing, Squeeze | None]:
    packing, squeezed, places = Packing(space, buyer), None, 0
    packing.place_work()
    requests = _largest_requests(space) if _is_limited(packing) else []
    if any(_starves(request, packing) for request in requests):
        # Start again, and find each request a node, the largest first, before any gets a second.
        packing = Packing(space, buyer)
        for request in requests:
            if _starves(request, packing):
                lacking = 0 if squeezed else _places_lacking(request, packing)
                if not request.place(packing) and lacking > 0:
                    # Places that come free are saved for it, and do not go to smaller requests.
                    squeezed, places, packing.rack.overall_room = request, lacking, 0
        packing.place_work()
    packing.place_floor()
    if squeezed is None:
        return packing, None
    return packing, Squeeze(places, _spared(packing, requests[: requests.index(squeezed)]))


def _is_limited(packing: Packing) -> bool:
    full = packing.rack.overall_room < packing.space.hosts.max(initial=0)
    return full or any(r.code is Why.AT_LIMIT for r in packing.refused_groups.values())


def _largest_requests(space: Space) -> list[Request]:
    requests = [
        Request(
            float(space.value[options[0]]), options, partial(Packing.place_one, options=options)
        )
        for options in space.items.work
    ]
    for g, (bundles, *_) in enumerate(space.items.groups):
        size = float(space.value[bundles] @ space.wanted[bundles])
        requests.append(Request(size, bundles, partial(Packing.place_group, g=g)))
    launchable = [request for request in requests if space.fit[:, request.items].any()]
    return sorted(launchable, key=lambda request: -request.size)[:MAX_CONSIDERED]


def _starves(request: Request, packing: Packing) -> bool:
    if any(item in request.items for load in packing.rack.loads for item, _ in load):
        return False
    idle = packing.copy()
    idle.rack.vacate()
    idle.rack.overall_room = 0
    return not request.place(idle)


def _places_lacking(request: Request, packing: Packing) -> int:
    """How many workers would have to leave, if the overall limit is all that is in its way."""
    problem, trial = packing.space.problem, packing.copy()
    trial.rack.overall_room = UNBOUNDED
    if not request.place(trial):
        return 0
    nodes = UNBOUNDED - trial.rack.overall_room
    promised = sum(offer.node_type.min_workers for offer in problem.offers)
    return nodes - packing.rack.overall_room if nodes + promised <= problem.max_workers else 0


def _spared(packing: Packing, larger: list[Request]) -> frozenset[int]:
    """Only what is smaller gives way, or two requests could oust each other for ever."""
    space, rack = packing.space, packing.rack
    ousted = {item for options in space.items.work for item in options}
    ousted -= {item for request in larger for item in request.items}
    return frozenset(
        source - space.types
        for source, load in zip(rack.source.tolist(), rack.loads, strict=True)
        if source >= space.types and any(item not in ousted for item, _ in load)
    )
