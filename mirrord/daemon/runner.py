"""Gives an attempt what it needs, and keeps whatever goes wrong in it from reaching the rest."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import structlog
import trio

from mirrord.config import Settings
from mirrord.daemon import links
from mirrord.daemon.scheduler import Scheduler, Turn
from mirrord.daemon.watcher import Watcher
from mirrord.errors import Failure, NotFound, StoreFailure, internal_error
from mirrord.model import Entry, Mirror, Outcome, Snapshot
from mirrord.policy.plan import Plan
from mirrord.policy.url import parse_url
from mirrord.repo.objects import Objects, open_objects
from mirrord.store import ledgers, mirrors
from mirrord.store.database import Database
from mirrord.sync import upkeep
from mirrord.sync.attempt import Attempt, before_login, failed

log = structlog.get_logger()

# Bounds on sockets and processes, far above what a healthy server has running at once.
MAX_ATTEMPTS = 512
MAX_ATTEMPTS_PER_HOST = 64
# An attempt that a push caused may use the reading which that push caused, if it is this recent.
_FRESH_ENOUGH = 1.0


class Runner:
    def __init__(
        self,
        db: Database,
        settings: Settings,
        scheduler: Scheduler,
        watcher: Watcher,
        kept: links.Links,
        scratch: Path,
    ) -> None:
        self._db = db
        self._settings = settings
        self._clock = scheduler.clock
        self._watcher = watcher
        self._links = kept
        self._scratch = scratch
        self._slots = trio.Semaphore(MAX_ATTEMPTS)
        self._host_slots: WeakValueDictionary[str, trio.Semaphore] = WeakValueDictionary()

    async def attempt(self, turn: Turn) -> Outcome:
        """Raises only StoreFailure, which is the daemon's trouble and not the mirror's."""
        try:
            mirror = await self._db.run(mirrors.get, turn.mirror_id)
            if mirror is None:
                raise NotFound("not_found", "the mirror was removed")
            async with self._slot(mirror):
                return await self._attempt(mirror, turn)
        except StoreFailure:
            raise
        except Failure as failure:
            return failed(failure)
        except Exception as error:
            log.exception("internal_error", mirror=turn.mirror_id)
            return failed(internal_error(error))

    async def compare(self, mirror: Mirror) -> tuple[Plan, Outcome]:
        watched = self._watcher.track(mirror.repo)
        async with self._slot(mirror), self._links.temporary(mirror) as link:
            # Not through the watcher: it would queue the change, and this is to write nothing.
            source = (await watched.source.read()).snapshot
            with self._objects(mirror) as objects:
                try:
                    return await upkeep.compare(mirror, link, objects, source, self._clock())
                except Failure as failure:
                    raise before_login(failure, mirror) from None

    async def _attempt(self, mirror: Mirror, turn: Turn) -> Outcome:
        since = max(trio.current_time() - _FRESH_ENOUGH, turn.distrust_before or float("-inf"))
        source = await self._watcher.look(self._watcher.track(mirror.repo), since, mirror.id)
        link, now, worth_keeping = await self._links.take(mirror), self._clock(), False
        try:
            # A push is not slowed by what the target refused before; a retry tests it again.
            standing = {
                name: refusal
                for name, refusal in link.ledger.notes.refusals.items()
                if turn.distrust_before is None and abs(now - refusal.at) < self._settings.retry_cap
            }
            around = _Surroundings(self._db, self._watcher, mirror)
            with self._objects(mirror) as objects:
                outcome = await Attempt(mirror, link, objects, around, now, standing).run(source)
            worth_keeping = outcome.coverage is not None
            return outcome
        finally:
            await (self._links.keep(mirror.id, link) if worth_keeping else links.close(link))

    def _objects(self, mirror: Mirror) -> AbstractContextManager[Objects]:
        repo = self._watcher.track(mirror.repo).source.repo
        return open_objects(repo, self._scratch, self._settings.stall_timeout)

    @asynccontextmanager
    async def _slot(self, mirror: Mirror) -> AsyncIterator[None]:
        host = parse_url(mirror.url).authority
        async with (
            self._host_slots.setdefault(host, trio.Semaphore(MAX_ATTEMPTS_PER_HOST)),
            self._slots,
        ):
            yield


class _Surroundings:
    def __init__(self, db: Database, watcher: Watcher, mirror: Mirror) -> None:
        self._db = db
        self._watcher = watcher
        self._mirror = mirror

    async def record(self, entry: Entry) -> None:
        await self._db.run(ledgers.record, self._mirror.id, entry)

    async def note_login(self, host_key: str | None, *, worked: bool) -> None:
        mirror = self._mirror
        worked = worked or mirror.credential_worked
        if (host_key, worked) != (mirror.host_key, mirror.credential_worked):
            await self._db.run(mirrors.note_login, mirror.id, host_key, worked)

    async def reread_source(self) -> Snapshot:
        return await self._watcher.look(self._watcher.track(self._mirror.repo), trio.current_time())
