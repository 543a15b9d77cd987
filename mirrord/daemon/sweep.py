"""Timed work: finds sources that changed or vanished unreported, audits targets, and probes hosts
that are down.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import msgspec
import trio

from mirrord.config import Settings
from mirrord.daemon.admin.mirrors import MirrorService
from mirrord.daemon.admin.rule_reconciler import RuleReconciler
from mirrord.daemon.engine.connection_cache import KEEP_SECONDS
from mirrord.daemon.engine.scheduler import Scheduler
from mirrord.daemon.engine.watcher import TrackedRepo, Watcher
from mirrord.daemon.logs import logging_failures
from mirrord.errors import Failure
from mirrord.repo import blocking
from mirrord.repo.locate import find_moved
from mirrord.repo.stat_cache import is_unchanged
from mirrord.store import outages, queue, repositories
from mirrord.store.database import Database

_BATCH = 250
_READERS = 4
_AUDIT_TICKS = 200
_RULES_WAIT = 3.0


class Sweep:
    def __init__(
        self,
        db: Database,
        watcher: Watcher,
        scheduler: Scheduler,
        rules: RuleReconciler,
        service: MirrorService,
    ) -> None:
        self._db = db
        self._rules = rules
        self._watcher = watcher
        self._scheduler = scheduler
        self._service = service
        self._reloaded = trio.Event()
        # What the first sweep finds may have been pushed while no daemon listened.
        self._check = watcher.check
        self._last_began = trio.current_time()

    def apply(self, settings: Settings) -> None:
        self._settings = settings
        self._reloaded.set()
        self._reloaded = trio.Event()

    async def sweep_forever(self) -> None:
        async with trio.open_nursery() as nursery:
            applied = None
            while True:
                # The rules go first, so that a moved repository is not reported as missing. They
                # may take long, as with RSA keys to make, so the sweep waits only for a moment.
                if applied is None or applied.is_set():
                    nursery.start_soon(self._apply_rules, applied := trio.Event())
                with trio.move_on_after(_RULES_WAIT):
                    await applied.wait()
                with logging_failures():
                    await self.sweep()
                await self._sleep(lambda: self._settings.sweep_interval)

    async def _apply_rules(self, done: trio.Event) -> None:
        with logging_failures():
            await self._rules.apply()
        done.set()

    async def audit_forever(self) -> None:
        def tick() -> float:
            return max(0.1, self._settings.audit_interval / _AUDIT_TICKS or math.inf)

        await self._repeat([self.audit], tick)

    async def probe_forever(self) -> None:
        while True:
            await self._sleep(lambda: self._settings.outage_probe)
            with logging_failures():
                self._scheduler.wake(await self._db.run(outages.probe, self._scheduler.clock()))

    async def audit(self) -> None:
        if interval := self._settings.audit_interval:
            due = await self._db.run(queue.due_for_audit, self._scheduler.clock(), interval)
            self._scheduler.wake(due, thorough=True)

    async def sweep(self) -> None:
        everything = list(self._watcher.repos.values())
        elapsed, self._last_began = trio.current_time() - self._last_began, trio.current_time()
        # Only the time between two sightings counts towards the grace period.
        were_missing = [tracked for tracked in everything if tracked.missing]
        moved: dict[bytes, bytes] = {}
        for start in range(0, len(everything), _BATCH):
            await self._sweep_batch(everything[start : start + _BATCH], moved)
        self._watcher.moved, self._check = moved, self._watcher.check_unprompted
        if missing := [tracked.source.repo.id for tracked in were_missing if tracked.missing]:
            grace = self._settings.missing_grace
            gone = await self._db.run(repositories.count_absence, missing, elapsed, grace)
            if gone:
                await self._service.remove_orphans(gone)
        await self._db.wipe_removed_secrets(new=False)

    async def _sweep_batch(self, batch: Sequence[TrackedRepo], moved: dict[bytes, bytes]) -> None:
        def stat_all() -> list[TrackedRepo]:
            moved.update(find_moved(w.source.repo.path for w in batch if not w.source.stalled))
            return [
                w
                for w in batch
                if w.source.stalled or not is_unchanged(w.source.repo.path, w.stamp)
            ]

        for tracked in batch:
            tracked.free_memory(unused_since=trio.current_time() - KEEP_SECONDS)
        doubtful = batch
        with suppress(Failure):  # a disk hangs; reading each repository shows whose
            doubtful = await blocking.on_own_thread(stat_all)
        remaining = iter(doubtful)

        async def read_some() -> None:
            for tracked in remaining:
                await self._check(tracked)
                if tracked.recent is None:  # no news, so no push is likely to follow
                    tracked.free_memory(unused_since=trio.current_time() - KEEP_SECONDS)

        async with trio.open_nursery() as readers:
            for _ in range(min(_READERS, len(doubtful))):
                readers.start_soon(read_some)
        # So that the next start-up need not read these.
        if unsaved := [tracked for tracked in batch if tracked.stamp and not tracked.stamp_saved]:
            stamps = {
                w.source.repo.id: (w.digest, msgspec.msgpack.encode(w.stamp)) for w in unsaved
            }
            for tracked in unsaved:
                tracked.stamp_saved = True
            await self._db.run_unsynced(repositories.save_stamps, stamps)

    async def _repeat(
        self, chores: Sequence[Callable[[], Awaitable[object]]], interval: Callable[[], float]
    ) -> None:
        while True:
            for chore in chores:
                with logging_failures():
                    await chore()
            await self._sleep(interval)

    async def _sleep(self, interval: Callable[[], float]) -> None:
        """A reload that changes the interval takes effect at once."""
        began = trio.current_time()
        while trio.current_time() < (due := began + interval()):
            with trio.move_on_at(due):
                await self._reloaded.wait()
