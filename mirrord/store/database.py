"""The connection: opened and migrated once, then used from one worker thread at a time.

Once damage is found, every transaction fails and nothing more is written to the file.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import trio

from mirrord.errors import DatabaseDamaged, Failure, StoreFailure
from mirrord.files import flush_directory
from mirrord.model.codes import Code
from mirrord.store import integrity
from mirrord.text import readable

P = ParamSpec("P")
T = TypeVar("T")
Connection = sqlite3.Connection
Values = tuple[object, ...]

# So many mirrors take a few tens of milliseconds to load.
_BATCH = 500


def migrations() -> list[str]:
    files = resources.files(__package__).joinpath("migrations").iterdir()
    return [file.read_text() for file in sorted(files, key=lambda file: file.name)]


def put_or_delete(
    db: Connection, table: str, key_columns: str, changes: Iterable[tuple[Values, Values | None]]
) -> None:
    """Each change has a row's key, and the values of its other columns, or None to delete it."""
    for key, others in changes:
        row = key + (others or ())
        marks = ",".join("?" * len(row))
        if others is None:
            db.execute(f"DELETE FROM {table} WHERE ({key_columns}) = ({marks})", row)
        else:
            db.execute(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", row)


class Database:
    def __init__(self, path: Path) -> None:
        # The database has its own limiter, so that busy threads elsewhere cannot delay it.
        self._thread = trio.CapacityLimiter(1)
        self._durability = "FULL"
        # A crash may have come between removing a secret and emptying the log.
        self._log_holds_secret = True
        self._path = path
        # What was found, once the file is known to be damaged.
        self._damage: str | None = None
        with integrity.store_failures(path):
            self._connection = _open(path)
            self._size = integrity.file_size(path)
            # The last connection to close copies the log into the file, unless it is read-only.
            self._reader = integrity.open_read_only(path)
            integrity.schema_version(self._reader)

    async def run(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """One transaction, on the disk when this returns. Once begun it is never cancelled."""
        return await self._transact("FULL", lambda: work(self._connection, *args, **kwargs))

    async def run_unsynced(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """As `run`, without waiting for the disk. A power cut may undo it and later ones."""
        return await self._transact("NORMAL", lambda: work(self._connection, *args, **kwargs))

    async def read_in_batches(
        self,
        read: Callable[Concatenate[Connection, Sequence[int], P], list[T]],
        ids: Sequence[int],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]:
        """Read about many mirrors in short transactions, so that syncs get their turn between."""
        found = []
        for start in range(0, len(ids) or 1, _BATCH):
            found += await self.run(read, ids[start : start + _BATCH], *args, **kwargs)
        return found

    async def _transact(self, durability: str, work: Callable[[], T]) -> T:
        def transact() -> T:
            with self._watching_for_damage():
                self._check_if_shrunk()
                if durability != self._durability:
                    self._connection.execute(f"PRAGMA synchronous = {durability}")
                    self._durability = durability
                with self._connection:
                    self._connection.execute("BEGIN")
                    return work()

        return await self._in_turn(transact)

    async def _in_turn(self, work: Callable[[], T]) -> T:
        """Run `work` on a thread, after all the calls that came before it."""
        has_begun = False

        def begin() -> T:
            nonlocal has_begun
            has_begun = True
            return work()

        try:
            return await trio.to_thread.run_sync(begin, limiter=self._thread)
        except RuntimeError as error:
            if has_begun:
                raise
            raise StoreFailure(str(error)) from None  # the system has refused a new thread

    async def check(self) -> None:
        """Reads the whole file, while transactions go on. Raises DatabaseDamaged."""

        def read_all() -> None:
            with self._watching_for_damage():
                integrity.check(self._path, thorough=True)

        await trio.to_thread.run_sync(read_all, abandon_on_cancel=True)

    @contextmanager
    def _watching_for_damage(self) -> Iterator[None]:
        if self._damage:
            raise DatabaseDamaged(self._path, self._damage)
        try:
            with integrity.store_failures(self._path):
                yield
        except DatabaseDamaged as damage:
            self._damage = damage.detail
            raise

    def _check_if_shrunk(self) -> None:
        """Notice a truncated file, which SQLite would hide by answering from its cache."""
        size = integrity.file_size(self._path)
        if size < self._size:
            integrity.check(self._path, thorough=False)
        self._size = size

    async def wipe_removed_secrets(self, *, new: bool) -> None:
        """Empty the write-ahead log, if it may hold copies of a removed secret.

        `new` says that a secret has just been removed. Another program's open query can block the
        checkpoint, so each sweep calls this again.
        """

        def empty_log() -> None:
            with self._watching_for_damage():
                self._check_if_shrunk()
            with suppress(sqlite3.OperationalError):
                self._connection.execute("PRAGMA busy_timeout = 0")
                busy, _, _ = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
                self._log_holds_secret = bool(busy)
            self._connection.execute("PRAGMA busy_timeout = 5000")

        self._log_holds_secret |= new
        if self._log_holds_secret:
            await self._in_turn(empty_log)

    def close(self) -> None:
        with suppress(StoreFailure), self._watching_for_damage():
            self._check_if_shrunk()
            self._reader.close()
        self._connection.close()
        self._reader.close()


def _open(path: Path) -> Connection:
    scripts = migrations()
    log = Path(f"{path}-wal")
    # A write-ahead log without its database means that the database was lost: create none.
    if not path.exists() and not (log.exists() and log.stat().st_size):
        _create(path, scripts)
    integrity.file_size(path)
    with closing(integrity.open_read_only(path)) as reader:
        version = integrity.schema_version(reader)
    if version > len(scripts):
        raise Failure(
            Code.DATABASE_TOO_NEW,
            f"{readable(str(path))} has schema version {version}, from a newer mirrord; "
            f"this one knows {len(scripts)}",
            "Install the newer mirrord again. The database was not touched.",
        )
    integrity.check(path, thorough=False)
    # A restored copy may have lost its mode.
    for file in path.parent.glob(f"{path.name}*"):
        file.chmod(0o600)
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    connection.executescript(
        """
        PRAGMA journal_mode = WAL;
        PRAGMA synchronous = FULL;
        PRAGMA foreign_keys = ON;
        PRAGMA secure_delete = ON;
        PRAGMA temp_store = MEMORY;
        """
    )
    _migrate(connection, scripts)
    return connection


def _create(path: Path, scripts: list[str]) -> None:
    """Create the database under a temporary name, so that a crash never looks like damage."""
    draft = path.with_name(f"{path.name}.new")
    for leftover in path.parent.glob(f"{draft.name}*"):
        leftover.unlink()
    draft.touch(0o600)
    with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
        _migrate(connection, scripts)
        connection.execute("PRAGMA journal_mode = WAL")
    draft.rename(path)
    flush_directory(path.parent)


def _migrate(connection: Connection, scripts: list[str]) -> None:
    version = integrity.schema_version(connection)
    for number, script in enumerate(scripts[version:], start=version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
