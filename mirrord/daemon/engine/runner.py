"""Gives an attempt what it needs, and keeps whatever goes wrong in it from reaching the rest."""

from collections.abc import Awaitable, Callable
from functools import partial

import structlog
import trio
from msgspec.structs import replace

from mirrord.config import Settings
from mirrord.daemon.engine import connection_cache
from mirrord.daemon.engine.login_breaker import LoginBreakers, LoginPermit
from mirrord.daemon.engine.scheduler import AttemptRequest, Scheduler
from mirrord.daemon.engine.watcher import Watcher
from mirrord.errors import Failure, NotFound, StoreFailure, internal_error
from mirrord.model.codes import Code
from mirrord.model.ledger import Entry
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Outcome
from mirrord.model.refs import Snapshot
from mirrord.policy.net.url import parse_url
from mirrord.policy.retry import JITTER
from mirrord.repo.objects.reader import ObjectReaders
from mirrord.store import ledgers, mirrors, queue
from mirrord.store.database import Database
from mirrord.sync import inspect
from mirrord.sync.attempt import Attempt, before_login, failed
from mirrord.sync.context import AttemptParams
from mirrord.sync.slot import NeedsOtherSlot, SlotKind

log = structlog.get_logger()

# An attempt that a push caused may use the reading which that push caused, if it is this recent.
_FRESH_ENOUGH = 1.0


class Runner:
    def __init__(
        self,
        db: Database,
        scheduler: Scheduler,
        watcher: Watcher,
        kept: connection_cache.ConnectionCache,
        readers: ObjectReaders,
        breakers: LoginBreakers,
    ) -> None:
        self._breakers = breakers
        self._scheduler = scheduler
        self._db = db
        self._clock = scheduler.clock
        self._watcher = watcher
        self._connections = kept
        self._readers = readers
        self._limits = scheduler.limits

    def apply(self, settings: Settings) -> None:
        self._settings = settings
        # A little under the first retry's wait, so that this retry is the probe.
        self._probe_interval = settings.retry_base * (1 - 2 * JITTER)

    async def attempt(self, request: AttemptRequest) -> Outcome:
        """Raises only StoreFailure and NoRoomToRunLong, neither of which is the mirror's fault."""
        try:
            mirror, shares_source = await self._db.run(mirrors.get_for_attempt, request.mirror_id)
            if mirror is None:
                raise NotFound(Code.NOT_FOUND, "the mirror was removed")
            asked_at = request.distrust_before if request.asked else None
            async with self._breakers.permit(mirror, asked_at, self._probe_interval) as permit:
                outcome = await self._attempt(mirror, request, permit, shares_source)
                permit.failed(outcome.problem)
            return outcome
        except (StoreFailure, NeedsOtherSlot):
            raise
        except Failure as failure:
            if failure.problem.code != Code.CREDENTIAL_PAUSED:
                return failed(failure)
            # It soon has one chance to be the probe. After that, a probe that passes wakes it.
            wait = self._settings.retry_base if request.first_try else self._settings.retry_cap
            return replace(failed(failure), retest_in=wait)
        except Exception as error:
            log.exception("internal_error", mirror=request.mirror_id)
            return failed(internal_error(error))

    async def compare(self, mirror: Mirror, asked_at: float) -> inspect.Comparison:
        tracked = self._watcher.track(mirror.repo)
        async with (
            self._limits.slot(None, parse_url(mirror.url), SlotKind.LONG),
            self._breakers.permit(mirror, asked_at, self._probe_interval) as permit,
            self._connections.using(mirror, temporary=True) as session,
        ):
            # Not through the watcher: it would queue the change, and this is to write nothing.
            source = tracked.with_history((await tracked.source.read(thorough=True)).snapshot)
            with self._readers.objects(tracked.source.repo, source.hash, shared=False) as objects:
                try:
                    found = await inspect.compare(
                        mirror,
                        session,
                        objects,
                        source,
                        self._clock(),
                        self._settings.stall_timeout,
                    )
                except Failure as failure:
                    explained = before_login(failure, mirror)
                    permit.failed(explained.problem)
                    raise explained from None
            permit.passed(resumes_others=False)
            return found

    async def _passed(self, permit: LoginPermit, mirror: Mirror) -> None:
        if permit.passed(resumes_others=True) and mirror.credential:
            host, now = parse_url(mirror.url).authority, self._clock()
            waiting = await self._db.run(queue.resume, mirror.id, mirror.credential, host, now)
            self._scheduler.wake(waiting, thorough=True)

    async def _attempt(
        self, mirror: Mirror, request: AttemptRequest, permit: LoginPermit, shares_source: bool
    ) -> Outcome:
        tracked, thorough = self._watcher.track(mirror.repo), request.distrust_before is not None
        since = max(trio.current_time() - _FRESH_ENOUGH, request.distrust_before or float("-inf"))
        source = await self._watcher.look(tracked, since, mirror.id, thorough=thorough)
        async with self._connections.using(mirror) as session:
            terms = AttemptParams(
                now=self._clock(),
                clock=self._clock,
                retest_after=0 if thorough else request.backoff,
                max_push_size=self._settings.max_push_size,
                stall_timeout=self._settings.stall_timeout,
                outage_probe=self._settings.outage_probe,
                first_try=request.first_try,
                asked=request.asked,
                rereading=request.rereading,
                audited_at=request.audited_at,
            )
            around = _DaemonServices(
                self._db, self._watcher, mirror, partial(self._passed, permit, mirror)
            )
            with self._readers.objects(
                tracked.source.repo, source.hash, shared=shares_source
            ) as objects:
                return await Attempt(mirror, session, objects, around, request.slot, terms).run(
                    source
                )


class _DaemonServices:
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
