"""Gives an attempt its mirror, source and connection. Turns whatever goes wrong into an outcome."""

import structlog
import trio
from msgspec.structs import replace

from mirrord.daemon.engine.attempt_kind import AttemptInputs, AttemptKind
from mirrord.daemon.engine.connection_pool import ConnectionPool
from mirrord.daemon.engine.encrypted_sync import EncryptedSync
from mirrord.daemon.engine.environment import CurrentSettings, Environment
from mirrord.daemon.engine.login_breaker import LoginBreakers, LoginPermit
from mirrord.daemon.engine.source_files import SourceFileRecords
from mirrord.daemon.engine.target_sessions import TargetSessions
from mirrord.daemon.sources.reader import Sources
from mirrord.daemon.sync_queue import SyncQueue
from mirrord.errors import Failure, NotFound, StoreFailure, internal_error
from mirrord.model.codes import Code
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Outcome
from mirrord.model.refs import Snapshot
from mirrord.repo.objects.reader import Objects
from mirrord.store import mirrors, site_hold
from mirrord.store.database import Database
from mirrord.sync import inspect
from mirrord.sync.attempt import failed
from mirrord.sync.login_errors import before_login
from mirrord.sync.params import AttemptParams
from mirrord.sync.session import TargetSession
from mirrord.sync.slot import NeedsOtherSlot, Slot

log = structlog.get_logger()

# An attempt may use the reading of the source that queued it, if that reading is this recent.
_FRESH_ENOUGH = 1.0


class Runner:
    def __init__(
        self,
        db: Database,
        settings: CurrentSettings,
        environment: Environment,
        sync_queue: SyncQueue,
        sources: Sources,
        sessions: TargetSessions,
        pool: ConnectionPool,
        breakers: LoginBreakers,
        source_files: SourceFileRecords,
        plain: AttemptKind,
        encrypted: EncryptedSync,
    ) -> None:
        self._source_files = source_files
        self._plain = plain
        self._encrypted = encrypted
        self._db = db
        self._settings = settings
        self._environment = environment
        self._queue = sync_queue
        self._sources = sources
        self._sessions = sessions
        self._pool = pool
        self._breakers = breakers

    async def attempt(self, mirror_id: int, params: AttemptParams, slot: Slot) -> Outcome:
        """Raises only StoreFailure and NeedsOtherSlot, neither of which is the mirror's fault."""
        mirror = None
        try:
            mirror, shares_source = await self._db.run(mirrors.get_for_attempt, mirror_id)
            if mirror is None:
                return failed(NotFound(Code.NOT_FOUND, "the mirror was removed"))
            outcome = await self._attempt(mirror, shares_source, params, slot)
        except (StoreFailure, NeedsOtherSlot):
            raise
        except Failure as failure:
            outcome = failed(failure)
        except Exception as error:
            log.exception("internal_error", mirror=mirror_id)
            return failed(internal_error(error))
        if mirror and outcome.problem and outcome.problem.code == Code.CREDENTIAL_PAUSED:
            return replace(outcome, retest_in=self._breakers.wait_for_trial(mirror))
        return outcome

    async def compare(self, mirror: Mirror, asked_at: float) -> inspect.Comparison:
        """Compare a mirror's source and target. Writes nothing, and queues nothing."""
        async with (
            self._breakers.permit(mirror, asked_at) as permit,
            self._sessions.for_comparison(mirror, asked_at) as session,
        ):
            await permit.admit(session.remote)
            repo, source = await self._sources.peek(mirror.repo)
            with self._environment.objects(repo, source.hash, False) as objects:
                try:
                    found = await self._compare(
                        replace(mirror, repo=repo), session, objects, source, permit
                    )
                except Failure as failure:
                    explained = before_login(failure, mirror)
                    permit.note_failure(explained.problem)
                    raise explained from None
            permit.note_success()
            return found

    async def _compare(
        self,
        mirror: Mirror,
        session: TargetSession,
        objects: Objects,
        source: Snapshot,
        permit: LoginPermit,
    ) -> inspect.Comparison:
        if mirror.options.encrypt:
            return await self._encrypted.compare(mirror, session, objects, source)
        now, timeout = self._environment.clock(), self._settings().stall_timeout
        is_held = await self._db.run(site_hold.is_on, now)
        clock = self._queue.steady_clock
        return await inspect.compare(
            mirror,
            session,
            objects,
            source,
            now,
            clock,
            timeout,
            is_site_held=is_held,
            note_login=permit.note_success,
        )

    async def _attempt(
        self, mirror: Mirror, shares_source: bool, params: AttemptParams, slot: Slot
    ) -> Outcome:
        thorough_since = params.thorough_since
        async with self._breakers.permit(
            mirror,
            thorough_since if params.asked else None,
            expects_connection=self._pool.has_idle_login(mirror),
        ) as permit:
            tracked = self._sources.tracked(mirror.repo)
            since = trio.current_time() - _FRESH_ENOUGH
            if thorough_since is not None:
                since = max(since, thorough_since)
            source = await self._sources.read(
                tracked, since, for_mirror=mirror.id, thorough=thorough_since is not None
            )
            if thorough_since is not None:
                await self._source_files.refresh(tracked.repo)
            async with self._sessions.use(mirror) as session:
                await permit.admit(session.remote)
                with self._environment.objects(tracked.repo, source.hash, shares_source) as objects:
                    inputs = AttemptInputs(mirror, source, objects, session, permit, slot, params)
                    kind = self._encrypted if mirror.options.encrypt else self._plain
                    outcome = await kind.run(inputs)
                if outcome.coverage and not outcome.credential_refused:
                    await self._sessions.finish_rotation(mirror, session)
            permit.note_outcome(outcome, mirror.options.api_credential)
        if outcome.credential_refused:
            self._pool.note_refused(mirror)
        return outcome
