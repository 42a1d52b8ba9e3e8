"""Places all demand: first on nodes that exist or are on their way, then on new ones."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from raytide.model.demand import Demand, Group, Share
from raytide.model.reasons import Reason, Why
from raytide.planning.explain import why_unplaced
from raytide.planning.greedy import Order, buy_greedily
from raytide.planning.rack import Rack
from raytide.planning.space import Ints, Mask, Space

Buyer = Callable[[Rack, Ints, Mask], Order]


class Packing:
    def __init__(self, space: Space, buyer: Buyer) -> None:
        self.space = space
        self.rack = Rack(space)
        self.refused_groups: dict[int, Reason] = {}
        self._buyer = buyer
        self._earmarks = _earmarks(space)
        self._buy_minimums()

    def place_all(self) -> None:
        items, groups = self.space.items, self.space.problem.groups
        # Packing groups along with the rest is cheaper, but can leave one half placed.
        plain = [g for g, group in enumerate(groups) if _is_plain(group)]
        start = self.rack.copy()
        for together in (plain, []):
            self.rack, self.refused_groups = start.copy(), {}
            self._place_groups(sorted(set(range(len(groups))) - set(together)))
            bundles = [item for g in together for item in items.groups[g][0]]
            if not self._place_options(items.work, bundles)[bundles].any():
                break
        if items.floor:
            self.rack.vacate()
            self._place_options(items.floor, [])

    def _buy_minimums(self) -> None:
        space, rack = self.space, self.rack
        for kind, offer in enumerate(space.problem.offers):
            if count := min(offer.shortfall, int(rack.room[kind])):
                nothing = np.zeros((1, len(space.wanted)), dtype=np.int64)
                rack.buy(np.array([kind]), np.array([count]), nothing)

    def _place_options(self, requests: list[list[int]], bundles: list[int]) -> Ints:
        """What a request's selector cannot place passes to its fallback."""
        left = self._wanted([options[0] for options in requests] + bundles)
        self.rack = self._place(self.rack, left, None, self._buyer)
        for turn in range(1, max(map(len, requests), default=0)):
            fallbacks = np.zeros_like(left)
            for options in requests:
                if turn < len(options):
                    fallbacks[options[turn]], left[options[turn - 1]] = left[options[turn - 1]], 0
            self.rack = self._place(self.rack, fallbacks, None, self._buyer)
            left += fallbacks
        return left

    def _place_groups(self, indexes: list[int]) -> None:
        hopeless: dict[Group, Reason] = {}
        for g in indexes:
            group = self.space.problem.groups[g]
            # Twins fare alike, unless one of them is partly placed or was bought for.
            twin = replace(group, id=group.id if self._has_a_start(g) else "")
            if reason := hopeless.get(twin) or self._place_group(g):
                self.refused_groups[g] = hopeless[twin] = reason

    def _has_a_start(self, g: int) -> bool:
        problem = self.space.problem
        bought_for = any(
            i in self._earmarks for layout in self.space.items.groups[g] for i in layout
        )
        return bought_for or any(problem.groups[g].id in s.groups for s in problem.supply)

    def _place_group(self, g: int) -> Reason | None:
        """All of one layout, in the cheapest domain, or nothing."""
        group, failures = self.space.problem.groups[g], []
        for layout, bundles in zip(group.layouts, self.space.items.groups[g], strict=True):
            successes = []
            for domain in self._domains(layout.domain_label):
                left = self._wanted(bundles)
                rack = self._place(self.rack.copy(), left, domain, buy_greedily)
                if not left.any():
                    successes.append(rack)
                    if rack.cost == self.rack.cost:
                        break
                else:
                    failures.append((int(left.sum()), rack, np.flatnonzero(left), domain, layout))
            if successes:
                self.rack = min(successes, key=lambda rack: rack.cost)
                return None
        _, rack, unplaced, domain, layout = min(failures, key=lambda failure: failure[0])
        reasons = [why_unplaced(rack, [int(i)], domain, layout.domain_label) for i in unplaced]
        return max(reasons, key=lambda reason: reason.code is Why.NO_TYPE_FITS)

    def _domains(self, label: str) -> list[Mask | None]:
        """For each value of the label, the sources that have it."""
        if not label:
            return [None]
        values = [dict(labels).get(label) for labels in self.space.labels]
        found = sorted({value for value in values if value is not None}) or [""]
        return [np.array([value == wanted for value in values], dtype=np.bool_) for wanted in found]

    def _wanted(self, items: list[int]) -> Ints:
        left = np.zeros_like(self.space.wanted)
        left[items] = self.space.wanted[items]
        return left

    def _place(self, rack: Rack, left: Ints, domain: Mask | None, buyer: Buyer) -> Rack:
        """Place what can be of `left`, which is reduced to the rest. `rack` is used up."""
        space = self.space
        if any(left[item] for item in self._earmarks):
            # A fresh packing may free a node. Where it falls short, the one that the nodes were
            # bought for still holds, and keeps the same demand from being bought twice.
            fresh, rest = rack.copy(), left.copy()
            _first_fit(fresh, rest, domain)
            if not rest.any():
                left[:] = 0
                return fresh
            self._follow_earmarks(rack, left, domain)
        _first_fit(rack, left, domain)
        leads = space.fit > 0
        if domain is not None:
            leads &= domain[: space.types, None]
        while (leads & (left > 0) & (rack.room > 0)[:, None]).any():
            order = buyer(rack, left, leads & (rack.room > 0)[:, None])
            left -= rack.buy(order.types, order.counts, order.patterns)
            _first_fit(rack, left, domain)
        return rack

    def _follow_earmarks(self, rack: Rack, left: Ints, domain: Mask | None) -> None:
        # GPU shares go on in the order that `Rack.buy` used.
        for item in sorted(self._earmarks, key=lambda item: (-self.space.need[item, 0], item)):
            if left[item]:
                each = np.zeros(len(self.space.total), dtype=np.int64)
                each[list(self._earmarks[item])] = list(self._earmarks[item].values())
                rows = None if domain is None else domain[rack.source]
                left[item] -= rack.put(item, int(left[item]), rows, each[rack.source])


def _is_plain(group: Group) -> bool:
    return len(group.layouts) == 1 and not group.layouts[0].domain_label


def _first_fit(rack: Rack, left: Ints, domain: Mask | None) -> None:
    if len(rack.source):
        for item in rack.space.order[left[rack.space.order] > 0].tolist():
            rows = None if domain is None else domain[rack.source]
            left[item] -= rack.put(item, int(left[item]), rows)


def _earmarks(space: Space) -> dict[int, dict[int, int]]:
    """By item and source: the copies that each node was bought for."""
    by_share: dict[Share, list[int]] = {}
    if any(supply.shares for supply in space.problem.supply):
        for index, item in enumerate(space.items.all):
            by_share.setdefault(_single(item.shares[0]), []).append(index)
    earmarks: dict[int, dict[int, int]] = {}
    for source, supply in enumerate(space.problem.supply, space.types):
        for share in supply.shares:
            for index in by_share.get(_single(share), ()):
                per_copy = space.items.all[index].shares[0].demand.count
                earmarks.setdefault(index, {})[source] = share.demand.count // per_copy
    return earmarks


def _single(share: Share) -> Share:
    return Share(share.purpose, Demand(share.demand.shape, 1), share.group)
