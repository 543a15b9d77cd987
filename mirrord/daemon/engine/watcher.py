"""Looks at sources, and queues their mirrors when they have changed.

Every reading, whether for a hook, the sweep or an attempt, is compared with the one before. So no
state can reach one target without the others hearing of it, and a notification about an unchanged
repository does nothing at all: it cannot shorten a backoff or revive a dead letter.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import msgspec
import structlog
import trio
from msgspec.structs import replace

from mirrord.daemon.engine.scheduler import STORE_RETRY, Scheduler
from mirrord.errors import Failure, StoreFailure
from mirrord.model.codes import Code
from mirrord.model.mirror import Repository
from mirrord.model.outcome import Problem
from mirrord.model.refs import Snapshot
from mirrord.repo import blocking
from mirrord.repo.locate import rightful_owner
from mirrord.repo.source import Source
from mirrord.repo.stat_cache import Stamp
from mirrord.store import repositories
from mirrord.store.database import Database
from mirrord.text import readable

log = structlog.get_logger()

# After a notification that brought no news, the next waits this many times the reading's length.
_IDLE_PACING = 4
_MAX_IDLE_PAUSE = 0.25
_STAMP = msgspec.msgpack.Decoder(Stamp)


class TrackedRepo:
    __slots__ = (
        "asking",
        "digest",
        "hooked",
        "identity",
        "lock",
        "notified",
        "packed",
        "read_at",
        "recent",
        "source",
        "stamp",
        "stamp_saved",
    )

    def __init__(self, seen: repositories.StoredRepo) -> None:
        self.source = Source(seen.repo)
        # Of the refs that were last queued; for a source that could not be read, the error's code.
        self.digest = seen.digest
        self.stamp = _STAMP.decode(seen.stamp) if seen.stamp else None
        self.stamp_saved = True
        # Whether there is a packed-refs file, and how often it has vanished.
        self.packed = (bool(seen.has_packed_refs), seen.packed_refs_losses)
        # A hash of its folder's id and its public mark, once they are known.
        self.identity = hash((seen.folder, seen.mark)) if seen.folder else None
        self.lock = trio.Lock()
        # Whether the database knows that the hook works. None: it is about to be told.
        self.hooked: bool | None = bool(seen.hooked)
        # Mirrors that wait for a reading in order to push it, and so need not be queued for it.
        self.asking: tuple[int, ...] = ()
        # The last reading, for this repository's mirrors to share, and the trio time it began.
        self.recent: Snapshot | None = None
        self.read_at = -math.inf
        # None: no task serves notifications. True: one more has come since it last looked.
        self.notified: bool | None = None

    def with_history(self, snapshot: Snapshot) -> Snapshot:
        had, losses = self.packed
        return replace(snapshot, packed_refs_losses=losses + (had and not snapshot.has_packed_refs))

    def free_memory(self, unused_since: float) -> None:
        self.recent = None
        if self.read_at < unused_since:
            self.source.memory = None

    @property
    def refs_digest(self) -> bytes | None:
        """None while the source cannot be read."""
        return self.digest if self.digest and not self.digest.isascii() else None

    @property
    def missing(self) -> bool:
        return self.digest == Code.SOURCE_MISSING.encode()


class Watcher:
    def __init__(self, db: Database, scheduler: Scheduler, nursery: trio.Nursery) -> None:
        self.repos: dict[bytes, TrackedRepo] = {}
        # For repositories that have moved and left a link: the path in `repos`, by the real one.
        self.moved: dict[bytes, bytes] = {}
        # Changes that could not be queued, by the repository's path as it is shown.
        self.unrecorded: dict[str, Problem] = {}
        # Hears of a path that has no mirror, or whose repository has gone, or is not as it was.
        self.on_unknown_repo: Callable[[bytes], None] = lambda path: None
        self._db = db
        self._scheduler = scheduler
        self._nursery = nursery

    async def start(self) -> None:
        for seen in await self._db.run(repositories.load_all):
            self.repos[seen.repo.path] = TrackedRepo(seen)

    def watch(self, seen: repositories.StoredRepo) -> TrackedRepo:
        known = self.repos.get(seen.repo.path)
        if known is None or known.source.repo.id != seen.repo.id:
            known = self.repos[seen.repo.path] = TrackedRepo(seen)
        return known

    def track(self, repo: Repository) -> TrackedRepo:
        """If it was moved or removed since `repo` was read, the result is not kept."""
        known = self.repos.get(repo.path)
        is_present = known and known.source.repo.id == repo.id
        return known if known and is_present else TrackedRepo(repositories.StoredRepo(repo))

    def forget(self, repo: Repository) -> None:
        known = self.repos.get(repo.path)
        if known and known.source.repo.id == repo.id:
            del self.repos[repo.path]
            self.unrecorded.pop(readable(repo.path), None)
            self.moved = {real: path for real, path in self.moved.items() if path != repo.path}

    def notify(self, path: bytes, *, by_hook: bool = False) -> None:
        # In a linked work tree, the hook runs in GIT_DIR/worktrees/NAME.
        paths = {path, path.rpartition(b"/worktrees/")[0], self.moved.get(path, path)}
        if path not in self.repos:
            self.on_unknown_repo(path)
        for tracked in filter(None, map(self.repos.get, paths)):
            if by_hook and not tracked.hooked:
                tracked.hooked = None
            if tracked.notified is None:
                self._nursery.start_soon(self._serve_notifications, tracked)
            tracked.notified = True

    async def look(
        self,
        tracked: TrackedRepo,
        since: float,
        asking: int | None = None,
        *,
        thorough: bool = False,
    ) -> Snapshot:
        """A reading that began at trio time `since` or later, for mirror `asking` to push."""
        tracked.asking += () if asking is None else (asking,)
        try:
            async with tracked.lock:
                if tracked.recent and tracked.read_at >= since:
                    return tracked.recent
                return await self._look(tracked, thorough)
        finally:
            tracked.asking = tuple(other for other in tracked.asking if other != asking)

    async def _look(self, tracked: TrackedRepo, thorough: bool) -> Snapshot:
        began, tracked.recent, tracked.stamp = trio.current_time(), None, None
        try:
            snapshot, digest, stamp = await self._read(tracked, thorough)
        except StoreFailure:
            raise
        except Failure as failure:
            code = failure.problem.code
            if await self._record(tracked, code.encode(), None):
                log.warning(code, repo=readable(tracked.source.repo.path), error=str(failure))
                if code == Code.SOURCE_MISSING:
                    self.on_unknown_repo(tracked.source.repo.path)
            raise
        if await self._record(tracked, digest, snapshot) or tracked.asking:
            tracked.recent, tracked.read_at = snapshot, began
        before, tracked.identity = tracked.identity, hash((snapshot.folder, snapshot.mark))
        if before not in (None, tracked.identity):
            self.on_unknown_repo(tracked.source.repo.path)
        # Packing changes no ref and queues nothing, but the holds must know of the file.
        packed = snapshot.has_packed_refs, snapshot.packed_refs_losses
        if packed != tracked.packed:
            await self._db.run(repositories.note_packed_refs, tracked.source.repo.id, *packed)
            tracked.packed = packed
        tracked.stamp, tracked.stamp_saved = stamp, False
        return snapshot

    async def accept_owner(self, tracked: TrackedRepo, owner: int, inode: int) -> None:
        repo = replace(tracked.source.repo, owner=owner, inode=inode)
        await self._db.run(repositories.set_owner, repo)
        tracked.source = Source(repo)
        log.info("owner_accepted", repo=readable(repo.path), uid=owner)

    async def _read(
        self, tracked: TrackedRepo, thorough: bool
    ) -> tuple[Snapshot, bytes, Stamp | None]:
        repo = tracked.source.repo
        try:
            reading = await tracked.source.read(thorough=thorough)
        except Failure as failure:
            if failure.problem.code != Code.SOURCE_OWNER_CHANGED:
                raise
            owner = await blocking.on_own_thread(lambda: rightful_owner(repo))
            if owner is None or owner == repo.owner:
                raise
            await self.accept_owner(tracked, owner, repo.inode)
            reading = await tracked.source.read()
        return tracked.with_history(reading.snapshot), reading.digest, reading.stamp

    async def _record(self, tracked: TrackedRepo, digest: bytes, source: Snapshot | None) -> bool:
        """Whether the source has changed."""
        repo, scheduler = tracked.source.repo, self._scheduler
        changed = digest != tracked.digest
        if changed:
            try:
                # If this is lost, the start-up sweep finds the change again.
                queued = await self._db.run_unsynced(
                    repositories.record_change,
                    repo.id,
                    digest,
                    source,
                    scheduler.clock(),
                    tracked.asking,
                )
            except StoreFailure as failure:
                self.unrecorded[readable(repo.path)] = failure.problem
                self.notify(repo.path)
                raise
            tracked.digest = digest
            scheduler.wake(queued)
        self.unrecorded.pop(readable(repo.path), None)
        return changed

    async def check(self, tracked: TrackedRepo) -> None:
        """Look now. What goes wrong is reported through the repository's mirrors."""
        try:
            await self.look(tracked, trio.current_time())
        except Failure:
            return
        except Exception:
            log.exception("internal_error", repo=readable(tracked.source.repo.path))

    async def check_unprompted(self, tracked: TrackedRepo) -> None:
        """For the sweep: a change that it is the first to see is one that no hook reported."""
        before, identity = tracked.refs_digest, tracked.identity
        await self.check(tracked)
        after = tracked.refs_digest if tracked.identity == identity else None
        if before and after and before != after and tracked.notified is None:
            await self._note_hook(tracked, heard=False)

    async def _note_hook(self, tracked: TrackedRepo, *, heard: bool) -> None:
        tracked.hooked = heard
        with suppress(StoreFailure):  # it only serves a warning
            await self._db.run_unsynced(repositories.note_hook, tracked.source.repo.id, heard=heard)

    async def _serve_notifications(self, tracked: TrackedRepo) -> None:
        shown = readable(tracked.source.repo.path)
        while tracked.notified:
            tracked.notified, before, began = False, tracked.digest, trio.current_time()
            await self.check(tracked)
            if tracked.hooked is None:
                await self._note_hook(tracked, heard=True)
            if problem := self.unrecorded.get(shown):
                log.error("database_error", repo=shown, error=problem.message)
                await trio.sleep(STORE_RETRY)
            elif tracked.digest == before:
                await trio.sleep(min(_MAX_IDLE_PAUSE, _IDLE_PACING * (trio.current_time() - began)))
        tracked.notified = None
