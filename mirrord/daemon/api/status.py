"""The status of the mirrors and the daemon, from the database and the running engine."""

from mirrord.control.health import Health, judge
from mirrord.control.messages import MirrorView
from mirrord.daemon.alerts.review import Alerts
from mirrord.daemon.engine.assembly import Engine
from mirrord.daemon.heartbeat import Heartbeat
from mirrord.daemon.services import AdminServices
from mirrord.daemon.sources.watch.service import Watching
from mirrord.errors import Failure, StoreFailure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.policy.refs.site_hold import PROBLEM as SITE_HELD
from mirrord.store import mirrors, queue, site_hold, views
from mirrord.store.database import Database
from mirrord.text import count, readable


class Status:
    def __init__(
        self,
        db: Database,
        engine: Engine,
        admin: AdminServices,
        alerts: Alerts,
        watching: Watching,
        heartbeat: Heartbeat,
    ) -> None:
        self._watching = watching
        self._db = db
        self._engine = engine
        self._admin = admin
        self._alerts = alerts
        self._heartbeat = heartbeat

    async def mirrors(self, mirror_ids: list[int]) -> list[MirrorView]:
        scheduler, clock = self._engine.scheduler, self._engine.clock
        found = await self._db.read_in_batches(
            views.mirrors, mirror_ids, clock(), self._watching.covers
        )
        present = views.timestamp(clock())
        unrecorded_changes = {
            readable(path): problem for path, problem in self._engine.sources.unrecorded.items()
        }
        for view in found:
            problem = scheduler.unrecorded.get(view.id) or unrecorded_changes.get(view.repo)
            if problem and view.enabled:
                view.state, view.error = "retrying", problem
            elif view.id in scheduler.running and view.state != "synced":
                view.state, view.progress = "running", scheduler.running[view.id]
            elif view.next_attempt_at and view.next_attempt_at <= present:
                view.waiting_for = scheduler.waiting_for(view.id)
        return found

    async def all_mirrors(self) -> list[MirrorView]:
        return await self.mirrors(list(await self._db.run(mirrors.select, None)))

    async def health(self) -> Health:
        """What `mirrorctl health` would tell an administrator."""
        try:
            return judge(
                await self.all_mirrors(), await self.concerns(), None, self._engine.clock()
            )
        except StoreFailure as failure:
            return judge([], [failure.problem], None, self._engine.clock())

    def is_heard(self) -> bool:
        return self._alerts.is_heard()

    async def summary_line(self) -> str:
        """One line for `systemctl status`. It returns only if event loop and database respond."""
        try:
            enabled, failing, queued = await self._db.run(queue.tally)
        except StoreFailure as failure:
            return failure.problem.message
        return (
            f"{count(enabled, 'mirror')}, {failing:,} failing; "
            f"{queued:,} queued, {len(self._engine.scheduler.running):,} running"
        )

    async def concerns(self, *, thorough: bool = False) -> list[Problem]:
        """The problems that belong to no single mirror.

        `thorough` also checks the secret key, the whole database, the heartbeat, and what is
        watched and recorded. It may raise DatabaseDamaged.
        """
        if thorough:
            await self._db.check()
        about_key = await self._key_concerns() if thorough else []
        stoppages = await self._db.run(self._alerts.stoppages)
        is_site_held = await self._db.run(site_hold.is_on, self._engine.clock())
        held = [SITE_HELD] if is_site_held else []
        refusals = (
            Problem(
                Code.RULE_REFUSED,
                f"rule {r.rule} cannot mirror {r.repo}: {r.reason}",
                "Fix that, or leave it out with the rule's `skip`. If a repository has moved, "
                "`mirrorctl move OLD NEW` moves its mirrors too.",
            )
            for r in self._admin.rules.refusals or ()
        )
        undelivered = [*self._alerts.undelivered(), self._heartbeat.problem if thorough else None]
        gaps = [*self._watching.gaps(), *await self._engine.source_files.gaps()] if thorough else []
        gaps += self._engine.settings_snapshots.gaps() if thorough else []
        others = filter(None, [await self._engine.keeper.shortage(), *undelivered])
        lasting = [*held, *stoppages.values(), *refusals, *others]
        return [*about_key, *lasting, *gaps]

    async def _key_concerns(self) -> list[Problem]:
        try:
            await self._admin.secret_key.check()
        except Failure as failure:
            return [failure.problem]
        if not (await self._admin.secret_key.state()).unfinished:
            return []
        return [
            Problem(
                Code.REKEY_UNFINISHED,
                "the daemon still runs on the secret key from before `mirrorctl rekey`",
                "Restart it with the new key. If no file holds that, run `mirrorctl rekey` again.",
            )
        ]
