"""One SQLite file: opening it, its format, and noticing that it was damaged while open."""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from raytide.errors import ClusterError
from raytide.files import SHARED_MEMORY
from raytide.store import StoreError

# Step n brings a file from format n to n + 1. Steps are only ever appended.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE records (kind TEXT, key TEXT, body TEXT NOT NULL, PRIMARY KEY (kind, key))",
        "CREATE TABLE events (serial INTEGER PRIMARY KEY, body TEXT NOT NULL)",
    ),
    # A sample's key is the size of all the samples up to it, so that trimming by size is cheap.
    ("CREATE TABLE history (ends_at INTEGER PRIMARY KEY, body TEXT NOT NULL)",),
)


class StoreDamagedError(StoreError):
    """The file is no longer a store. What it held can be rebuilt from the machines' tags."""


@contextlib.contextmanager
def translated(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, OSError) as error:
        # SQLite's generic code is how it reports a missing table.
        is_generic = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR
        if isinstance(error, sqlite3.OperationalError | OSError) and not is_generic:
            raise StoreError(f"cannot use {path}: {error}") from None
        raise StoreDamagedError(f"{path} is damaged") from None


class Database:
    """The writer's connection. After a failure to open it, each use tries again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.connection: sqlite3.Connection | None = None
        self._stamps: list[tuple[int, int, int]] = []

    def open(self) -> sqlite3.Connection:
        if self.connection is None:
            with translated(self.path), contextlib.ExitStack() as on_failure:
                self.path.touch(mode=0o600)  # SQLite gives its side files the same mode
                db = sqlite3.connect(self.path, timeout=10, isolation_level=None)
                on_failure.callback(db.close)
                db.execute("PRAGMA journal_mode = WAL")
                # A claim has to survive a power cut, since its machine may.
                db.execute("PRAGMA synchronous = FULL")
                _migrate(db, self.path)
                on_failure.pop_all()
            self.connection, self._stamps = db, self._stamp()
        return self.connection

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        db = self.open()
        try:
            with translated(self.path), db:
                db.execute("BEGIN IMMEDIATE")
                yield db
        finally:
            self._stamps = self._stamp()

    def check(self) -> None:
        """SQLite itself goes on writing to a file that was deleted, emptied or overwritten."""
        if self.connection is None or (stamps := self._stamp()) == self._stamps:
            return
        for (inode, size, _), (old_inode, old_size, _) in zip(stamps, self._stamps, strict=True):
            if old_inode and (inode != old_inode or size < old_size):
                raise StoreDamagedError(f"{self.path} was deleted or cut short")
        with translated(self.path), contextlib.closing(open_for_reading(self.path)) as db:
            if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise StoreDamagedError(f"{self.path} is damaged")
        self._stamps = stamps

    def set_aside(self) -> None:
        self.close()  # first, since closing deletes whatever file has the log's name
        with translated(self.path):
            for file in self.path.parent.glob(f"{self.path.name}*"):
                file.replace(file.with_name(f"damaged-{file.name}"))

    def _stamp(self) -> list[tuple[int, int, int]]:
        return [_stamp_of(file) for file in _with_log(self.path)]


def open_for_reading(path: Path) -> sqlite3.Connection:
    """It never changes the file. One that is missing or empty reads as a store with no rows."""
    with translated(path), contextlib.ExitStack() as on_failure:
        db = _connect_read_only(path) if _stamp_of(path)[1] else _in_memory()
        on_failure.callback(db.close)
        if _version(db) < len(MIGRATIONS):
            db = _in_memory(db)
        _migrate(db, path)
        on_failure.pop_all()
        return db


def _connect_read_only(path: Path) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode=ro"
    db = sqlite3.connect(uri, timeout=10, isolation_level=None, uri=True)
    try:
        _version(db)
    except sqlite3.DatabaseError as error:
        db.close()
        if not isinstance(error, sqlite3.OperationalError):
            raise
        # With no writer, a reader has to make the log's index, for which a full disk has no room.
        with tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as directory:
            for file in filter(Path.exists, _with_log(path)):
                shutil.copy(file, directory)
            return _in_memory(sqlite3.connect(Path(directory) / path.name))
    return db


def _in_memory(source: sqlite3.Connection | None = None) -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", isolation_level=None)
    if source:
        with contextlib.closing(source):
            source.backup(db)
    return db


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    if _version(db) > len(MIGRATIONS):
        raise ClusterError(f"{path} was written by a newer Raytide. Upgrade to it.")
    if _version(db) < len(MIGRATIONS):
        with db:
            db.execute("BEGIN IMMEDIATE")
            for statement in (s for step in MIGRATIONS[_version(db) :] for s in step):
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _with_log(path: Path) -> tuple[Path, Path]:
    return path, path.with_name(f"{path.name}-wal")


def _stamp_of(file: Path) -> tuple[int, int, int]:
    try:
        stat = file.stat()
    except OSError:
        return 0, 0, 0
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
