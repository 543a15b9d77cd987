"""Answers the requests on the socket, and passes those for administrators to admin_requests.py.

A request reaches a mirror only through `permissions`, which hides other users' mirrors.
"""

import itertools
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import trio

from mirrord import tally
from mirrord.control import messages as m
from mirrord.daemon.admin import permissions
from mirrord.daemon.admin.holds import step_view
from mirrord.daemon.admin.permissions import Peer
from mirrord.daemon.api import restore_test_requests
from mirrord.daemon.api.admin_requests import AdminRequests
from mirrord.daemon.api.status import Status
from mirrord.daemon.engine.assembly import Engine
from mirrord.daemon.engine.scheduler import SyncWaiter
from mirrord.daemon.restore_tests.runner import RestoreTests
from mirrord.daemon.services import AdminServices
from mirrord.daemon.wakeups import Wakeup
from mirrord.errors import DatabaseDamaged, ExpectedError, Failure, NotFound
from mirrord.model.codes import Code
from mirrord.model.fixes import Addressee
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Problem
from mirrord.store import views
from mirrord.store.database import Database
from mirrord.sync import inspect

# Enough to hide a distant target's round trips. More would only delay the syncs meanwhile.
_COMPARISONS_AT_ONCE = 24
# A large site answers other requests before its rules are in force.
_NEED_THE_RULES = (m.Move, m.Rules, m.ListRuleTargets, m.DescribeUnknown, m.PreviewDraft)


class MirrorRequests:
    def __init__(
        self,
        db: Database,
        engine: Engine,
        admin: AdminServices,
        status: Status,
        for_admins: AdminRequests,
        restore_tests: RestoreTests,
        news: Wakeup,
    ) -> None:
        self._db = db
        self._engine = engine
        self._admin = admin
        self._status = status
        self._for_admins = for_admins
        self._restore_tests = restore_tests
        self._news = news

    async def answer(self, peer: Peer, request: m.Request) -> object:
        try:
            return await self._answer(peer, request)
        except DatabaseDamaged:
            self._news.set()
            raise

    async def _answer(self, peer: Peer, request: m.Request) -> object:
        admin, status = self._admin, self._status
        if isinstance(request, _NEED_THE_RULES):
            await admin.rules.in_force.wait()
        match request:
            case m.Notify():
                self._engine.notifications.notify(request.repo, by_hook=request.by_hook)
                return None
            case m.Add():
                mirror_id = await admin.mirrors.add(peer, request.repo, request.changes)
                return await self._view(mirror_id)
            case m.Set():
                await admin.mirrors.change(peer, request.mirror, request.changes)
                return await self._view(request.mirror)
            case m.Enable():
                await admin.mirrors.enable(peer, request.mirror, request.enabled)
                return await self._view(request.mirror)
            case m.EnableMany():
                await admin.rules.in_force.wait()
                in_force = {rule.name for rule in admin.rules.rules}
                changed = await admin.mirrors.enable_many(
                    peer, request.selection, request.enabled, in_force
                )
                return await status.mirrors(changed)
            case m.Remove():
                await admin.mirrors.remove(peer, request.mirror)
                return None
            case m.Status():
                return await status.mirrors(await self._select(peer, request.selection))
            case m.Log():
                await permissions.select(self._db, peer, request.mirror)
                return await self._db.run(views.attempts, request.mirror)
            case m.Sync():
                return await self._sync(await self._select(peer, request.selection), request)
            case m.Compare():
                return await self._compare(peer, request.selection)
            case m.VerifyRestore(selection=selection):
                chosen = await self._select(peer, selection)
                # The new tests replace what earlier ones have found.
                compare = partial(self._compare, peer, selection, with_damage=False)
                return await restore_test_requests.conversation(
                    self._db, self._restore_tests, peer, selection, chosen, compare
                )
            case m.Approve():
                return await admin.holds.approve(peer, request)
            case m.ApproveMany():
                return await admin.holds.approve_many(peer, request)
            case m.HeldPlans():
                return await admin.holds.plans(await self._select(peer, request.selection))
            case m.Rescued():
                if request.drop:
                    return await admin.rescued_refs.drop(peer, request.mirror)
                return await admin.rescued_refs.show(peer, request.mirror)
            case m.Move():
                moved = await admin.moves.move(peer, request.old, request.new, admin.rules.url_by)
                await admin.rules.apply()
                return await status.mirrors(moved)
            case m.History():
                return await admin.history.show(peer, request)
            case m.Drops():
                return await admin.history.drops(peer, request)
            case m.Forget():
                return await admin.history.forget(peer, request.source)
            case m.DescribeLatest():
                return await admin.restoring.describe_latest(peer, request)
            case m.ListRuleTargets():
                return await admin.rule_targets.list(peer, request.rule)
            case m.DescribeUnknown():
                return await admin.rule_targets.describe(peer, request.target)
            case m.DescribePast():
                return await admin.restoring.describe_past(peer, request)
            case m.ReadKept():
                return await admin.restoring.open_kept(peer, request)
            case m.Fetch():
                return await admin.restoring.fetch(peer, request.mirror)
            case m.FetchLfs():
                return await admin.restoring.fetch_lfs(peer, request)
            case m.OpenSnapshots():
                return await admin.restoring.open_snapshots(peer, request.mirror)
            case m.Restored():
                return await admin.restoring.adopt(peer, request)
            case m.IsHeard():
                return status.is_heard() or not peer.is_admin
            case m.Concerns():
                return await status.concerns(thorough=request.check_key) if peer.is_admin else []
            case _:
                permissions.require_admin(peer, "do this")
                return await self._for_admins.answer(request)

    async def _select(self, peer: Peer, selection: m.Selection) -> list[int]:
        """As `permissions.select`. A source that has left a link behind is found by either path."""
        known_path = self._engine.sources.known_path
        if isinstance(selection, bytes) and known_path(selection) != selection:
            with suppress(NotFound):
                return await permissions.select(self._db, peer, known_path(selection))
        return await permissions.select(self._db, peer, selection)

    async def _view(self, mirror_id: int) -> m.MirrorView:
        for view in await self._status.mirrors([mirror_id]):
            return view
        raise permissions.not_found(mirror_id)

    async def _sync(self, mirror_ids: list[int], request: m.Sync) -> list[m.SyncView]:
        waiters = await self._engine.scheduler.request(mirror_ids)
        if not waiters and isinstance(request.selection, int | bytes):
            hint = f"Run `mirrorctl enable {mirror_ids[0]}`."
            raise Failure(Code.DISABLED, f"mirror {mirror_ids[0]} is disabled", hint)
        if request.wait:
            await _wait_for_all(waiters.values())
        found = await self._status.mirrors(list(waiters))
        if request.wait and len(found) < len(waiters):
            raise permissions.not_found(min(waiters.keys() - {view.id for view in found}))
        return [m.SyncView(v, waiters[v.id].attempt if request.wait else None) for v in found]

    async def _compare(
        self, peer: Peer, selection: m.Selection, *, with_damage: bool = True
    ) -> list[m.PlanView]:
        chosen = await self._select(peer, selection)
        remaining, done = iter(chosen), itertools.count(1)
        plans: list[m.PlanView] = []
        asked_at = trio.current_time()

        async def compare_some() -> None:
            for mirror_id in remaining:
                url, addressee = "", Addressee(mirror_id)
                try:
                    mirror = await permissions.fetch(self._db, peer, mirror_id)
                    if mirror.active or selection == mirror_id:
                        url, addressee = mirror.url, Addressee.of(mirror)
                        found = await self._engine.compare(mirror, asked_at)
                        damage = await self._db.run(views.damage, mirror_id) if with_damage else ()
                        plans.append(_compared(mirror, found, damage))
                except ExpectedError as failure:
                    problem = failure.problem.addressed(addressee)
                    plans.append(m.PlanView(mirror_id, url, None, (), problem))
                note_done(next(done))

        with tally.counting(len(chosen), "mirrors compared") as note_done:
            async with trio.open_nursery() as workers:
                for _ in range(_COMPARISONS_AT_ONCE):
                    workers.start_soon(compare_some)
        return sorted(plans, key=lambda plan: plan.id)


async def _wait_for_all(waiters: Collection[SyncWaiter]) -> None:
    """The attempts end in any order, so they are counted at intervals."""
    left = waiters
    with tally.counting(len(waiters), "mirrors done") as note_done:
        while left := [waiter for waiter in left if not waiter.done.is_set()]:
            note_done(len(waiters) - len(left))
            with trio.move_on_after(tally.INTERVAL):
                for waiter in left:
                    await waiter.done.wait()


def _compared(mirror: Mirror, found: inspect.Comparison, damage: tuple[Problem, ...]) -> m.PlanView:
    """`damage` is what restore tests have found. Equal refs do not disprove it."""
    problem, addressee = found.outcome.problem, Addressee.of(mirror)
    # Steps that are simply still to be sent need no explanation.
    problem = None if problem and problem.code == Code.TARGET_BUSY else problem
    return m.PlanView(
        mirror.id,
        mirror.url,
        found.outcome.result == "synced" and not damage,
        tuple(map(step_view, found.plan.steps)),
        problem.addressed(addressee) if problem else next(iter(damage), None),
        source_public=found.source_public,
        target_public=found.target_public,
        default_branch=found.default_branch and found.default_branch.addressed(addressee),
    )
