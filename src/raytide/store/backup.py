"""A second copy, beside the store, of what the machines' tags could not give back.

That is the spending, and whether a teardown has begun. It can be written on a full disk, so it
also holds the status for as long as the store takes none.
"""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from raytide.files import read_vital, write_vital
from raytide.model.ledger import Ledger
from raytide.model.status import Status


@dataclass(frozen=True, slots=True)
class Backup:
    ledger: Ledger = field(default_factory=Ledger)
    teardown: bool = False
    teardown_reason: str = ""
    is_ahead: bool = False  # the store has failed to take this
    status: Status | None = None
    format: int = 1


CODEC = TypeAdapter(Backup)


def _path(store: Path) -> Path:
    return store.with_name(f"{store.stem}-backup.json")


def read_backup(store: Path) -> Backup | None:
    with contextlib.suppress(OSError, ValueError):
        return CODEC.validate_json(read_vital(_path(store)))
    return None


def write_backup(store: Path, backup: Backup) -> None:
    write_vital(_path(store), CODEC.dump_json(backup))
