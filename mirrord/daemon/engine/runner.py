"""Gives an attempt what it needs, and keeps whatever goes wrong in it from reaching the rest."""

from collections.abc import Awaitable, Callable
from functools import partial

import structlog
import trio
from msgspec.structs import replace

from mirrord.config import Settings
from mirrord.daemon.engine import connection_cache
from mirrord.daemon.engine.login_breaker import Doors, Visit
from mirrord.daemon.engine.scheduler import Scheduler, Turn
from mirrord.daemon.engine.watcher import Watcher
from mirrord.errors import CREDENTIAL_PAUSED, Failure, NotFound, StoreFailure, internal_error
from mirrord.model import Entry, Mirror, Outcome, Snapshot
from mirrord.policy.net.url import parse_url
from mirrord.policy.retry import JITTER
from mirrord.repo.objects.reader import Workshop
from mirrord.store import ledgers, mirrors, queue
from mirrord.store.database import Database
from mirrord.sync import inspect
from mirrord.sync.attempt import Attempt, before_login, failed
from mirrord.sync.context import Terms
from mirrord.sync.slot import NoRoomToRunLong

log = structlog.get_logger()

# An attempt that a push caused may use the reading which that push caused, if it is this recent.
_FRESH_ENOUGH = 1.0


class Runner:
    def __init__(
        self,
        db: Database,
        scheduler: Scheduler,
        watcher: Watcher,
        kept: connection_cache.Links,
        workshop: Workshop,
        doors: Doors,
    ) -> None:
        self._doors = doors
        self._scheduler = scheduler
        self._db = db
        self._clock = scheduler.clock
        self._watcher = watcher
        self._links = kept
        self._workshop = workshop
        self._gate = scheduler.gate

    def apply(self, settings: Settings) -> None:
        self._settings = settings
        # A little under the first retry's wait, so that this retry is the probe.
        self._probe_interval = settings.retry_base * (1 - 2 * JITTER)

    async def attempt(self, turn: Turn) -> Outcome:
        """Raises only StoreFailure and NoRoomToRunLong, neither of which is the mirror's fault."""
        try:
            mirror, has_company = await self._db.run(mirrors.get_with_company, turn.mirror_id)
            if mirror is None:
                raise NotFound("not_found", "the mirror was removed")
            asked_at = turn.distrust_before if turn.asked else None
            async with self._doors.visit(mirror, asked_at, self._probe_interval) as visit:
                outcome = await self._attempt(mirror, turn, visit, has_company)
                visit.failed(outcome.problem)
            return outcome
        except (StoreFailure, NoRoomToRunLong):
            raise
        except Failure as failure:
            if failure.problem.code != CREDENTIAL_PAUSED:
                return failed(failure)
            # It soon has one chance to be the probe. After that, a probe that passes wakes it.
            wait = self._settings.retry_base if turn.first_try else self._settings.retry_cap
            return replace(failed(failure), retest_in=wait)
        except Exception as error:
            log.exception("internal_error", mirror=turn.mirror_id)
            return failed(internal_error(error))

    async def compare(self, mirror: Mirror, asked_at: float) -> inspect.Comparison:
        watched = self._watcher.track(mirror.repo)
        async with (
            self._gate.seat(None, parse_url(mirror.url), long=True),
            self._doors.visit(mirror, asked_at, self._probe_interval) as visit,
            self._links.using(mirror, temporary=True) as link,
        ):
            # Not through the watcher: it would queue the change, and this is to write nothing.
            source = watched.with_history((await watched.source.read(thorough=True)).snapshot)
            with self._workshop.objects(watched.source.repo, source.hash, shared=False) as objects:
                try:
                    found = await inspect.compare(
                        mirror, link, objects, source, self._clock(), self._settings.stall_timeout
                    )
                except Failure as failure:
                    explained = before_login(failure, mirror)
                    visit.failed(explained.problem)
                    raise explained from None
            visit.passed(resumes_others=False)
            return found

    async def _passed(self, visit: Visit, mirror: Mirror) -> None:
        if visit.passed(resumes_others=True) and mirror.credential:
            host, now = parse_url(mirror.url).authority, self._clock()
            waiting = await self._db.run(queue.resume, mirror.id, mirror.credential, host, now)
            self._scheduler.wake(waiting, thorough=True)

    async def _attempt(
        self, mirror: Mirror, turn: Turn, visit: Visit, has_company: bool
    ) -> Outcome:
        watched, thorough = self._watcher.track(mirror.repo), turn.distrust_before is not None
        since = max(trio.current_time() - _FRESH_ENOUGH, turn.distrust_before or float("-inf"))
        source = await self._watcher.look(watched, since, mirror.id, thorough=thorough)
        async with self._links.using(mirror) as link:
            terms = Terms(
                now=self._clock(),
                clock=self._clock,
                patience=0 if thorough else turn.backoff,
                max_push_size=self._settings.max_push_size,
                stall_timeout=self._settings.stall_timeout,
                first_try=turn.first_try,
                asked=turn.asked,
                rereading=turn.rereading,
                audited_at=turn.audited_at,
            )
            around = _Surroundings(
                self._db, self._watcher, mirror, partial(self._passed, visit, mirror)
            )
            with self._workshop.objects(
                watched.source.repo, source.hash, shared=has_company
            ) as objects:
                return await Attempt(mirror, link, objects, around, turn.seat, terms).run(source)


class _Surroundings:
    def __init__(
        self, db: Database, watcher: Watcher, mirror: Mirror, passed: Callable[[], Awaitable[None]]
    ) -> None:
        self._passed = passed
        self._db = db
        self._watcher = watcher
        self._mirror = mirror

    async def record(self, entry: Entry) -> None:
        # Only what precedes a push must reach the disk, and that takes all before it along.
        precedes_push = any(sent and sent.ended_at is None for sent in entry.open.values())
        run = self._db.run if precedes_push or entry.notes else self._db.run_unsynced
        await run(ledgers.record, self._mirror.id, entry)
        if entry.emptied:
            log.warning("target_emptied", mirror=self._mirror.id, url=self._mirror.url)

    async def note_login(self, host_key: str | None, *, worked: bool) -> None:
        mirror = self._mirror
        if worked:
            await self._passed()
        worked = worked or mirror.credential_worked
        if (host_key, worked) != (mirror.host_key, mirror.credential_worked):
            await self._db.run(mirrors.note_login, mirror.id, host_key, worked)

    async def reread_source(self) -> Snapshot:
        return await self._watcher.look(self._watcher.track(self._mirror.repo), trio.current_time())
