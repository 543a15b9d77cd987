"""Shows what a held mirror would do, and records a person's approval of exactly that."""

import hashlib
from collections.abc import Sequence
from functools import partial

import msgspec
import structlog

from mirrord.control import messages as m
from mirrord.daemon.admin import permissions
from mirrord.daemon.admin.edits import Edit, Edits
from mirrord.daemon.admin.permissions import Peer
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.fixes import Addressee
from mirrord.model.ledger import Entry, Hold
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Problem
from mirrord.model.refs import Step
from mirrord.policy.refs import ledger, summary
from mirrord.policy.refs.site_hold import is_cause_of
from mirrord.store import ledgers, mirrors, site_hold
from mirrord.store.database import Connection, Database

log = structlog.get_logger()


class Holds:
    def __init__(self, db: Database, edits: Edits) -> None:
        self._db = db
        self._edits = edits

    async def approve(self, peer: Peer, request: m.Approve) -> m.PlanView:
        """Returns the held plan. It is approved only if the request names the plan's digest."""
        mirror = await permissions.fetch(self._db, peer, request.mirror)
        if request.digest is None:
            return _held_plan(mirror, (await self._db.run(ledgers.load_notes, mirror.id)).hold)

        plan = await self._edits.commit(
            partial(_approve, peer, mirror.id, request.digest, request.rescue)
        )
        _log_approval(plan, peer)
        return plan

    async def approve_many(self, peer: Peer, request: m.ApproveMany) -> list[Problem]:
        """One transaction. A plan that is refused does not stop the others."""
        for mirror_id, _ in () if peer.is_admin else request.plans:
            await permissions.select(self._db, peer, mirror_id)

        def write(edit: Edit) -> tuple[list[m.PlanView], list[Problem]]:
            approved, refusals = [], []
            for mirror_id, digest in request.plans:
                try:
                    approved.append(_approve(peer, mirror_id, digest, request.rescue, edit))
                except Failure as failure:
                    refusals.append(failure.problem)
            return approved, refusals

        approved, refusals = await self._edits.commit(write)
        for plan in approved:
            _log_approval(plan, peer)
        return refusals

    async def plans(self, mirror_ids: Sequence[int]) -> list[m.PlanView]:
        """The held plans of those of these mirrors that are enabled and have one."""

        def load(db: Connection, batch: Sequence[int]) -> list[m.PlanView]:
            return [
                _held_plan(mirror, hold)
                for mirror in mirrors.get_many(db, batch)
                if mirror.active and (hold := ledgers.load_notes(db, mirror.id).hold)
            ]

        return await self._db.read_in_batches(load, mirror_ids)

    async def of_site(self, request: m.SiteHold) -> m.SiteHoldView:
        """The plans that the site-wide hold has stopped. For administrators only."""

        def run(edit: Edit) -> tuple[bool, list[int]]:
            if request.end:
                site_hold.end_if_nothing_is_held(edit.db)
            return site_hold.is_on(edit.db, edit.now), site_hold.held_mirrors(edit.db)

        is_on, held = await self._edits.commit(run)
        return m.SiteHoldView(is_on, await self.plans(held))


def _approve(peer: Peer, mirror_id: int, digest: str, rescue: bool, edit: Edit) -> m.PlanView:
    """Returns the plan. If it raises a Failure, it has written nothing."""
    mirror = permissions.load_to_change(edit.db, peer, mirror_id)
    notes = ledgers.load_notes(edit.db, mirror.id)
    plan = _held_plan(mirror, notes.hold)
    if is_site_held := is_cause_of(notes.hold):
        permissions.require_admin(peer, "approve what the site-wide hold has stopped")
    if plan.digest != digest:
        raise Failure(
            Code.PLAN_CHANGED,
            f"what is held for mirror {mirror.id} has changed since it was shown, "
            "so it was not approved",
            f"Run `mirrorctl approve {mirror.id}` again.",
        )
    if notes.hold and notes.hold.code == Code.TARGET_VANISHED:
        # The ledger describes the target that has vanished, not the one that replaces it.
        ledgers.forget_target(edit.db, mirror)
        edit.record(mirror, Entry())
    else:
        edit.record(mirror, Entry(notes=ledger.approving(notes, rescue=rescue)))
    if is_site_held:
        site_hold.end_if_nothing_is_held(edit.db)
    return plan


def _log_approval(plan: m.PlanView, peer: Peer) -> None:
    log.info("hold_approved", mirror=plan.id, refs=len(plan.steps), uid=peer.uid)


def step_view(step: Step) -> m.StepView:
    change = summary.describe(step.update, step.action)
    return m.StepView(change.ref, step.action, step.verdict, step.reason, change.old, change.new)


def _held_plan(mirror: Mirror, hold: Hold | None) -> m.PlanView:
    if hold is None:
        raise Failure(Code.NOT_HELD, f"mirror {mirror.id} has nothing that waits for approval")
    problem = summary.explain_hold(hold, mirror).addressed(Addressee.of(mirror))
    if Code.WOULD_PUBLISH in hold.codes and mirror.options.keep_on_target:
        raise Failure(problem.code, f"no approval can lift this: {problem.message}", problem.hint)
    # The digest leaves out harmless steps, so that ordinary pushes do not outdate an approval.
    losses = [step for step in hold.steps if step.drops]
    at_stake = mirror.url, hold.codes, hold.directory_id, sorted(hold.causes), losses
    digest = hashlib.sha256(msgspec.msgpack.encode(at_stake)).hexdigest()
    steps = tuple(map(step_view, hold.steps))
    return m.PlanView(mirror.id, mirror.url, False, steps, problem, digest)
