"""One attempt at a sync. Each round has four parts: read, plan, keep, send.

Rules:

1. The outcome comes from the last reading of the target, never from a push's report alone. So
   every push that the target accepts is followed by another round.
2. The rounds end when nothing is left to send, or at a limit that only real progress raises.
3. An update is written into the ledger before it is sent, so that after a crash mirrord still
   knows its own pushes.
4. The work that a round drops is kept before the round is sent, and after its reading is recorded.
5. A Failure ends the attempt and becomes its outcome. Only a StoreFailure is raised.
6. A rereading is an attempt that only checks whether an earlier push has landed. If the push has
   not landed and work is left, the rereading sends nothing and reports nothing new.

`readings.py` says when a reading is repeated. `cached_reading.py` may push before the first round.
After a failed restore test, `repair.py` takes the place of one round's steps.
"""

import math

from msgspec.structs import replace

from mirrord.concurrency import compute
from mirrord.errors import HOST_FAILURES, CredentialRefused, Failure
from mirrord.gitwire.advertisement import Advertisement
from mirrord.model.codes import Code, Fault
from mirrord.model.ledger import Entry
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Change, Outcome
from mirrord.model.refs import Snapshot, Step, action_of
from mirrord.policy.refs import holds, open_updates, summary
from mirrord.policy.refs.inputs import PlanInputs
from mirrord.policy.refs.plan import Plan
from mirrord.repo.objects.reader import Objects
from mirrord.sync.attempt_context import AttemptContext, DaemonServices
from mirrord.sync.cached_reading import MAY_BE_STALE, CachedReading
from mirrord.sync.keeping import keep_history
from mirrord.sync.ledger_writer import LedgerWriter
from mirrord.sync.lfs import LfsUploads
from mirrord.sync.login_errors import before_login
from mirrord.sync.params import AttemptParams
from mirrord.sync.planning import Planner
from mirrord.sync.push.chunks import ChunkedPusher
from mirrord.sync.push.own_refs import KeptRefs
from mirrord.sync.push.refs import COSTLY_BYTES, RefPusher
from mirrord.sync.push.request import PackSender
from mirrord.sync.push.temporary_refs import TemporaryRefs
from mirrord.sync.push.tracker import PushTracker
from mirrord.sync.readings import Readings
from mirrord.sync.repair import Repair
from mirrord.sync.session import TargetSession
from mirrord.sync.slot import Slot
from mirrord.sync.visibility import VisibilityCheck, Withheld

# A plan needs at most five rounds: the default branch, the other refs and copies, a retry after
# finding a symref, drops, and the creations that waited for them. The rest allow for races.
MAX_ROUNDS = 10
# The failures of a large upload that the target may have caused because of that upload.
_TARGETS_FAULT = (*MAY_BE_STALE, Code.TARGET_UNAVAILABLE, Code.TIMEOUT, Code.ACCESS_DENIED)


class Attempt:
    def __init__(
        self,
        mirror: Mirror,
        session: TargetSession,
        objects: Objects,
        daemon: DaemonServices,
        slot: Slot,
        params: AttemptParams,
    ) -> None:
        writer = LedgerWriter(session.ledger, daemon.record)
        tracker = PushTracker(session.ledger, params)
        context = AttemptContext(mirror, session, objects, daemon, slot, params, writer, tracker)
        visibility = VisibilityCheck(
            session, objects, mirror, params.audited_at, asked=params.asked
        )
        planner = Planner(session, objects, mirror, visibility, params.now)
        self._context = context
        self._planner = planner
        self._lfs = LfsUploads(context, visibility)
        sender = PackSender(context, self._lfs, visibility)
        self._temporary = TemporaryRefs(context, sender)
        self._kept = KeptRefs(context, sender)
        self._chunks = ChunkedPusher(context, sender, self._temporary)
        self._pusher = RefPusher(context, self._chunks, self._temporary)
        self._repair = Repair(context, self._chunks, self._temporary, self._lfs, visibility)
        self._readings = Readings(context, planner, visibility, self._lfs)
        self._cached = CachedReading(context, planner, visibility, self._pusher)
        # The refs about which the last reading proves nothing. None until the rounds have ended.
        self._unproven: dict[bytes, Fault] | None = None

    async def run(self, source: Snapshot) -> Outcome:
        """Bring the target up to date with this reading of the source, or with a later one."""
        context = self._context
        try:
            # This precedes any request, so that an outage cannot delay adopting a new directory.
            await self._readings.note_source(source)
            await self._chunks.store_limits()
            await self._lfs.begin()
            await self._cached.push(source)
            if self._planner.has_planned_drop:
                context.daemon.begin_keeping()
            if self._pusher.accepted:
                # The next mirror with this credential need not wait for the reading.
                await context.daemon.note_login(context.session.remote.host_key, worked=True)
            outcome = await self._run_rounds(source)
        except Failure as failure:
            outcome = self._outcome_of(failure)
            await self._note_failed_upload(failure)
        finally:
            # One push is often followed by another, so the receive-pack of the last reading is left
            # waiting for it.
            remote, has_reading = context.session.remote, context.session.cached_reading
            stays_prepared = self._pusher.accepted and has_reading and remote.is_prepared
            await (remote.prepare() if stays_prepared else remote.make_idle())
            await context.writer.record(context.tracker.added_to(Entry()))
        reread_in = context.tracker.next_rereading(self._unproven)
        return replace(
            outcome,
            changes=self._changes(),
            bytes_sent=context.slot.bytes_sent,
            way=self._cached.way,
            progressed=self._has_progressed(outcome),
            # A rereading would repeat the refused login.
            reread_in=None if outcome.credential_refused else reread_in,
        )

    async def _run_rounds(self, source: Snapshot) -> Outcome:
        readings, rejected = self._readings, self._pusher.rejected
        rounds = 0
        previous: PlanInputs | None = None
        while True:
            # Read the target.
            reading = await readings.read_target()
            if previous:
                await readings.learn_symrefs(self._pusher.accepted, previous, reading)
            is_still_waiting = not previous and self._is_still_waiting(reading)

            # Plan, and record the reading in the ledger.
            reading, plan, inputs = await readings.plan(source, reading, rejected)

            # Keep what the plan drops. If a drop cannot be kept, the next plan holds it.
            while await keep_history(self._context, self._planner, plan, inputs):
                reading, plan, inputs = await readings.plan(source, reading, rejected)

            # Send the next steps. If there are none, this reading gives the outcome.
            if is_still_waiting and await self._has_work_left(plan, inputs):
                self._unproven = open_updates.unproven(self._context.tracker.open, inputs.target)
                return Outcome("error", nothing_new=True)  # rule 6
            steps = plan.next_round(inputs)
            try:
                if await self._repair.send_if_due(plan, reading, inputs, self._pusher.limits.safe):
                    source = await readings.read_source()  # a repair can take long
                elif steps and rounds < MAX_ROUNDS + 2 * self._progress:
                    source = await self._send(steps, reading, inputs)
                elif not await self._delete_spent_refs(plan, reading):
                    return await self._conclude(plan, inputs, reading)
            except Withheld as withheld:
                # With no failure, the target is public, and the next plan holds the mirror.
                if withheld.failure:
                    raise withheld.failure from None
            rounds, previous = rounds + 1, inputs

    async def _send(
        self, steps: list[Step], reading: Advertisement, inputs: PlanInputs
    ) -> Snapshot:
        """Send the steps, unless they must be planned again. Returns the source to plan from."""
        if not self._context.slot.may_push:
            await self._context.wait_for_rate_limit()
            return await self._readings.read_source()
        if corrected := await self._readings.correct_source(steps, inputs.source):
            return corrected
        await self._pusher.send(steps, reading, inputs)
        return inputs.source

    async def _delete_spent_refs(self, plan: Plan, reading: Advertisement) -> bool:
        """Delete mirrord's own refs that are no longer needed. Returns whether to read again."""
        return await self._temporary.delete_spent(plan, reading) or await self._kept.expire(
            plan, reading
        )

    def _changes(self) -> tuple[Change, ...]:
        """The updates that the target has accepted. Drops come first, as the log is truncated."""
        forward = self._planner.facts.forward
        changes = [summary.describe(u, action_of(u, forward)) for u in self._pusher.accepted]
        return tuple(sorted(changes, key=lambda change: change.action not in ("rewind", "delete")))

    @property
    def _progress(self) -> int:
        """The number of chunks, and of full batches of refs, that have arrived."""
        batches = len(self._pusher.accepted) // self._pusher.limits.safe
        return self._temporary.chunks_arrived + batches

    def _is_still_waiting(self, reading: Advertisement) -> bool:
        """Whether this is a rereading that finds none of the open updates newly landed."""
        context = self._context
        return context.params.rereading and not context.tracker.has_earlier_landed(reading.refs)

    async def _has_work_left(self, plan: Plan, inputs: PlanInputs) -> bool:
        differs = any(step.verdict != "ignore" for step in plan.steps)
        return differs or bool(await self._temporary.unproven(inputs))

    async def _conclude(self, plan: Plan, inputs: PlanInputs, reading: Advertisement) -> Outcome:
        """Make the last checks, and turn the last reading into the outcome."""
        unproven = await self._temporary.unproven(inputs)
        stuck = [n for n in await self._temporary.stuck(inputs) if n not in unproven]
        await self._check_lfs(inputs)
        if not reading.refs and not plan.steps:
            await self._check_target_exists()
        await self._cached.store(reading)
        self._unproven = unproven
        size, mirror = len(inputs.source.refs) + len(reading.refs), self._context.mirror
        outcome = await compute(size, summary.summarise, plan, inputs, mirror, stuck, unproven)
        coverage = outcome.coverage and replace(
            outcome.coverage,
            refs_per_push=self._pusher.limits.shown,
            bytes_per_push=self._chunks.learned_limit,
        )
        return replace(outcome, coverage=coverage, retest_in=_when_to_retest(plan, inputs))

    async def _check_lfs(self, inputs: PlanInputs) -> None:
        dropped = any(
            u.old and (u.old, u.new) not in inputs.facts.forward for u in self._pusher.accepted
        )
        if not holds.holds_everything(inputs.ledger.notes.hold):
            await self._lfs.finish(inputs.scope.covers, history_dropped=dropped)

    async def _check_target_exists(self) -> None:
        """Tell an empty repository from a missing one. Some forges list no refs for both."""
        try:
            await self._context.session.remote.check_exists()
        except Failure as failure:
            if failure.problem.code != Code.ACCESS_DENIED:
                raise

    def _outcome_of(self, failure: Failure) -> Outcome:
        if self._readings.logged_in:
            return failed(failure)
        outcome = failed(before_login(failure, self._context.mirror))
        # Retries and probes report a target that is down, so a rereading need not.
        must_report = bool(failure.retry_after) or outcome.credential_refused
        return replace(outcome, nothing_new=self._context.params.rereading and not must_report)

    async def _note_failed_upload(self, failure: Failure) -> None:
        """Record a large upload that failed at the target, so that only a retry repeats it."""
        writer, code = self._context.writer, failure.problem.code
        if self._context.slot.bytes_sent >= COSTLY_BYTES:
            if code in _TARGETS_FAULT and not (self._progress or self._lfs.uploaded):
                await self._pusher.reject_last_push(failure.problem)
        elif not self._readings.logged_in and code in HOST_FAILURES:
            # The target is down, so earlier failures of that kind were not caused by the upload.
            earlier = writer.notes.rejections
            lasting = {name: r for name, r in earlier.items() if r.code not in HOST_FAILURES}
            await writer.note(rejections=lasting)

    def _has_progressed(self, outcome: Outcome) -> bool:
        """Whether the next attempt has less to upload. If so, this one uses up no retry."""
        lfs_failed = outcome.problem is not None and outcome.problem.code == Code.LFS_FAILED
        broke_off = outcome.coverage is None or lfs_failed
        delivered = bool(self._progress or self._lfs.uploaded)
        return self._temporary.leaves_progress or (broke_off and delivered)


def _when_to_retest(plan: Plan, inputs: PlanInputs) -> float | None:
    """Return `Outcome.retest_in`. A hold needs no retry, but other refs that failed do."""
    if not plan.hold:
        return None
    left = [step for step in plan.steps if step.verdict == "leave"]
    is_temporary = plan.hold.code == Code.HISTORY_NOT_KEPT or any(
        s.code == Code.REF_LOCKED for s in left
    )
    if is_temporary or plan.next_round(inputs):
        return 0
    return math.inf if left else None


def failed(failure: Failure) -> Outcome:
    """Return the outcome of an attempt that this failure has ended."""
    return Outcome(
        "error",
        failure.problem,
        retry_after=failure.retry_after,
        credential_refused=isinstance(failure, CredentialRefused),
    )
