"""Fills one empty node of each type with the most valuable mix that a greedy pass finds."""

import numpy as np

from raytide.planning import gpus
from raytide.planning.space import UNBOUNDED, Floats, Ints, Mask, Space


def fill(space: Space, types: Ints, left: Ints, value: Floats, leads: Mask) -> Ints:
    """A pattern for each of `types`: the copies of each item, at most `left`.

    `leads` says, by type and item, whether the item is grounds for buying that type.
    """
    items = np.flatnonzero((left > 0) & (value > 0))
    need, worth, apart = space.need[items], value[items], space.apart[items]
    columns = np.flatnonzero(need.any(axis=0))
    free = space.total[types]
    stock = np.minimum(space.fit[types][:, items], left[items])
    devices = gpus.devices_of(free[:, 0], space.gpu_width)
    chosen = np.zeros_like(stock)
    rows, weights = np.arange(len(types)), need.T.astype(np.float64)
    open_ = (stock > 0) & leads[types][:, items]
    while open_.any():
        active = np.asarray(open_.any(axis=1))
        # Weighing by what is still free steers each pick to the resources that are left over.
        weight = (1.0 / np.maximum(free, 1)) @ weights + 1e-12
        pick = np.where(open_, worth / weight, -1.0).argmax(axis=1)
        asked, available = need[pick], stock[rows, pick]
        most = np.where(asked > 0, free // np.maximum(asked, 1), UNBOUNDED).min(axis=1)
        if space.gpu_width:
            ask = np.maximum(asked[:, 0], 1)
            most = np.where(asked[:, 0] > 0, np.minimum(most, gpus.copies(devices, ask)), most)
        # Half at a time leaves room for an item that complements this one.
        copies = np.minimum((most + 1) // 2, available) * active
        chosen[rows, pick] += copies
        stock[rows, pick] -= copies
        free = free - copies[:, None] * asked
        if space.apart_groups:
            stock[(apart == apart[pick][:, None]) & (apart >= 0)] = 0
        open_ = (stock > 0) & active[:, None]
        for column in columns:
            open_ &= need[:, column] <= free[:, column, None]
        if space.gpu_width:
            devices = gpus.after_taking(devices, ask, copies * (asked[:, 0] > 0))
            open_ &= need[:, 0] <= gpus.largest_ask(devices)[:, None]
    patterns = np.zeros((len(types), len(left)), dtype=np.int64)
    patterns[:, items] = chosen
    return patterns
