"""The one route by which mirrors, credentials and rules change.

A change is a function that runs in one short transaction, and touches no file, key or network.
The transaction finds out what the change needs: which mirrors must be paused, and how many RSA
keys. If any of that is missing, it is rolled back, prepared outside every lock, and run again.
So a change that is refused interrupts no attempt, and no attempt runs under half of a change.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import trio
from msgspec.structs import replace

from mirrord.daemon.engine.connection_cache import ConnectionCache
from mirrord.daemon.engine.scheduler import Scheduler
from mirrord.daemon.engine.watcher import Watcher
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.ledger import Entry
from mirrord.model.mirror import KeyType, Mirror, Repository
from mirrord.repo.identity import Found
from mirrord.store import ledgers, mirrors, queue, repositories
from mirrord.store.database import Connection, Database
from mirrord.transport.ssh import keys
from mirrord.vault import SecretKey, Vault

T = TypeVar("T")


class Edit:
    """One run of a change's transaction. It notes what the daemon must do before and after."""

    def __init__(
        self, db: Connection, now: float, key: SecretKey, rsa_keys: Sequence[keys.KeyPair]
    ) -> None:
        self.db, self.now, self.key = db, now, key
        self.changed: set[int] = set()
        self.added: set[int] = set()
        self.rsa_keys_taken = 0
        self.removes_secret = False
        # In order: repositories that have left their path, and those that have come to one.
        self.path_changes: list[Repository | repositories.StoredRepo] = []
        self._rsa_keys = rsa_keys

    def new_ssh_key(self, kind: KeyType) -> keys.KeyPair:
        """An RSA key takes a second to make, so it comes from those that were made beforehand."""
        if kind == "rsa":
            self.rsa_keys_taken += 1
            if self.rsa_keys_taken <= len(self._rsa_keys):
                return self._rsa_keys[self.rsa_keys_taken - 1]
        # For a missing RSA key this only stands in: the transaction will be rolled back.
        return keys.generate_key("ed25519")

    def add(self, found: Found, build: Callable[[int, Repository], Mirror]) -> Mirror:
        mirror = mirrors.add(self.db, found.repo, build, self.now)
        ledgers.set_folder(self.db, mirror.id, found.folder)
        repositories.note_first_mark(self.db, mirror.repo.id, found.mark)
        self.path_changes.append(repositories.StoredRepo(mirror.repo))
        self.added.add(mirror.id)
        return mirror

    def update(self, old: Mirror, new: Mirror) -> None:
        mirrors.update(self.db, new, self.now, new_target=new.url != old.url)
        self.changed.add(old.id)
        self.removes_secret |= new.sealed_secret != old.sealed_secret

    def record(self, mirror: Mirror, entry: Entry) -> None:
        """Change a mirror's ledger, and sync it afresh."""
        ledgers.record(self.db, mirror.id, entry)
        queue.restart(self.db, mirror.id, self.now)
        self.changed.add(mirror.id)

    def remove(self, mirror: Mirror) -> None:
        if mirrors.remove(self.db, mirror):
            self.path_changes.append(mirror.repo)
        self.changed.add(mirror.id)
        self.removes_secret = True

    def relocate(self, mirror: Mirror, found: Found) -> Mirror:
        """Give the mirror another path. The caller updates it with the result."""
        seen, vacated = repositories.move_mirror(self.db, mirror.id, found.repo)
        # Another row has counted on its own how often packed-refs vanished.
        if seen.repo.id != mirror.repo.id:
            notes = ledgers.load_notes(self.db, mirror.id)
            notes = replace(notes, packed_refs_losses=seen.packed_refs_losses)
            ledgers.record(self.db, mirror.id, Entry(notes=notes))
        self.path_changes += [vacated, seen] if vacated else [seen]
        self.changed.add(mirror.id)
        return replace(mirror, repo=seen.repo, moved_from=mirror.repo.path)


class _Unprepared(Exception):
    def __init__(self, edit: Edit) -> None:
        self.edit = edit


class Edits:
    def __init__(
        self,
        db: Database,
        vault: Vault,
        scheduler: Scheduler,
        watcher: Watcher,
        connections: ConnectionCache,
    ) -> None:
        # Rises with each change.
        self.commits = 0
        self.on_commit: Callable[[], None] = lambda: None
        self._db = db
        self._vault = vault
        self._scheduler = scheduler
        self._watcher = watcher
        self._connections = connections
        # Held only for a transaction and for telling the daemon's parts, so both are in one order.
        self._committing = trio.Lock()
        self._rsa_keys: list[keys.KeyPair] = []
        self._making_keys = trio.CapacityLimiter(1)
        self._exclusive = defaultdict[int, set[trio.CancelScope]](set)

    async def commit(
        self,
        write: Callable[[Edit], T],
        *,
        needs_key: bool = False,
        then: Callable[[T], object] = lambda result: None,
    ) -> T:
        """`write` may run several times, on the database's thread. `then` runs once, right after
        the commit and before any mirror resumes. `needs_key`: it seals or opens a secret.
        """
        concerned = set[int]()
        while True:
            key = await self._vault.read_key() if needs_key else self._vault.no_key()
            try:
                async with self._paused(concerned), self._committing:
                    with trio.CancelScope(shield=True):
                        result, edit = await self._db.run(self._transact, write, key, concerned)
                    self._tell_parts(edit)
                    then(result)
                break
            except _Unprepared as unprepared:
                concerned = concerned | unprepared.edit.changed
                await self._make_rsa_keys(unprepared.edit.rsa_keys_taken)
        await self._db.wipe_removed_secrets(new=edit.removes_secret)
        return result

    @asynccontextmanager
    async def exclusive(self, mirror_id: int) -> AsyncIterator[None]:
        """Pause a mirror for work on its target. A change to the mirror cancels the block."""
        async with self._paused([mirror_id]):
            with trio.CancelScope() as scope:
                self._exclusive[mirror_id].add(scope)
                try:
                    yield
                finally:
                    self._exclusive[mirror_id].discard(scope)
        if scope.cancelled_caught:
            cause = f"mirror {mirror_id} was changed before its target had answered"
            raise Failure(Code.INTERRUPTED, cause, "Run the command again.")

    @asynccontextmanager
    async def _paused(self, mirror_ids: Collection[int]) -> AsyncIterator[None]:
        for mirror_id in mirror_ids:
            for scope in self._exclusive.get(mirror_id, ()):
                scope.cancel()
        async with self._scheduler.paused(mirror_ids):
            for mirror_id in mirror_ids:
                await self._connections.drop(mirror_id)
            yield

    def _transact(
        self, db: Connection, write: Callable[[Edit], T], key: SecretKey, paused: set[int]
    ) -> tuple[T, Edit]:
        edit = Edit(db, self._scheduler.clock(), key, self._rsa_keys)
        spare = len(self._rsa_keys)
        result = write(edit)
        edit.changed -= edit.added
        if edit.changed - paused or edit.rsa_keys_taken > spare:
            raise _Unprepared(edit)
        return result, edit

    def _tell_parts(self, edit: Edit) -> None:
        self.commits += 1
        del self._rsa_keys[: edit.rsa_keys_taken]
        for change in edit.path_changes:
            if isinstance(change, Repository):
                self._watcher.forget(change)
            else:
                self._watcher.watch(change)
        self._scheduler.wake(sorted(edit.changed | edit.added), thorough=True)
        self.on_commit()

    async def _make_rsa_keys(self, number: int) -> None:
        while len(self._rsa_keys) < number:
            made = await trio.to_thread.run_sync(
                keys.generate_key, "rsa", abandon_on_cancel=True, limiter=self._making_keys
            )
            self._rsa_keys.append(made)
