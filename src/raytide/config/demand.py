"""Demand as people type it, or as `status` prints it: `4 x CPU=2, GPU=0.5 on zone=a`."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import PydanticCustomError

from raytide.config.document import read_file
from raytide.config.fields import near_miss, nearest, spell_resources
from raytide.errors import ConfigError
from raytide.model.demand import (
    Constraint,
    Demand,
    Group,
    Layout,
    Selector,
    Shape,
    Strategy,
    merged,
)
from raytide.model.resources import ACCELERATORS, BYTE_RESOURCES, Amounts, amounts

MAX_COUNT = 10**9
MAX_BUNDLES = 100_000
MAX_REQUESTS = 5_000
EXAMPLE = "Write it like `4 x CPU=2, memory=8GiB`."
FLOOR = "request_resources"

_KIND = re.compile(r"([A-Za-z_ -]+):\s*(?=[\d,_]+\s*[xX×*]|\{|[^=:]+=)(.*)")
_COUNTED = re.compile(r"(?:(-?\d[\d,_.]*)\s*[xX×*]\s*)?(.*?)(?:\s+on\s+(.*))?", re.IGNORECASE)
_PAIR = re.compile(r"""["']?([^\s"'=]+?)["']?\s*[=:]\s*["']?([\d.+-][^:="']*)["']?""")
_CONSTRAINT = re.compile(r"([\w./-]+)\s*(!?=)\s*([\w.|-]*)")


@dataclass(frozen=True, slots=True)
class Requests:
    demands: tuple[Demand, ...]
    groups: tuple[Group, ...]
    floor: tuple[Demand, ...]


def read_demand(arguments: Iterable[str]) -> Requests:
    """Each argument is one request, or a file with one on each line."""
    work, floor, groups = list[Demand](), list[Demand](), list[Group]()
    for number, (place, text) in enumerate(_lines(arguments), 1):
        if number > MAX_REQUESTS:
            raise ConfigError(f"{place}: more than {MAX_REQUESTS:,} requests. Use counts.")
        try:
            kind, demands = _request(text)
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None
        if isinstance(kind, Strategy):
            groups.append(Group(str(len(groups) + 1), kind, (Layout(merged(demands)),)))
        else:
            (floor if kind else work).extend(demands)
    return Requests(merged(work), tuple(g for g in groups if g.layouts[0].bundles), merged(floor))


def _lines(arguments: Iterable[str]) -> Iterator[tuple[str, str]]:
    for argument in arguments:
        is_file = 0 < len(argument) < 255 and Path(argument).exists()
        if not is_file and (re.search(r"[=:{]", argument) or not re.search(r"[./]", argument)):
            yield f"--demand {argument[:60]!r}", argument.strip()
            continue
        try:
            text = read_file(Path(argument)).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{argument}: not UTF-8 text. Save the file as UTF-8.") from None
        lines = [line.partition("#")[0].strip() for line in text.splitlines()]
        if not any(lines):
            raise ConfigError(f"{argument}: there is no request in it. {EXAMPLE}")
        yield from ((f"{argument}:{n}", line) for n, line in enumerate(lines, 1) if line)


def _request(text: str) -> tuple[Strategy | str, list[Demand]]:
    kind: Strategy | str = ""
    match, kinds = _KIND.fullmatch(text), [kind.upper() for kind in (*Strategy, FLOOR)]
    # A resource's name may be followed by a colon too, so only what looks like a kind is one.
    if match and difflib.get_close_matches(match[1].upper(), kinds, cutoff=0.7):
        name, text = re.sub(r"[ -]", "_", match[1].strip()), match[2]
        if name.lower() != FLOOR and name.upper() not in Strategy.__members__:
            raise ValueError(f"`{name}` is no kind of request. {nearest(name, [*Strategy, FLOOR])}")
        kind = FLOOR if name.lower() == FLOOR else Strategy(name.upper())
    demands = [_demand(part.strip()) for part in re.split(r"\s\+\s", text)]
    if isinstance(kind, Strategy) and sum(demand.count for demand in demands) > MAX_BUNDLES:
        raise ValueError(f"a group may have at most {MAX_BUNDLES:,} bundles.")
    if isinstance(kind, Strategy) and any(len(d.shape.selectors) > 1 for d in demands):
        raise ValueError("a bundle takes one selector. Remove the `else` part.")
    return kind, demands


def _demand(text: str) -> Demand:
    match = _COUNTED.fullmatch(text)
    if match is None:
        raise ValueError(f"one request takes one line. {EXAMPLE}")
    count, resources, where = match.groups()
    if count and not re.fullmatch(r"\d+|\d{1,3}([,_]\d{3})+", count):
        raise ValueError(f"the count `{count}` must be a whole number, 0 or more.")
    if (count := int(re.sub(r"\D", "", count or "1")[:18])) > MAX_COUNT:
        raise ValueError(f"the count may be at most {MAX_COUNT:,}.")
    return Demand(Shape(amounts_of(pairs_of(resources)), selectors_of(where or "")), count)


def selectors_of(text: str) -> tuple[Selector, ...]:
    return tuple(map(_selector, re.split(r"(?i),?\s+else\s+", text))) if text else ((),)


def pairs_of(text: str) -> dict[str, str]:
    given: dict[str, str] = {}
    for part in re.split(r"[,;]", text.removeprefix("{").removesuffix("}")):
        if not (pair := _PAIR.fullmatch(part.strip())):
            raise ValueError(f"`{part.strip()[:40]}` is not a resource and its amount. {EXAMPLE}")
        if pair[1] in given:
            raise ValueError(f"`{pair[1]}` is given twice. Keep only one.")
        if meant := near_miss(pair[1]):
            raise ValueError(f"`{pair[1]}` would be a custom resource. Did you mean `{meant}`?")
        given[pair[1]] = pair[2].strip()
    return given


def amounts_of(given: dict[str, str]) -> Amounts:
    try:
        spelt = spell_resources(given)
    except PydanticCustomError as error:
        raise ValueError(f"`{(error.context or {})['below'][0]}` {error.message()}") from None
    return amounts({name: _quantity(name, value) for name, value in spelt.items()})


def _quantity(name: str, value: str | int) -> float:
    try:
        quantity = float(value)
    except ValueError:
        quantity = math.nan
    if not (quantity == 0 or 1e-4 <= quantity < math.inf):
        raise ValueError(f"`{name}` must be 0, or a number from 0.0001 up. {EXAMPLE}")
    if name in ACCELERATORS and quantity > 1 and quantity % 1:
        raise ValueError(f"`{name}` must be a whole number or less than 1, as in Ray.")
    if name in BYTE_RESOURCES and 0 < quantity < 1024:
        raise ValueError(f"`{name}` is in bytes. Give it a unit, as in 8GiB.")
    return quantity


def _selector(text: str) -> Selector:
    if text.strip().lower() == "any node":
        return ()
    constraints = []
    for part in re.split(r"(?i)\s+and\s+|,", text):
        if not (match := _CONSTRAINT.fullmatch(part.strip())):
            raise ValueError(
                f"`{part.strip()[:40]}` is no label test. Write `key=a|b` or `key!=a`."
            )
        constraints.append(
            Constraint(match[1], tuple(sorted(match[3].split("|"))), match[2] != "=")
        )
    return tuple(sorted(constraints))
