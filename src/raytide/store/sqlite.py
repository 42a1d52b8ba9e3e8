"""The store as one SQLite file. One controller writes; any number of commands read."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from raytide.errors import ClusterError
from raytide.model.claims import Backoff, Batch, Claim, Trial
from raytide.model.history import Sample, Totals
from raytide.model.ledger import Ledger
from raytide.model.plan import Event
from raytide.model.snapshot import State
from raytide.model.status import Status
from raytide.store import MAX_EVENTS, MAX_HISTORY_BYTES

# Step n brings a file from format n to n + 1. Steps are only ever appended.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE records (kind TEXT, key TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, key))",
        "CREATE TABLE events (serial INTEGER PRIMARY KEY, body TEXT NOT NULL)",
    ),
    # A sample's key is the size of all the samples up to it, so that trimming by size is cheap.
    ("CREATE TABLE history (ends_at INTEGER PRIMARY KEY, body TEXT NOT NULL)",),
)
CODECS: dict[str, TypeAdapter[Any]] = {
    "claim": TypeAdapter(Claim),
    "batch": TypeAdapter(Batch),
    "backoff": TypeAdapter(Backoff),
    "trial": TypeAdapter(Trial),
    "ledger": TypeAdapter(Ledger),
    "notice": TypeAdapter(float),
    "teardown": TypeAdapter(bool),
    "teardown_reason": TypeAdapter(str),
    "rebuilt_at": TypeAdapter(float),
    "status": TypeAdapter(Status),
    "event": TypeAdapter(Event),
    "sample": TypeAdapter(Sample),
    "totals": TypeAdapter(Totals),
}
LOGS = {"events": "serial", "history": "ends_at"}  # the tables that only grow, and their keys
UPSERT = "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET body = excluded.body"


@dataclass(slots=True)
class Cursor:
    """What a copy of a store has."""

    records: dict[tuple[str, str], str] | None = None
    after: dict[str, int] = field(default_factory=dict)


class StoreDamagedError(ClusterError):
    """The file is no longer a store. What it held can be rebuilt from the machines' tags."""


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored = State()
        with self._translated():
            path.touch(mode=0o600)  # SQLite gives its side files the same mode
            self._db = sqlite3.connect(path, timeout=10, isolation_level=None)
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                # A claim has to survive a power cut, since its machine may.
                self._db.execute("PRAGMA synchronous = FULL")
                self._migrate()
            except BaseException:
                self._db.close()
                raise

    def close(self) -> None:
        self._db.close()

    def load(self) -> State:
        with self._transaction("DEFERRED"):
            self._stored = State(
                claims=self._records("claim"),
                batches=self._records("batch"),
                backoffs=self._records("backoff"),
                trials=self._records("trial"),
                ledger=self._records("ledger").get("", Ledger()),
                notices=self._records("notice"),
                teardown=self._records("teardown").get("", False),
                teardown_reason=self._records("teardown_reason").get("", ""),
                rebuilt_at=self._records("rebuilt_at").get("", 0.0),
            )
        return self._stored

    def commit(self, state: State, events: Sequence[Event]) -> None:
        written, deleted = [], []
        for (kind, old), (_, new) in zip(_kinds(self._stored), _kinds(state), strict=True):
            written += [(kind, k, _encode(kind, v)) for k, v in new.items() if old.get(k) is not v]
            deleted += [(kind, key) for key in old.keys() - new.keys()]
        if written or deleted or events:
            with self._transaction("IMMEDIATE"):
                self._db.executemany(UPSERT, written)
                self._db.executemany("DELETE FROM records WHERE kind = ? AND key = ?", deleted)
                rows = [(_encode("event", event),) for event in events]
                self._db.executemany("INSERT INTO events (body) VALUES (?)", rows)
                self._db.execute(
                    "DELETE FROM events WHERE serial <= (SELECT max(serial) FROM events) - ?",
                    (MAX_EVENTS,),
                )
        self._stored = state

    def sync(self) -> None:
        """Each commit is durable already."""

    def publish(self, status: Status) -> None:
        with self._translated():
            self._db.execute(UPSERT, ("status", "", _encode("status", status)))

    def record(self, sample: Sample) -> None:
        body = _encode("sample", sample)
        with self._transaction("IMMEDIATE"):
            query = "SELECT coalesce(max(ends_at), 0) + ? FROM history"
            (ends_at,) = self._db.execute(query, (len(body),)).fetchone()
            self._db.execute("INSERT INTO history VALUES (?, ?)", (ends_at, body))
            self._db.execute(
                "DELETE FROM history WHERE ends_at < ?", (ends_at - MAX_HISTORY_BYTES,)
            )

    def history(self) -> list[Sample]:
        with self._translated():
            rows = self._db.execute("SELECT body FROM history ORDER BY ends_at").fetchall()
            return [CODECS["sample"].validate_json(body) for (body,) in rows]

    def totals(self, after: int = 0) -> list[tuple[int, float, Totals]]:
        """Each with a serial number and its time, oldest first."""
        query = (
            "SELECT ends_at, json_extract(body, '$.time'), json_extract(body, '$.totals') AS totals"
            " FROM history WHERE ends_at > ? AND totals IS NOT NULL ORDER BY ends_at"
        )
        with self._translated():
            rows = self._db.execute(query, (after,))
            return [(n, time, CODECS["totals"].validate_json(body)) for n, time, body in rows]

    def report(self) -> tuple[Status, Ledger]:
        with self._transaction("DEFERRED"):
            status = self._records("status").get("", Status())
            return status, self._records("ledger").get("", Ledger())

    def events(self, after: int = 0) -> list[tuple[int, Event]]:
        """Each with its serial number, oldest first."""
        with self._translated():
            query = "SELECT serial, body FROM events WHERE serial > ? ORDER BY serial"
            rows = self._db.execute(query, (after,))
            return [(serial, CODECS["event"].validate_json(body)) for serial, body in rows]

    def changes(self, cursor: Cursor) -> dict[str, Any]:
        """The rows that are new to a copy, as JSON's types. It moves the cursor on."""
        with self._transaction("DEFERRED"):
            query = "SELECT kind, key, body FROM records ORDER BY rowid"
            records = {(kind, key): body for kind, key, body in self._db.execute(query)}
            old, cursor.records = cursor.records, records
            found: dict[str, Any] = {
                "whole": old is None,
                "records": [
                    [*k, body] for k, body in records.items() if (old or {}).get(k) != body
                ],
                "deleted": [list(key) for key in (old or {}).keys() - records.keys()],
            }
            for table, key in LOGS.items():
                query = f"SELECT * FROM {table} WHERE {key} > ? ORDER BY {key}"
                found[table] = self._db.execute(query, (cursor.after.get(table, 0),)).fetchall()
                if found[table]:
                    cursor.after[table] = found[table][-1][0]
        return found

    def absorb(self, changes: Mapping[str, Any]) -> None:
        """Become a copy of the store that gave them."""
        if not any(changes.values()):
            return
        with self._transaction("IMMEDIATE"):
            for table in ("records", *LOGS) if changes["whole"] else ():
                self._db.execute(f"DELETE FROM {table}")
            self._db.executemany(UPSERT, changes["records"])
            query = "DELETE FROM records WHERE kind = ? AND key = ?"
            self._db.executemany(query, changes["deleted"])
            for (table, key), most in zip(
                LOGS.items(), (MAX_EVENTS, MAX_HISTORY_BYTES), strict=True
            ):
                self._db.executemany(
                    f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", changes[table]
                )
                query = f"DELETE FROM {table} WHERE {key} < (SELECT max({key}) FROM {table}) - ?"
                self._db.execute(query, (most,))

    def _records(self, kind: str) -> dict[str, Any]:
        query = "SELECT key, body FROM records WHERE kind = ? ORDER BY rowid"
        return {k: CODECS[kind].validate_json(body) for k, body in self._db.execute(query, (kind,))}

    def _migrate(self) -> None:
        if self._version() == len(MIGRATIONS):
            return
        with self._transaction("IMMEDIATE"):
            if (version := self._version()) > len(MIGRATIONS):
                raise ClusterError(f"{self._path} was written by a newer Raytide. Upgrade to it.")
            for statement in (s for step in MIGRATIONS[version:] for s in step):
                self._db.execute(statement)
            self._db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _version(self) -> int:
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[None]:
        with self._translated(), self._db:
            self._db.execute(f"BEGIN {mode}")
            yield

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise ClusterError(f"cannot use {self._path}: {error}") from None
        except (sqlite3.DatabaseError, ValidationError):
            raise StoreDamagedError(f"{self._path} is damaged") from None


def open_for_control(path: Path) -> SqliteStore:
    """Open the store; a damaged one is moved aside and begun again."""
    try:
        store = SqliteStore(path)
        try:
            store.load()
        except StoreDamagedError:
            store.close()
            raise
    except StoreDamagedError:
        for file in path.parent.glob(f"{path.name}*"):
            file.replace(file.with_name(f"damaged-{file.name}"))
        return SqliteStore(path)
    return store


def _kinds(state: State) -> list[tuple[str, Mapping[str, Any]]]:
    return [
        ("claim", state.claims),
        ("batch", state.batches),
        ("backoff", state.backoffs),
        ("trial", state.trials),
        ("ledger", {"": state.ledger}),
        ("notice", state.notices),
        ("teardown", {"": state.teardown}),
        ("teardown_reason", {"": state.teardown_reason}),
        ("rebuilt_at", {"": state.rebuilt_at}),
    ]


def _encode(kind: str, value: Any) -> str:
    return CODECS[kind].dump_json(value).decode()
