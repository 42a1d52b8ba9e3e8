"""`State` as JSON records, each read on its own. A new field of `State` needs no change here."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from raytide.model.history import Sample, Totals
from raytide.model.plan import Event
from raytide.model.snapshot import State
from raytide.model.status import Status

# A record's kind is its field's name, except for these, which were stored under another.
KINDS = {
    "claims": "claim",
    "batches": "batch",
    "backoffs": "backoff",
    "trials": "trial",
    "notices": "notice",
}
Key = tuple[str, str]  # a kind, and a key within it that is empty for a single value
Rows = Mapping[Key, str]


class Field(NamedTuple):
    name: str
    is_mapping: bool  # from strings to records
    record_type: Any


def _field(name: str, hint: Any) -> Field:
    is_mapping = get_origin(hint) in (Mapping, dict) and get_args(hint)[0] is str
    return Field(name, is_mapping, get_args(hint)[1] if is_mapping else hint)


FIELDS = {KINDS.get(name, name): _field(name, hint) for name, hint in get_type_hints(State).items()}
CODECS: dict[str, TypeAdapter[Any]] = {
    **{kind: TypeAdapter(field.record_type) for kind, field in FIELDS.items()},
    "status": TypeAdapter(Status),
    "event": TypeAdapter(Event),
    "sample": TypeAdapter(Sample),
    "totals": TypeAdapter(Totals),
}


def encode(kind: str, value: Any) -> str:
    return CODECS[kind].dump_json(value).decode()


def decode(kind: str, body: str | None) -> Any:
    """None if it cannot be read."""
    try:
        return CODECS[kind].validate_json(body or "")
    except ValidationError:
        return None


def values_of(state: State) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for kind, field in FIELDS.items():
        value = getattr(state, field.name)
        found |= {(kind, k): v for k, v in (value if field.is_mapping else {"": value}).items()}
    return found


def rows_in(state: Mapping[str, Any]) -> Iterator[tuple[Key, str]]:
    """The records of a state that was stored as one JSON object."""
    for kind, field in FIELDS.items():
        if field.name in state:
            value = state[field.name]
            parts = value if field.is_mapping and isinstance(value, dict) else {"": value}
            yield from (((kind, key), json.dumps(part)) for key, part in parts.items())


def decode_state(rows: Iterable[tuple[Key, str]], now: float) -> State:
    """A record that cannot be read is left out, and the state is marked as rebuilt `now`.

    The controller then adopts, by their tags, the machines that it has no claim for.
    """
    values: dict[str, Any] = {}
    is_whole = True
    for (kind, key), body in rows:
        if field := FIELDS.get(kind):
            if (value := decode(kind, body)) is None and body != "null":
                is_whole = False
            elif value is not None and field.is_mapping:
                values.setdefault(field.name, {})[key] = value
            elif value is not None:
                values[field.name] = value
    state = State(**values)
    return state if is_whole else replace(state, rebuilt_at=now)
