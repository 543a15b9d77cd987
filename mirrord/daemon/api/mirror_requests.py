"""Answers requests. Each names its mirrors through `access`, which is the only check there is."""

import hashlib
from contextlib import suppress

import msgspec
import structlog
import trio

from mirrord.control import messages as m
from mirrord.daemon.admin import permissions
from mirrord.daemon.admin.edits import Edit, Edits
from mirrord.daemon.admin.mirrors import MirrorService
from mirrord.daemon.admin.moves import Moves
from mirrord.daemon.admin.permissions import Peer
from mirrord.daemon.admin.rule_reconciler import RuleReconciler
from mirrord.daemon.api.admin_requests import AdminRequests
from mirrord.daemon.api.status import MirrorStatus
from mirrord.daemon.engine.connection_cache import ConnectionCache
from mirrord.daemon.engine.runner import Runner
from mirrord.daemon.engine.scheduler import Scheduler
from mirrord.daemon.engine.watcher import Watcher
from mirrord.errors import Failure, NotFound
from mirrord.model.codes import Code
from mirrord.model.ledger import Entry, Hold
from mirrord.model.mirror import Mirror
from mirrord.model.refs import Step
from mirrord.policy.refs import ledger, summary
from mirrord.store import ledgers, queue, views
from mirrord.store.database import Database
from mirrord.sync import inspect
from mirrord.text import readable

log = structlog.get_logger()

_COMPARISONS_AT_ONCE = 8


class MirrorRequests:
    def __init__(
        self,
        db: Database,
        scheduler: Scheduler,
        watcher: Watcher,
        connections: ConnectionCache,
        runner: Runner,
        edits: Edits,
        service: MirrorService,
        moves: Moves,
        status: MirrorStatus,
        rules: RuleReconciler,
        admin: AdminRequests,
    ) -> None:
        self._views = status.mirrors
        self._rules = rules
        self._admin = admin
        self._db = db
        self._scheduler = scheduler
        self._watcher = watcher
        self._connections = connections
        self._runner = runner
        self._edits = edits
        self._service = service
        self._moves = moves

    async def answer(self, peer: Peer, request: m.Request) -> object:
        db, service = self._db, self._service
        match request:
            case m.Notify():
                self._watcher.notify(request.repo, by_hook=request.by_hook)
                return None
            case m.Add():
                return await self._view(await service.add(peer, request.repo, request.changes))
            case m.Set():
                await service.change(peer, request.mirror, request.changes)
                return await self._view(request.mirror)
            case m.Enable():
                await service.enable(peer, request.mirror, request.enabled)
                return await self._view(request.mirror)
            case m.Remove():
                await service.remove(peer, request.mirror)
                return None
            case m.Status():
                return await self._views(await self._select(peer, request.selection))
            case m.Log():
                await permissions.select(db, peer, request.mirror)
                return await db.run(views.attempts, request.mirror)
            case m.Sync():
                return await self._sync(await self._select(peer, request.selection), request)
            case m.Compare():
                return await self._compare(peer, request.selection)
            case m.Approve():
                return await self._approve(peer, request)
            case m.Rescued():
                return await self._rescued(
                    await permissions.fetch(db, peer, request.mirror), request.drop, peer
                )
            case m.Move():
                moved = await self._moves.move(peer, request.old, request.new, self._rules.url_by)
                await self._rules.apply()
                return await self._views(moved)
            case m.Concerns():
                return (
                    await self._admin.concerns(thorough=request.check_key) if peer.is_admin else []
                )
            case _:
                permissions.require_admin(peer, "do this")
                return await self._admin.answer(request)

    async def _select(self, peer: Peer, selection: m.Selection) -> list[int]:
        if isinstance(selection, bytes) and selection in self._watcher.moved:
            with suppress(NotFound):
                return await permissions.select(self._db, peer, self._watcher.moved[selection])
        return await permissions.select(self._db, peer, selection)

    async def _view(self, mirror_id: int) -> m.MirrorView:
        for view in await self._views([mirror_id]):
            return view
        raise permissions.not_found(mirror_id)

    async def _sync(self, mirror_ids: list[int], request: m.Sync) -> list[m.SyncView]:
        waiters = await self._scheduler.request(mirror_ids)
        if not waiters and request.selection is not None:
            hint = f"Run `mirrorctl enable {mirror_ids[0]}`."
            raise Failure(Code.DISABLED, f"mirror {mirror_ids[0]} is disabled", hint)
        for waiter in waiters.values() if request.wait else ():
            await waiter.done.wait()
        found = await self._views(list(waiters))
        if request.wait and len(found) < len(waiters):
            raise permissions.not_found(min(waiters.keys() - {view.id for view in found}))
        return [
            m.SyncView(view, waiters[view.id].attempt if request.wait else None) for view in found
        ]

    async def _compare(self, peer: Peer, selection: m.Selection) -> list[m.PlanView]:
        remaining = iter(await self._select(peer, selection))
        plans: list[m.PlanView] = []
        asked_at = trio.current_time()

        async def compare_some() -> None:
            for mirror_id in remaining:
                url = ""
                try:
                    mirror = await permissions.fetch(self._db, peer, mirror_id)
                    if mirror.active or selection == mirror_id:
                        url = mirror.url
                        plans.append(
                            _compared(mirror, await self._runner.compare(mirror, asked_at))
                        )
                except Failure as failure:
                    problem = views.addressed(failure.problem, mirror_id)
                    plans.append(m.PlanView(mirror_id, url, None, (), problem))

        async with trio.open_nursery() as workers:
            for _ in range(_COMPARISONS_AT_ONCE):
                workers.start_soon(compare_some)
        return sorted(plans, key=lambda plan: plan.id)

    async def _approve(self, peer: Peer, request: m.Approve) -> m.PlanView:
        mirror = await permissions.fetch(self._db, peer, request.mirror)
        if request.digest is None:
            return _held_plan(mirror, (await self._db.run(ledgers.load_notes, mirror.id)).hold)

        def approve(edit: Edit) -> m.PlanView:
            mirror = permissions.load_to_change(edit.db, peer, request.mirror)
            notes = ledgers.load_notes(edit.db, mirror.id)
            plan = _held_plan(mirror, notes.hold)
            if plan.digest != request.digest:
                raise Failure(
                    Code.PLAN_CHANGED,
                    "what is held has changed since it was shown, so nothing was approved",
                    f"Run `mirrorctl approve {mirror.id}` again.",
                )
            edit.record(mirror, Entry(notes=ledger.approving(notes, rescue=request.rescue)))
            return plan

        plan = await self._edits.commit(approve)
        log.info("hold_approved", mirror=mirror.id, refs=len(plan.steps), uid=peer.uid)
        return plan

    async def _rescued(self, mirror: Mirror, drop: bool, peer: Peer) -> list[m.RescuedView]:
        async def ask(mirror: Mirror) -> list[m.RescuedView]:
            async with self._connections.using(mirror, temporary=True) as session:
                copies = await inspect.list_rescued(
                    session.remote, drop=drop, contacted=session.ledger.notes.contacted
                )
            return [
                m.RescuedView(
                    readable(c.ref), readable(c.original), c.value.decode(), views.timestamp(c.at)
                )
                for c in copies
            ]

        if not drop:
            return await ask(mirror)
        await self._db.run(permissions.load_to_change, peer, mirror.id)
        async with self._edits.exclusive(mirror.id):
            dropped = await ask(await self._db.run(permissions.load_to_change, peer, mirror.id))
            queued = await self._db.run(queue.request, [mirror.id], self._scheduler.clock())
            self._scheduler.wake(queued, thorough=True)
        log.info("rescued_refs_dropped", mirror=mirror.id, refs=len(dropped), uid=peer.uid)
        return dropped


def _compared(mirror: Mirror, found: inspect.Comparison) -> m.PlanView:
    problem = found.outcome.problem
    # Steps that are simply still to be sent need no explanation.
    problem = None if problem and problem.code == Code.TARGET_BUSY else problem
    return m.PlanView(
        mirror.id,
        mirror.url,
        found.outcome.result == "synced",
        tuple(map(_step_view, found.plan.steps)),
        views.addressed(problem, mirror.id),
        source_public=found.source_public,
        target_public=found.target_public,
    )


def _held_plan(mirror: Mirror, hold: Hold | None) -> m.PlanView:
    if hold is None:
        raise Failure(Code.NOT_HELD, f"mirror {mirror.id} has nothing that waits for approval")
    problem = views.addressed(summary.explain_hold(hold, mirror), mirror.id)
    losses = [step for step in hold.steps if step.drops]
    digest = hashlib.sha256(
        msgspec.msgpack.encode((mirror.url, hold.codes, hold.folder, sorted(hold.causes), losses))
    ).hexdigest()
    return m.PlanView(
        mirror.id, mirror.url, False, tuple(map(_step_view, hold.steps)), problem, digest
    )


def _step_view(step: Step) -> m.StepView:
    change = summary.describe(step.update)
    return m.StepView(change.ref, step.action, step.verdict, step.reason, change.old, change.new)
