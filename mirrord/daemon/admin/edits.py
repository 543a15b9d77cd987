"""The one route by which mirrors, credentials and rules change.

A change is a function that runs in one short transaction, and touches no file, key or network.
Its first run shows which mirrors must be paused for it, and how many RSA keys it needs. If either
is missing, the transaction is rolled back, the mirrors are paused and the keys generated, and it
runs again. So a refused change interrupts no attempt, and no attempt sees half of a change.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import trio
from msgspec.structs import replace

from mirrord.daemon.engine.assembly import Engine
from mirrord.daemon.wakeups import Wakeup
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.ledger import Entry
from mirrord.model.mirror import KeyType, Mirror, Repository
from mirrord.repo.identity import Found
from mirrord.store import ledgers, mirrors, queue, recovery_keys, repositories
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
        # The mirrors that must be paused for this change, and the new ones, which need not be.
        self.changed: set[int] = set()
        self.added: set[int] = set()
        self.rsa_keys_taken = 0
        # Whether the change removes a secret, which must then be wiped from the database's files.
        self.removes_secret = False
        # Whether it updates or removes a mirror. No connection of that mirror may stay open then.
        self.reconfigures = False
        # Whether the change moves a source or applies the rules. A plan of the rules that was begun
        # earlier must then be made again. Other changes leave such a plan valid, or a stream of
        # small edits could prevent it from ever being written.
        self.outdates_plans = False
        # In order: a Repository for each source to stop tracking, a StoredRepo for each to track.
        self.path_changes: list[Repository | repositories.StoredRepo] = []
        # The paths of the changed mirrors' sources. Their kept history may rely on those mirrors.
        self.sources: set[bytes] = set()
        self._rsa_keys = rsa_keys

    def new_ssh_key(self, kind: KeyType) -> keys.KeyPair:
        """A new key pair. RSA keys take a second each, so they are generated beforehand."""
        if kind == "rsa":
            self.rsa_keys_taken += 1
            if self.rsa_keys_taken <= len(self._rsa_keys):
                return self._rsa_keys[self.rsa_keys_taken - 1]
        # If too few RSA keys were ready, this is a placeholder and the transaction is rolled back.
        return keys.generate_key("ed25519")

    def add(self, found: Found | Repository, build: Callable[[int, Repository], Mirror]) -> Mirror:
        """A bare `Repository` stands for a source that is missing."""
        repo = found.repo if isinstance(found, Found) else found
        mirror = mirrors.add(self.db, repo, build, self.now)
        if isinstance(found, Found):
            ledgers.set_directory_id(self.db, mirror.id, found.directory_id)
            repositories.note_first_mark(self.db, mirror.repo.id, found.mark)
        self.path_changes.append(repositories.StoredRepo(mirror.repo))
        self.added.add(mirror.id)
        return mirror

    def update(self, old: Mirror, new: Mirror) -> None:
        mirrors.update(self.db, new, self.now, new_target=new.url != old.url)
        self._note_changed(old)
        self.reconfigures = True
        self.removes_secret |= new.sealed_login != old.sealed_login
        if new.recipient != old.recipient:
            recovery_keys.remove_if_unused(self.db, old.recipient)
            self.removes_secret = True

    def record(self, mirror: Mirror, entry: Entry) -> None:
        """Change a mirror's ledger, and sync it afresh."""
        ledgers.record(self.db, mirror.id, entry)
        queue.restart(self.db, mirror.id, self.now)
        self._note_changed(mirror)

    def remove(self, mirror: Mirror) -> None:
        if mirrors.remove(self.db, mirror):
            self.path_changes.append(mirror.repo)
        self._note_changed(mirror)
        self.removes_secret = self.reconfigures = True

    def relocate(self, mirror: Mirror, found: Found) -> Mirror:
        """Move the mirror to another source path. The caller passes the result to `update`."""
        seen, vacated = repositories.move_mirror(self.db, mirror.id, found.repo)
        # The new repository's row has its own count of how often packed-refs has vanished.
        if seen.repo.id != mirror.repo.id:
            notes = ledgers.load_notes(self.db, mirror.id)
            notes = replace(notes, packed_refs_losses=seen.packed_refs_losses)
            ledgers.record(self.db, mirror.id, Entry(notes=notes))
        self.path_changes += [vacated, seen] if vacated else [seen]
        self._note_changed(mirror)
        self.sources.add(seen.repo.path)
        return replace(mirror, repo=seen.repo, moved_from=mirror.repo.path)

    def _note_changed(self, mirror: Mirror) -> None:
        self.changed.add(mirror.id)
        self.sources.add(mirror.repo.path)


class _Unprepared(Exception):
    """Rolls back a change that needs more mirrors paused, or more RSA keys."""

    def __init__(self, edit: Edit) -> None:
        self.edit = edit


class Edits:
    def __init__(self, db: Database, vault: Vault, engine: Engine, news: Wakeup) -> None:
        # The number of changes so far, and the number of the last one that outdated plans.
        self.revision = 0
        self._plans_outdated_at = 0
        self._db = db
        self._vault = vault
        self._engine = engine
        self._news = news
        # Makes the engine see changes in the order in which they were committed.
        self._committing = trio.Lock()
        self._rsa_keys: list[keys.KeyPair] = []
        self._making_keys = trio.CapacityLimiter(1)
        # By mirror: the cancel scopes of the `exclusive` blocks that are running.
        self._exclusive = defaultdict[int, set[trio.CancelScope]](set)

    def outdates(self, revision: int) -> bool:
        """Whether a plan of the rules that was begun at this revision must be made again."""
        return revision < self._plans_outdated_at

    async def commit(
        self,
        write: Callable[[Edit], T],
        *,
        needs_key: bool = False,
        will_change: Collection[int] = (),
        then: Callable[[T], object] = lambda result: None,
    ) -> T:
        """Make a change, and return the result of `write`.

        `write` runs on the database's thread, perhaps several times. `then` runs once, right after
        the commit and before any mirror resumes. Set `needs_key` to encrypt or decrypt a secret.
        The mirrors in `will_change` are paused from the start, which saves a large change one run.
        """
        to_pause = set(will_change)
        while True:
            key = await self._vault.read_key() if needs_key else self._vault.no_key()
            try:
                async with self._paused(to_pause), self._committing:
                    result, edit = await self._transact(write, key, to_pause)
                    self._after_commit(edit)
                    then(result)
                    if edit.reconfigures:
                        await self._engine.pool.close_spares()
                break
            except _Unprepared as unprepared:
                to_pause = to_pause | unprepared.edit.changed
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
        async with self._engine.scheduler.paused(mirror_ids):
            for mirror_id in mirror_ids:
                await self._engine.sessions.drop(mirror_id)
            yield

    async def _transact(
        self, write: Callable[[Edit], T], key: SecretKey, paused: set[int]
    ) -> tuple[T, Edit]:
        written: list[tuple[T, Edit]] = []

        def transaction(db: Connection, now: float) -> list[int]:
            edit, in_stock = Edit(db, now, key, self._rsa_keys), len(self._rsa_keys)
            result = write(edit)
            edit.changed -= edit.added
            if edit.changed - paused or edit.rsa_keys_taken > in_stock:
                raise _Unprepared(edit)
            written.append((result, edit))
            return sorted(edit.changed | edit.added)

        await self._engine.queue.add(transaction, thorough=True)
        return written[-1]

    def _after_commit(self, edit: Edit) -> None:
        self.revision += 1
        if edit.outdates_plans:
            self._plans_outdated_at = self.revision
        del self._rsa_keys[: edit.rsa_keys_taken]
        for change in edit.path_changes:
            if isinstance(change, Repository):
                self._engine.sources.forget(change)
            else:
                self._engine.sources.track(change)
        for path in edit.sources:
            self._engine.keeper.note_edit(path)
        self._engine.settings_snapshots.note_change()
        self._news.set()

    async def _make_rsa_keys(self, number: int) -> None:
        while len(self._rsa_keys) < number:
            made = await trio.to_thread.run_sync(
                keys.generate_key, "rsa", abandon_on_cancel=True, limiter=self._making_keys
            )
            self._rsa_keys.append(made)
