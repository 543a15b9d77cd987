"""The connection: opened and migrated once, then used from one worker thread at a time."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import resources
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import trio

from mirrord.errors import Failure, StoreFailure
from mirrord.text import readable

P = ParamSpec("P")
T = TypeVar("T")
Connection = sqlite3.Connection


def migrations() -> list[str]:
    files = resources.files(__package__).joinpath("migrations").iterdir()
    return [file.read_text() for file in sorted(files, key=lambda file: file.name)]


class Database:
    def __init__(self, path: Path) -> None:
        self._one_at_a_time = trio.CapacityLimiter(1)
        # A crash may have come between removing a secret and emptying the log.
        self._log_holds_secret = True
        try:
            self._connection = _open(path)
        except (sqlite3.Error, OSError) as error:
            raise StoreFailure(str(error)) from None

    async def run(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """One transaction, on the disk when this returns. Once begun it is never cancelled."""
        return await self._transact("FULL", lambda: work(self._connection, *args, **kwargs))

    async def run_unsynced(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Without waiting for the disk. A power cut may undo it, along with all that follows it."""
        return await self._transact("NORMAL", lambda: work(self._connection, *args, **kwargs))

    async def _transact(self, durability: str, work: Callable[[], T]) -> T:
        def transact() -> T:
            try:
                self._connection.execute(f"PRAGMA synchronous = {durability}")
                with self._connection:
                    self._connection.execute("BEGIN")
                    return work()
            except sqlite3.Error as error:
                raise StoreFailure(str(error)) from None

        return await trio.to_thread.run_sync(transact, limiter=self._one_at_a_time)

    async def wipe_removed_secrets(self, *, new: bool) -> None:
        """secure_delete zeroes a page, but older copies of it stay in the write-ahead log.

        An operator's open query can prevent this, so the sweep calls again with new=False.
        """

        def empty_log() -> None:
            with suppress(sqlite3.OperationalError):
                self._connection.execute("PRAGMA busy_timeout = 0")
                busy, _, _ = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
                self._log_holds_secret = bool(busy)
            self._connection.execute("PRAGMA busy_timeout = 5000")

        self._log_holds_secret |= new
        if self._log_holds_secret:
            await trio.to_thread.run_sync(empty_log, limiter=self._one_at_a_time)

    def close(self) -> None:
        self._connection.close()


def _open(path: Path) -> Connection:
    scripts = migrations()
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as reader:
        [version] = reader.execute("PRAGMA user_version").fetchone()
    if version > len(scripts):
        raise Failure(
            "database_too_new",
            f"{readable(str(path))} has schema version {version}, from a newer mirrord; "
            f"this one knows {len(scripts)}",
            "Install the newer mirrord again. The database was not touched.",
        )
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
    for number, script in enumerate(scripts[version:], start=version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
    return connection
