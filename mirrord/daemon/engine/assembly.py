"""Puts the engine together. Work flows through it in one direction:

    watcher, sweep  ->  queue  ->  scheduler  ->  runner  ->  recorder

The recorder may queue other mirrors, such as those that an outage had stopped.
"""

from collections.abc import Sequence

import trio

from mirrord.daemon.engine.connection_cache import ConnectionCache
from mirrord.daemon.engine.environment import CurrentSettings, Environment
from mirrord.daemon.engine.limits import ConcurrencyLimits
from mirrord.daemon.engine.login_breaker import LoginBreakers
from mirrord.daemon.engine.recorder import AttemptListener, Recorder
from mirrord.daemon.engine.runner import Runner
from mirrord.daemon.engine.scheduler import Scheduler
from mirrord.daemon.engine.sweep import Sweep
from mirrord.daemon.engine.sync_queue import SyncQueue
from mirrord.daemon.engine.watcher import Watcher
from mirrord.model.mirror import Mirror
from mirrord.policy.net.url import parse_url
from mirrord.store.database import Database
from mirrord.sync.inspect import Comparison
from mirrord.sync.slot import SlotKind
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
        self.queue = queue = SyncQueue(db, environment.clock)
        self.watcher = watcher = Watcher(db, queue, environment.source, nursery)
        self.sweep = Sweep(db, watcher)
        self.connections = ConnectionCache(db, vault, settings, environment, max_cached_connections)
        self.breakers = LoginBreakers(settings)
        self._limits = limits = ConcurrencyLimits(settings)
        self._runner = runner = Runner(
            db, settings, environment, queue, watcher, self.connections, self.breakers
        )
        recorder = Recorder(queue, settings, listeners)
        self.scheduler = Scheduler(db, queue, settings, limits, runner.attempt, recorder, nursery)
        self._nursery = nursery

    async def start(self) -> None:
        """Resume the work that was queued at the last stop. Start the watcher before this."""
        self._nursery.start_soon(self.connections.expire_forever)
        await self.scheduler.start()

    async def compare(self, mirror: Mirror, asked_at: float) -> Comparison:
        """Compare a mirror's source and target, within the concurrency limits. Changes nothing."""
        async with self._limits.slot(parse_url(mirror.url), SlotKind.LONG):
            return await self._runner.compare(mirror, asked_at)
