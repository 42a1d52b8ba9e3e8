"""The files by which commands and the keeper of a remote cluster speak. They are light to read."""

import contextlib
import json
import secrets
import time
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from raytide.files import current_directory, write_private
from raytide.local.home import ClusterDir

FRESH_S = 10.0


class Restart(StrEnum):
    IF_CHANGED = "if_changed"
    NEVER = "never"
    ONLY = "only"


@dataclass(frozen=True, slots=True)
class Order:
    """One `up`."""

    id: str
    restart: str
    working_dir: str


@dataclass(frozen=True, slots=True)
class Outcome:
    order: str = ""
    digest: str = ""  # of the config that the head was given
    error: str = ""


def read(directory: ClusterDir, name: str) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError):
        return dict(json.loads((directory.path / f"{name}.json").read_bytes()))
    return {}


def write(directory: ClusterDir, name: str, fields: dict[str, Any]) -> None:
    write_private(directory.path / f"{name}.json", json.dumps(fields).encode())


def place_order(directory: ClusterDir, restart: Restart) -> None:
    write(directory, "order", asdict(Order(secrets.token_hex(6), restart, current_directory())))


def outcome(directory: ClusterDir) -> Outcome | None:
    """Of the latest order, once it has one."""
    found = Outcome(**read(directory, "outcome"))
    return found if found.order == read(directory, "order").get("id") else None


def beat(directory: ClusterDir) -> dict[str, Any]:
    """The head's last word, unless that is too old to go by."""
    with contextlib.suppress(FileNotFoundError):
        if abs(time.time() - (directory.path / "beat.json").stat().st_mtime) < FRESH_S:
            return read(directory, "beat")
    return {}
