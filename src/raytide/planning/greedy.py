"""Buys the node with the best value for money, as often as its pattern repeats, and goes on."""

from dataclasses import dataclass

import numpy as np

from raytide.planning.fill import fill
from raytide.planning.rack import Rack
from raytide.planning.space import Floats, Ints, Mask, Space


@dataclass(frozen=True, slots=True)
class Order:
    """Nodes to buy: `counts` of `types`, each holding its row of `patterns`."""

    types: Ints
    counts: Ints
    patterns: Ints

    def rank(self, space: Space) -> tuple[float, float]:
        """Lower is better: the work placed comes before the price."""
        placed = float((self.counts @ self.patterns) @ space.value)
        return -placed, float(space.cost[self.types] @ self.counts)


Step = tuple[int, int, Ints]  # type, count, pattern


def order_of(steps: list[Step], items: int) -> Order:
    return Order(
        np.array([step[0] for step in steps], dtype=np.int64),
        np.array([step[1] for step in steps], dtype=np.int64),
        np.array([step[2] for step in steps], dtype=np.int64).reshape(len(steps), items),
    )


def buy_greedily(rack: Rack, left: Ints, leads: Mask) -> Order:
    space = rack.space
    order = _greedy(rack, left, leads, space.cost)
    if order.counts.sum() == rack.overall_room and (order.counts @ order.patterns < left).any():
        # Nodes are scarcer than money here, so value for each node is what counts.
        roomy = _greedy(rack, left, leads, space.cost + 100 * space.cost.max())
        return min(order, roomy, key=lambda o: o.rank(space))
    return order


def _greedy(rack: Rack, left: Ints, leads: Mask, cost: Floats) -> Order:
    space, left = rack.space, left * leads.any(axis=0)
    room, overall = rack.type_room.copy(), rack.overall_room
    types = np.flatnonzero((room > 0) & (leads & (left > 0)).any(axis=1))
    patterns = fill(space, types, left, space.value, leads)
    steps: list[Step] = []
    spent, finish = 0.0, (np.inf, steps)
    while overall and len(types):
        worth = patterns @ space.value
        if not worth.any():
            break
        # One larger node for all the rest can beat several of the best value.
        if len(enough := np.flatnonzero((patterns == left).all(axis=1))):
            k = enough[space.cost[types[enough]].argmin()]
            if spent + space.cost[types[k]] < finish[0]:
                finish = (spent + space.cost[types[k]], [*steps, (types[k], 1, patterns[k].copy())])
        best = int((worth / cost[types]).argmax())
        kind, pattern = types[best], patterns[best].copy()
        repeats = int((left[pattern > 0] // pattern[pattern > 0]).min())
        # Near the end, go in smaller steps so that such a finish is not passed over.
        count = min(repeats - 8 if repeats > 16 else (repeats + 1) // 2, room[kind], overall)
        steps.append((kind, count, pattern))
        spent += count * space.cost[kind]
        left = left - count * pattern
        room[kind] -= count
        overall -= count
        types, patterns = types[room[types] > 0], patterns[room[types] > 0]
        stale = (patterns > left).any(axis=1)
        if stale.any():
            patterns[stale] = fill(space, types[stale], left, space.value, leads)
    finished_dearer = np.isfinite(finish[0]) and (left.any() or finish[0] < spent)
    return order_of(finish[1] if finished_dearer else steps, len(left))
