"""Lays out the dashboard's plots. Positions are percentages, so a plot fits any width."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raytide.model.resources import ACCELERATORS, BYTE_RESOURCES, CPU
from raytide.model.text import money
from raytide.web.history import History, Json
from raytide.web.plots import round_step

COLUMNS = 250
SHORTEST_SPAN_S = 1.0
TICK_STEPS_S = (5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
BYTE_UNITS = ((2**40, " TiB"), (2**30, " GiB"), (2**20, " MiB"))
# A budget further above the line than this would press it flat.
BUDGET_IN_SIGHT = 10


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    figure: str  # the present value
    note: str
    tone: str
    paths: dict[str, str]  # by CSS class
    y_ticks: list[tuple[float, str]]
    readings: list[str]  # for each column, to show under the pointer
    budget_y: float | None = None


@dataclass(frozen=True, slots=True)
class Window:
    begin: float
    end: float

    @staticmethod
    def of(history: History, end: float, span_s: float) -> "Window":
        begin = max(history.began_at or end, end - span_s)
        return Window(min(begin, end - SHORTEST_SPAN_S), end)

    @property
    def edges(self) -> list[float]:
        return [self.begin + (self.end - self.begin) * k / COLUMNS for k in range(COLUMNS + 1)]

    @property
    def moments(self) -> list[str]:
        form = "%H:%M:%S" if self.end - self.begin < 43200 else "%b %d %H:%M"
        return [time.strftime(form, time.localtime(edge)) for edge in self.edges[1:]]

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """At round times of the local clock, and not so near an end that a label is cut."""
        span_s = self.end - self.begin
        days = math.ceil(span_s / 4 / 86400)
        step = next((s for s in TICK_STEPS_S if s * 4.5 >= span_s), days * 86400)
        form = "%H:%M:%S" if step < 60 else "%H:%M" if step < 43200 else "%a %H:%M"
        first = self.begin + -(self.begin + time.localtime(self.end).tm_gmtoff) % step
        times = [first + k * step for k in range(6)]
        return [
            (
                round(x, 1),
                time.strftime("%b %d" if step >= 86400 else form, time.localtime(t + 0.5)),
            )
            for t in times
            if 3 < (x := (t - self.begin) / span_s * 100) < 95
        ]


def resource_names(history: History) -> list[str]:
    """Those that usually decide the bill come first."""
    first = (CPU, *ACCELERATORS, *BYTE_RESOURCES[:1])
    names = [name for name, total in history.total.items() if any(total.values)]
    return sorted(names, key=lambda name: (first.index(name) if name in first else 99, name))


def resource_chart(name: str, history: History, window: Window, status: Json) -> Chart:
    total, used = history.total[name].peaks(window.edges), history.used[name].peaks(window.edges)
    now = next((r for r in status["resources"] if r["name"] == name), {"total": 0, "used": 0})
    size, unit = 1, ""
    if name in BYTE_RESOURCES:
        size, unit = next((u for u in BYTE_UNITS if max(total) >= u[0]), BYTE_UNITS[-1])
    top, ticks = _scale(max(*total, *used) / size, 1.0, lambda value: _short(value) + unit)

    def reading(used: float, total: float) -> str:
        return f"{_count(used / size)} of {_count(total / size)}{unit}"

    return Chart(
        title=name,
        figure=reading(now["used"], now["total"]),
        note=f"{now['used'] / now['total']:.0%}" if now["total"] else "",
        tone="use",
        paths=_shapes("capacity", _stairs(total, top * size))
        | _shapes("value", _stairs(used, top * size)),
        y_ticks=ticks,
        readings=list(map(reading, used, total)),
    )


def price_chart(history: History, window: Window, status: Json) -> Chart:
    prices = history.price.peaks(window.edges)
    now, budget = status["price_per_hour"], status["max_price_per_hour"]
    return _money_chart("Price an hour", prices, _stairs, now, budget)


def cost_chart(history: History, window: Window, status: Json) -> Chart:
    now, budget = status["total_cost"], status["max_total_cost"]
    costs = [min(history.cost_at(edge), now) for edge in window.edges]
    return _money_chart("Total cost", costs, _slope, now, budget)


def _money_chart(
    title: str,
    values: list[float],
    draw: Callable[[Sequence[float], float], str],
    now: float,
    budget: float | None,
) -> Chart:
    shown = budget if budget is not None and budget <= max(values) * BUDGET_IN_SIGHT else None
    top, ticks = _scale(max(*values, shown or 0.0), 0.0001, _dollars)
    note = "" if budget is None else f"of {money(budget)}" + (" (off scale)" * (shown is None))
    paths = _shapes("value", draw(values, top))
    budget_y = None if shown is None else _y(shown, top)
    readings = list(map(money, values[-COLUMNS:]))
    return Chart(title, money(now), note, "spend", paths, ticks, readings, budget_y)


def _scale(
    highest: float, least_step: float, label: Callable[[float], str]
) -> tuple[float, list[tuple[float, str]]]:
    step = round_step(max(highest / 4, least_step)) if highest else 1.0
    steps = max(math.ceil(highest / step - 1e-6), 1)
    return steps * step, [(_y(k, steps), label(k * step)) for k in range(steps + 1)]


def _y(value: float, top: float) -> float:
    return round(100 - 100 * value / top, 1)


def _stairs(values: Sequence[float], top: float) -> str:
    ys = [_y(value, top) for value in values]
    steps = (f"H{100 * k / len(ys):g}V{ys[k]:g}" for k in range(1, len(ys)) if ys[k] != ys[k - 1])
    return f"M0 {ys[0]:g}{''.join(steps)}H100"


def _slope(values: Sequence[float], top: float) -> str:
    last = len(values) - 1
    return "M" + "L".join(f"{100 * k / last:g} {_y(v, top):g}" for k, v in enumerate(values))


def _shapes(name: str, line: str) -> dict[str, str]:
    return {f"{name} area": f"{line}V100H0Z", f"{name} line": line}


def _short(value: float) -> str:
    """For an axis, which has room for about seven characters."""
    size, suffix = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e3 else (1, "")
    return f"{value / size:.6g}{suffix}"


def _dollars(value: float) -> str:
    return f"${_short(value)}" if value >= 1000 else money(value).removesuffix(".00")


def _count(value: float) -> str:
    return f"{round(value, 2 if value < 10 else 1 if value < 1000 else 0):,.10g}"
