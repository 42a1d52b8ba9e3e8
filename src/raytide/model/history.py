"""A cluster's use and demand over time, as Ray reports them."""

from collections.abc import Mapping
from dataclasses import dataclass

from raytide.model.demand import Demand
from raytide.model.resources import Amounts


@dataclass(frozen=True, slots=True)
class Totals:
    """The cluster as a whole."""

    capacity: Amounts = ()
    used: Amounts = ()
    price_per_hour: float = 0.0
    cost: float = 0.0


@dataclass(frozen=True, slots=True)
class Sample:
    """What has changed since the sample before or, if it is `whole`, all that there is."""

    time: float
    whole: bool
    use: Mapping[str, Amounts]  # by node
    waiting: tuple[Demand, ...]  # with a count of 0 for a shape that waits no more
    totals: Totals | None = None
