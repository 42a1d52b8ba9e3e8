"""A second copy, beside the store, of what the machines' tags could not give back.

That is the spending, and whether a teardown has begun. It can be written on a full disk, so it
also holds the status for as long as the store takes none.
"""

import contextlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from raytide.errors import ClusterError
from raytide.files import read_vital, write_vital
from raytide.model.ledger import Ledger
from raytide.model.status import Status
from raytide.store.records import decode

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Backup:
    ledger: Ledger = field(default_factory=Ledger)
    teardown: bool = False
    teardown_reason: str = ""
    is_ahead: bool = False  # the store has failed to take this
    status: Status | None = None
    format: int = FORMAT


CODEC = TypeAdapter(Backup)


def _path(store: Path) -> Path:
    return store.with_name(f"{store.stem}-backup.json")


def read_backup(store: Path) -> Backup | None:
    """None if it is missing or damaged. A status that cannot be read does not cost the ledger."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads(read_vital(_path(store)))
        if fields["format"] > FORMAT:
            raise ClusterError(f"{_path(store)} was written by a newer Raytide. Upgrade to it.")
        status = decode("status", json.dumps(fields.pop("status", None)))
        return replace(CODEC.validate_python(fields), status=status)
    return None


def write_backup(store: Path, backup: Backup) -> None:
    write_vital(_path(store), CODEC.dump_json(backup))
