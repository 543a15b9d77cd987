"""Mirrors as they are shown: what the database says, and what only the running daemon knows."""

from mirrord.control.messages import MirrorView
from mirrord.daemon.engine.scheduler import Scheduler
from mirrord.daemon.engine.watcher import Watcher
from mirrord.store import mirrors, views
from mirrord.store.database import Database


class MirrorStatus:
    def __init__(self, db: Database, scheduler: Scheduler, watcher: Watcher) -> None:
        self._db = db
        self._scheduler = scheduler
        self._watcher = watcher

    async def mirrors(self, mirror_ids: list[int]) -> list[MirrorView]:
        scheduler = self._scheduler
        found = await self._db.run(views.mirrors, mirror_ids, scheduler.clock())
        present = views.timestamp(scheduler.clock())
        for view in found:
            trouble = scheduler.unrecorded.get(view.id) or self._watcher.unrecorded.get(view.repo)
            if trouble and view.enabled:
                view.state, view.error = "retrying", trouble
            elif view.id in scheduler.running and view.state != "synced":
                view.state, view.progress = "running", scheduler.running[view.id]
            elif view.next_attempt_at and view.next_attempt_at <= present:
                view.waiting_for = scheduler.waiting_for(view.id)
        return found

    async def all_mirrors(self) -> list[MirrorView]:
        return await self.mirrors(list(await self._db.run(mirrors.select, None)))
