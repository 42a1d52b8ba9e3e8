"""A comparison of replays, in words and tables for the terminal, and with plots as a page."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from raytide.model.resources import BYTE_RESOURCES
from raytide.model.text import duration, money, plural
from raytide.web import plots
from raytide.web.plots import Line, Plot
from raytide.web.templating import environment

Json = dict[str, Any]
SHOWN = 5


def headline(result: Json) -> str:
    return (
        f"{result['trace']}: {plural(result['tasks'], 'task')} over {duration(result['window_s'])}."
    )


def summary(result: Json) -> list[list[str]]:
    """A header, and a row for each figure."""
    configs = result["configs"]

    def row(label: str, cell: Callable[[Json], str]) -> list[str]:
        return [label, *map(cell, configs)]

    def bill(config: Json) -> str:
        first, cost = configs[0]["total_cost"], config["total_cost"]
        comparable = first and config["unfinished"] == configs[0]["unfinished"]
        change = f" ({cost / first - 1:+.0%})" if comparable and config is not configs[0] else ""
        return "about " * bool(config["estimated_prices"]) + money(cost) + change

    def wait(key: str) -> Callable[[Json], str]:
        return lambda c: "-" if c["wait_s"][key] is None else f"{c['wait_s'][key]:,.0f} s"

    def use(name: str) -> Callable[[Json], str]:
        return lambda c: f"{c['utilisation'][name]:.0%}" if name in c["utilisation"] else "-"

    rows = [row("", lambda c: c["file"]), row("Bill", bill)]
    if any(config["unfinished"] for config in configs):
        rows.append(
            row("Tasks unfinished", lambda c: f"{sum(u['count'] for u in c['unfinished']):,}")
        )
    rows += [row(f"Wait, {key}", wait(key)) for key in ("mean", "p95", "max")]
    rows += [row(f"Use of {name}", use(name)) for name in _resources(result)]
    rows.append(row("Workers, mean", lambda c: f"{c['workers']['mean']:,.1f}"))
    rows.append(row("Workers, peak", lambda c: f"{c['workers']['peak']:,}"))
    rows.append(row("Workers launched", lambda c: f"{c['workers']['launched']:,}"))
    if any(config["restarted"] for config in configs):
        rows.append(row("Tasks restarted", lambda c: f"{c['restarted']:,}"))
    return rows


def notes(result: Json) -> Iterator[str]:
    """What the figures do not show, and what they assume."""
    for config in result["configs"]:
        if end := config["shut_down"]:
            yield f"{config['file']} shut down after {duration(end['after_s'])}: {end['reason']}."
        for left in config["unfinished"][:SHOWN]:
            yield f"{config['file']} did not finish {left['request']}: {left['reason']}."
        if estimated := config["estimated_prices"]:
            yield f"{config['file']} has estimated prices for {', '.join(estimated)}."
    if any(config["unfinished"] for config in result["configs"]):
        yield "Bills leave out what unfinished work would cost. Waits are of tasks that started."
    yield from _assumed("Workers boot in", result["boot_s"], duration)
    yield from _assumed(
        "Sold out for",
        result["sold_out"],
        lambda s: f"{duration(s['out_s'])} in every {duration(s['every_s'])}",
    )
    yield from _assumed("Preempted after a mean of", result["mean_life_s"], duration)


def _assumed(what: str, by_type: Json, text: Callable[[Any], str]) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for name, value in by_type.items():
        alike.setdefault(text(value), []).append(name)
    parts = [
        f"{value} ({', '.join(names) if len(names) <= SHOWN else plural(len(names), 'type')})"
        for value, names in alike.items()
    ]
    if parts:
        yield f"{what} {'; '.join(parts)}."


def _resources(result: Json) -> list[str]:
    names = {name for config in result["configs"] for name in config["utilisation"]}
    return sorted(names)[:SHOWN]


def page(result: Json) -> str:
    template = environment().get_template("comparison.html")
    return template.render(
        result=result,
        headline=headline(result),
        summary=summary(result),
        notes=list(notes(result)),
        overview=list(_overview(result)),
        details=[list(_use(result, k)) for k in range(len(result["configs"]))],
        frame=plots,
    )


def is_page(start: bytes) -> bool:
    """Whether a file that starts like this was written from `page`, by any release."""
    return start.lstrip().startswith(b"<!doctype html>") and b"<title>Simulation of " in start


def _overview(result: Json) -> Iterator[Plot]:
    span_s, series = result["window_s"], [config["series"] for config in result["configs"]]

    def lines(values: Callable[[Json], list[float]]) -> list[Line]:
        return [Line(values(one), colour) for colour, one in enumerate(series)]

    def spent(one: Json) -> list[float]:
        prices = one["price_per_hour"]
        return list(accumulate(price * span_s / 3600 / len(prices) for price in prices))

    def dollars(value: float) -> str:
        return money(value).removesuffix(".00")

    yield plots.plot("Bill so far", lines(spent), span_s, dollars)
    yield plots.plot("Tasks waiting", lines(lambda one: one["waiting"]), span_s)
    yield plots.plot("Price an hour", lines(lambda one: one["price_per_hour"]), span_s, dollars)
    yield plots.plot("Workers", lines(lambda one: one["workers"]), span_s)


def _use(result: Json, index: int) -> Iterator[Plot]:
    series = [config["series"] for config in result["configs"]]
    for name in _resources(result):
        size, unit = (2**30, " (GiB)") if name in BYTE_RESOURCES else (1, "")
        highest = max(max(one["capacity"][name]) for one in series) / size
        lines = [
            Line([value / size for value in series[index][key][name]], index, filled=key == "use")
            for key in ("use", "capacity")
        ]
        title = f"{name}{unit}: paid for, and in use (shaded)"
        yield plots.plot(title, lines, result["window_s"], at_least=highest)
