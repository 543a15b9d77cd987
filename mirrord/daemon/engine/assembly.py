"""Puts the engine together. Work flows through it in one direction:

    notifications, sweep  ->  sources  ->  queue  ->  scheduler  ->  runner  ->  recorder

The recorder may queue other mirrors, such as those that an outage had stopped. `Sources` also
writes each source's journal, and the keeper keeps what the changes there have dropped.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import trio

from mirrord.daemon.engine.connection_pool import ConnectionPool
from mirrord.daemon.engine.encrypted_sync import EncryptedSync
from mirrord.daemon.engine.environment import CurrentSettings, Environment
from mirrord.daemon.engine.file_changes import FileChanges
from mirrord.daemon.engine.forge_access import ForgeAccess
from mirrord.daemon.engine.limits import ConcurrencyLimits
from mirrord.daemon.engine.login_breaker import LoginBreakers, LoginPermit
from mirrord.daemon.engine.logins import Logins
from mirrord.daemon.engine.plain_sync import PlainSync
from mirrord.daemon.engine.preparer import Preparer
from mirrord.daemon.engine.recorder import AttemptListener, Recorder
from mirrord.daemon.engine.runner import Runner
from mirrord.daemon.engine.scheduler import Scheduler
from mirrord.daemon.engine.settings_snapshots import SettingsSnapshots
from mirrord.daemon.engine.source_files import SourceFileRecords
from mirrord.daemon.engine.target_sessions import TargetSessions
from mirrord.daemon.history.background import DueReviews
from mirrord.daemon.history.keeper import Keeper
from mirrord.daemon.retrying import retrying
from mirrord.daemon.sources.notifications import Notifications
from mirrord.daemon.sources.reader import Sources
from mirrord.daemon.sources.sweep import Sweep
from mirrord.daemon.sync_queue import SyncQueue
from mirrord.errors import Failure
from mirrord.model.fixes import Addressee
from mirrord.model.mirror import Mirror
from mirrord.policy.net.url import parse_url
from mirrord.store.database import Database
from mirrord.sync.bandwidth import Bandwidth
from mirrord.sync.inspect import Comparison
from mirrord.sync.login_errors import before_login
from mirrord.sync.slot import SlotKind
from mirrord.transport.remote import Remote
from mirrord.vault import Vault


class Engine:
    def __init__(
        self,
        db: Database,
        vault: Vault,
        settings: CurrentSettings,
        environment: Environment,
        nursery: trio.Nursery,
        listeners: Sequence[AttemptListener],
        max_cached_connections: int,
    ) -> None:
        self.clock = environment.clock
        self.open_objects = environment.objects
        self._new_remote = environment.remote
        self.queue = queue = SyncQueue(db, environment.clock)
        due = DueReviews()
        self.sources = sources = Sources(db, queue, environment.source, nursery, self._read_soon)
        sources.listen(lambda read: due.note_change(read.path) if read.is_journaled else None)
        self.notifications = Notifications(db, sources, nursery)
        self.keeper = Keeper(
            db, settings, environment.clock, environment.objects, sources.peek, due, nursery
        )
        self.source_files = SourceFileRecords(db, vault, sources, environment.clock)
        self.file_changes = FileChanges(db, queue, sources)
        self.sweep = Sweep(db, sources, self.notifications)
        self.logins = logins = Logins(db, vault, settings)
        self.pool = pool = ConnectionPool(environment, settings, max_cached_connections)
        self.sessions = TargetSessions(db, logins, pool, self.clock, max_cached_connections)
        self.forges = ForgeAccess(environment, logins)
        self.breakers = LoginBreakers(settings)
        self.bandwidth = Bandwidth(lambda: settings().bandwidth_limit.rate_at(self.clock()))
        self._limits = limits = ConcurrencyLimits(settings, self.bandwidth)
        self.settings_snapshots = saved = SettingsSnapshots(db, vault, settings, queue)
        self._runner = runner = Runner(
            db,
            settings,
            environment,
            queue,
            sources,
            self.sessions,
            pool,
            self.breakers,
            self.source_files,
            PlainSync(db, settings, queue, sources, self.keeper, self.forges),
            EncryptedSync(db, settings, queue, sources, self.keeper, self.forges, logins, saved),
        )
        recorder = Recorder(queue, settings, listeners)
        self.scheduler = Scheduler(db, queue, settings, limits, runner.attempt, recorder, nursery)
        self.preparer = Preparer(
            db, queue, self.scheduler, limits, self.breakers, self.sessions, pool, recorder, nursery
        )
        self._nursery = nursery

    def _read_soon(self, path: bytes) -> None:
        self.notifications.notify(path)

    async def start(self) -> None:
        """Resume the work that was queued at the last stop. Start `sources` before this."""
        self._nursery.start_soon(retrying, self.sessions.expire_forever)
        self._nursery.start_soon(retrying, self.pool.expire_forever)
        self._nursery.start_soon(retrying, self.keeper.run_forever)
        await self.scheduler.start()
        self._nursery.start_soon(retrying, self.settings_snapshots.run_forever)

    async def compare(self, mirror: Mirror, asked_at: float) -> Comparison:
        """Compare a mirror's source and target, within the concurrency limits. Changes nothing."""
        if mirror.options.encrypt:
            await self.logins.identity_of(mirror)  # without it, no further snapshot can be sent
        async with self._limits.slot(parse_url(mirror.url), SlotKind.LONG):
            return await self._runner.compare(mirror, asked_at)

    @asynccontextmanager
    async def reading_target(self, mirror: Mirror) -> AsyncIterator[tuple[Remote, LoginPermit]]:
        """Yield a connection to a target, within the concurrency limits and the login breaker.

        A Failure from the block is explained for this mirror.
        """
        asked_at = trio.current_time()
        async with (
            self._limits.slot(parse_url(mirror.url), SlotKind.LONG),
            self.breakers.permit(
                mirror, asked_at, expects_connection=self.pool.has_idle_login(mirror)
            ) as permit,
        ):
            login = await self.logins.login_of(mirror)
            remote = self.pool.open(mirror, login, self.logins.commands)
            async with self.pool.borrow(remote):
                await permit.admit(remote)
                with _explaining_failures(mirror, permit):
                    yield remote, permit

    @asynccontextmanager
    async def reading_target_apart(
        self, mirror: Mirror, asked_at: float | None
    ) -> AsyncIterator[tuple[Remote, LoginPermit]]:
        """As `reading_target`, but it holds no slot, connection or turn that a sync may need."""
        async with self.breakers.permit(mirror, asked_at) as permit:
            pass
        remote = self._new_remote(mirror, await self.logins.login_of(mirror), self.logins.commands)
        try:
            with _explaining_failures(mirror, permit):
                yield remote, permit
        finally:
            with trio.CancelScope(shield=True):
                await remote.aclose()


@contextmanager
def _explaining_failures(mirror: Mirror, permit: LoginPermit) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        problem = before_login(failure, mirror).problem
        permit.note_failure(problem)
        explained = Failure(problem.code, problem.message, problem.hint_parts)
        raise explained.address_to(Addressee.of(mirror)) from None
