"""Lays out line plots, for a template to draw as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 560, 190
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 10, 24
TIME_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


@dataclass(frozen=True, slots=True)
class Line:
    values: Sequence[float]  # one for each equal part of the span
    colour: int
    filled: bool = False


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    paths: list[tuple[str, Line]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def plot(
    title: str,
    lines: Sequence[Line],
    span_s: float,
    label: Callable[[float], str] = lambda value: f"{value:,.10g}",
    at_least: float = 0.0,
) -> Plot:
    """`at_least` lets several plots share a scale."""
    highest = max(at_least, *(max(line.values) for line in lines)) or 1.0
    step = round_step(highest / 4)
    steps = math.ceil(highest / step - 1e-6)

    def x(share: float) -> float:
        return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - value / (steps * step) * (HEIGHT - TOP - BOTTOM), 1)

    def path(line: Line) -> str:
        stairs = "".join(f"V{y(v)}H{x(k / len(line.values))}" for k, v in enumerate(line.values, 1))
        return f"M{x(0)} {y(0)}{stairs}" + f"V{y(0)}Z" * line.filled

    unit_s, unit = next(pair for pair in TIME_UNITS if span_s >= 3 * pair[0] or pair[0] == 1)
    every = max(1, round_step(span_s / unit_s / 7))
    times = [k * every for k in range(int(span_s / unit_s / every) + 1)]
    return Plot(
        title,
        [(path(line), line) for line in lines],
        [(x(time * unit_s / span_s), f"{time:g} {unit}" if time else "0") for time in times],
        [(y(k * step), label(k * step)) for k in range(steps + 1)],
    )


def round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
