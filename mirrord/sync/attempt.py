"""One attempt: read the target, plan and send a round, until a reading leaves nothing to send.

So the verdict always comes from the target's own list of refs, never from its report alone. A
reading that is behind an acknowledged push is repeated.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Protocol

import trio
from msgspec.structs import replace

from mirrord.errors import HOST_TROUBLE, LOGIN_REFUSED, CredentialRefused, Failure, StoreFailure
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.push import MAX_COMMANDS
from mirrord.model.codes import Code, Fault
from mirrord.model.ledger import Entry
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Outcome
from mirrord.model.refs import Snapshot, Step
from mirrord.policy.push import push_size
from mirrord.policy.refs import holds, ledger, open_updates, summary
from mirrord.policy.refs.inputs import PlanInputs
from mirrord.policy.refs.plan import Plan
from mirrord.policy.refs.scope import OWN_NAMESPACE
from mirrord.repo.objects.reader import Objects
from mirrord.sync.concurrency import compute
from mirrord.sync.context import AttemptParams
from mirrord.sync.ledger_writer import LedgerWriter
from mirrord.sync.lfs import LfsUploads
from mirrord.sync.planning import Planner, TargetSession
from mirrord.sync.push.chunks import ChunkedPusher
from mirrord.sync.push.refs import COSTLY_BYTES, RefPusher
from mirrord.sync.push.request import PackSender
from mirrord.sync.push.tracker import PushTracker
from mirrord.sync.slot import Slot
from mirrord.sync.visibility import VisibilityCheck

# The longest honest attempt takes five: default branch, the rest with rescues, an alias found,
# drops, and creations that waited for them. The others are for races and for pacing.
MAX_ROUNDS = 10
# After these, a push from memory is followed by a reading: it may only need a new connection, or
# the redirect that a reading follows. After the others, asking again would be hammering.
_MAY_BE_STALE = (
    Code.CONNECTION_LOST,
    Code.TARGET_ERROR,
    Code.TARGET_NOT_FOUND,
    Code.BAD_RESPONSE,
)
_TARGETS_FAULT = (*_MAY_BE_STALE, Code.TARGET_UNAVAILABLE, Code.TIMEOUT, Code.ACCESS_DENIED)
# Between readings of a target that lags: the first pause, which doubles, and the longest.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# For this long after a push, a reading that has gone back is taken to be from a slower replica.
_REPLICAS_MAY_DIFFER = 20.0


class DaemonServices(Protocol):
    """What the daemon does for an attempt."""

    async def record(self, entry: Entry) -> None: ...

    async def note_login(self, host_key: str | None, *, worked: bool) -> None: ...

    async def reread_source(self) -> Snapshot: ...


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
        now, refusals = params.now, session.ledger.notes.refusals
        standing = {
            name: r for name, r in refusals.items() if abs(now - r.at) < params.retest_after
        }
        self._mirror = mirror
        self._session = session
        self._daemon = daemon
        self._slot = slot
        self._params = params
        self._logged_in = False
        # The refs about which the last reading proves nothing; None until the attempt knows.
        self._unsettled: dict[bytes, Fault] | None = None
        self._planner = Planner(session, objects, mirror, now)
        self._visibility = VisibilityCheck(
            self._planner, session, params.audited_at, asked=params.asked
        )
        self._writer = writer = LedgerWriter(session.ledger, daemon.record)
        self._tracker = PushTracker(session.ledger, params)
        self._lfs = LfsUploads(
            session.remote, objects, writer, slot, params, enabled=mirror.options.lfs
        )
        sender = PackSender(session, objects, self._lfs, slot, self._tracker)
        self._chunks = ChunkedPusher(mirror, session.remote, objects, sender, writer, slot, params)
        self._pusher = RefPusher(session, self._chunks, slot, now, standing)

    async def run(self, source: Snapshot) -> Outcome:
        rereading = self._params.rereading
        try:
            outcome = await self._converge(source)
        except StoreFailure:
            raise
        except Failure as failure:
            outcome = failed(failure if self._logged_in else before_login(failure, self._mirror))
            # Retries and probes tell of a target that is down; a rereading need not.
            silent = rereading and not (self._logged_in or failure.retry_after)
            outcome = replace(outcome, nothing_new=silent and not outcome.credential_refused)
            await self._note_failed_upload(failure)
        finally:
            await self._session.remote.rest()
            await self._writer.record(self._tracker.added_to(Entry()))
        changes = tuple(map(summary.describe, self._pusher.accepted))
        broke_off = outcome.coverage is None or (
            outcome.problem and outcome.problem.code == Code.LFS_FAILED
        )
        progressed = bool(
            self._chunks.gained_ground or (broke_off and (self._progress or self._lfs.uploaded))
        )
        # Logins that are refused must not be repeated.
        reread_in = self._tracker.next_rereading(self._unsettled)
        return replace(
            outcome,
            changes=changes,
            bytes_sent=self._slot.bytes_sent,
            progressed=progressed,
            reread_in=None if outcome.credential_refused else reread_in,
        )

    async def _note_failed_upload(self, failure: Failure) -> None:
        """Pushes and probes must not repeat a large upload that the target keeps failing."""
        if self._slot.bytes_sent >= COSTLY_BYTES:
            if failure.problem.code in _TARGETS_FAULT and not self._progress + self._lfs.uploaded:
                self._pusher.reject_last_push(failure.problem)
                await self._writer.note(refusals=self._pusher.lasting_rejections)
        elif not self._logged_in and failure.problem.code in HOST_TROUBLE:
            # The target is down, so an earlier failure of that kind said nothing about the upload.
            earlier = self._writer.notes.refusals.items()
            kept = {name: r for name, r in earlier if r.code not in HOST_TROUBLE}
            await self._writer.note(refusals=kept)

    @property
    def _progress(self) -> int:
        """Rises with each step, and each full batch of refs, that arrives."""
        return self._chunks.chunks_arrived + len(self._pusher.accepted) // MAX_COMMANDS

    async def _converge(self, source: Snapshot) -> Outcome:
        await self._note_source(source)
        await self._chunks.begin()
        await self._lfs.begin()
        if remembered := self._recall_target(source):
            try:
                await self._take_shortcut(source, remembered)
            except Failure as failure:
                if failure.retry_after or failure.problem.code not in _MAY_BE_STALE:
                    raise
        before: PlanInputs | None = None
        for rounds in itertools.count():
            earlier, confirmed = self._tracker.open, self._session.ledger.confirmed
            seen = await self._read_caught_up()
            only_rereading = rounds == 0 and self._params.rereading
            landed = only_rereading and open_updates.has_landed_since(earlier, seen.refs, confirmed)
            if before:
                await self._learn_symrefs(before, seen)
            seen, plan, inputs = await self._plan(source, seen)
            steps, before = plan.next_round(inputs), inputs
            if only_rereading and not landed:
                unsettled = await self._find_unsettled(inputs)
                if unsettled or any(step.verdict != "ignore" for step in plan.steps):
                    self._unsettled = open_updates.unsettled(self._tracker.open, inputs.target)
                    return Outcome("error", nothing_new=True)
            if not steps or rounds >= MAX_ROUNDS + 2 * self._progress:
                break
            if not self._slot.may_push:
                await self._session.remote.rest()
                await self._slot.wait_for_pace()
                source = await self._reread_source()
                continue
            if corrected := await self._doubt_source(steps, source):
                source = corrected
                continue
            await self._announce(steps, inputs)
            try:
                await self._pusher.send(steps, seen, inputs)
            finally:
                await self._writer.note(refusals=self._pusher.lasting_rejections)
        return await self._conclude(plan, inputs, seen)

    async def _learn_symrefs(self, before: PlanInputs, seen: Advertisement) -> None:
        symrefs = self._session.symrefs
        followers = symrefs.learn_from_round(self._pusher.accepted, before, seen.refs)
        if not before.reveals_symrefs:
            # Their new values are mirrord's own work, and need no rescue.
            sent = {(name, seen.refs[name]): before.now for name in followers if name in seen.refs}
            notes = replace(self._writer.notes, symrefs=symrefs.known)
            await self._writer.record(Entry(sent={**sent}, notes=notes))

    async def _note_source(self, source: Snapshot) -> None:
        """Before the target is asked anything, so that an outage cannot delay an adoption."""
        if await self._planner.is_same_source(source):
            known = self._planner.known_visibility(source)
            await self._writer.note(folder=source.folder, visibility=known)

    async def _reread_source(self) -> Snapshot:
        source = await self._daemon.reread_source()
        await self._note_source(source)
        return source

    async def _plan(
        self, source: Snapshot, seen: Advertisement
    ) -> tuple[Advertisement, Plan, PlanInputs]:
        """Plan from this reading, or a later one if it is in doubt, and record what it shows."""
        tracker, since_push = self._tracker, self._params.clock() - self._session.ledger.pushed_at
        doubt_ends = trio.current_time() + _REPLICAS_MAY_DIFFER - abs(since_push)
        while True:
            if await self._visibility.ask_if_due(source, seen.refs):
                await self._writer.note(visibility=self._planner.visibility)
            plan, inputs = await self._planner.plan(
                source, seen.refs, self._pusher.refused, self._lagging_refs()
            )
            entry = await compute(
                len(source.refs) + len(seen.refs), ledger.after_reading, plan, inputs
            )
            if trio.current_time() >= doubt_ends or not ledger.has_gone_back(
                entry, inputs, tracker.pushed
            ):
                await self._writer.record(tracker.added_to(self._lfs.invalidate_check(entry)))
                return seen, plan, inputs
            await self._pause(_LONGEST_PAUSE / 2)
            seen = await self._read_caught_up()

    def _lagging_refs(self) -> dict[bytes, Fault]:
        """Their updates are not sent again before a retry is due."""
        due = not self._params.retest_after
        return {
            update.name: open_updates.LAGGING
            for update, sent in self._tracker.open.items()
            if sent.acknowledged and (not due or update.name in self._tracker.pushed)
        }

    async def _announce(self, steps: Sequence[Step], inputs: PlanInputs) -> None:
        sending = self._tracker.announce(step.update for step in steps if step.verdict == "send")
        await self._writer.record(replace(ledger.before_sending(steps, inputs), open=sending))

    async def _conclude(self, plan: Plan, inputs: PlanInputs, seen: Advertisement) -> Outcome:
        unsettled = await self._find_unsettled(inputs)
        stuck = await self._chunks.tidy(plan, seen, inputs.source)
        await self._check_lfs(inputs)
        if not seen.refs and not plan.steps:
            await self._check_target_exists()
        await self._remember_target(seen)
        size, self._unsettled = len(inputs.source.refs) + len(seen.refs), unsettled
        outcome = await compute(
            size, summary.summarise, plan, inputs, self._mirror, stuck, unsettled
        )
        return replace(outcome, retest_in=_when_to_retest(plan, inputs))

    async def _find_unsettled(self, inputs: PlanInputs) -> dict[bytes, Fault]:
        """Of mirrord's own refs, only a temporary one with dropped history could do harm."""
        unsettled = open_updates.unsettled(self._tracker.open, inputs.target)
        steps = {
            update.name: update.new
            for update in self._tracker.open
            if update.new
            and update.name.startswith(push_size.TEMPORARY_REFS)
            and update.name in unsettled
        }
        harmful = (
            await self._chunks.not_behind(steps, set(inputs.source.refs.values())) if steps else ()
        )
        return {
            name: doubt
            for name, doubt in unsettled.items()
            if name in harmful or not name.startswith(OWN_NAMESPACE)
        }

    async def _check_target_exists(self) -> None:
        """A forge that creates on push lists no refs for a missing repository too."""
        try:
            await self._session.remote.check_exists()
        except Failure as failure:
            if failure.problem.code != Code.ACCESS_DENIED:
                raise

    async def _check_lfs(self, inputs: PlanInputs) -> None:
        dropped = any(
            u.old and (u.old, u.new) not in inputs.facts.forward for u in self._pusher.accepted
        )
        if not holds.holds_everything(inputs.ledger.notes.hold):
            await self._lfs.finish(inputs.scope.covers, history_dropped=dropped)

    def _recall_target(self, source: Snapshot) -> Advertisement | None:
        session, kept = self._session, self._session.ledger
        remembered, session.seen = session.seen, None
        if remembered is None and kept.notes.capabilities is not None:
            remembered = Advertisement(dict(kept.confirmed), set(), kept.notes.capabilities)
        needs_reading = kept.open or self._params.rereading or self._visibility.is_due(source)
        worthwhile = session.remote.stateless and session.answers_quickly and self._slot.may_push
        worthwhile = worthwhile and not needs_reading
        return remembered if worthwhile and remembered and remembered.hash == source.hash else None

    async def _remember_target(self, seen: Advertisement) -> None:
        session, kept = self._session, self._session.ledger
        session.seen = seen
        if session.remote.stateless:
            enough = await compute(len(seen.refs), ledger.can_stand_in, kept.confirmed, seen.refs)
            # Some servers put a new session id among them each time.
            offered = frozenset(c for c in seen.capabilities if not c.startswith(b"session-id="))
            await self._writer.note(capabilities=offered if enough else None)

    async def _take_shortcut(self, source: Snapshot, remembered: Advertisement) -> None:
        """Push by the last reading, if that can lose nothing even when the reading is stale."""
        notes = self._session.ledger.notes
        plan, inputs = await self._planner.plan(source, remembered.refs, self._pusher.refused)
        steps = [step for step in plan.next_round(inputs) if step.update.name not in notes.refusals]
        # A new ref would also land on a target that has been made again, as a public one.
        creates = any(step.action == "create" for step in steps)
        # With drops ahead, the holds must first judge the target as it is without the new refs.
        if (
            0 < len(steps) <= MAX_COMMANDS
            and notes.contacted
            and not any(s.drops and s.verdict in ("send", "rescue", "hold") for s in plan.steps)
            and not (creates and self._planner.needs_private_target(source, replaced=False))
        ):
            await self._announce(steps, inputs)
            await self._pusher.send_from_cache(steps, remembered)

    async def _read_caught_up(self) -> Advertisement:
        pause = _FIRST_PAUSE
        while True:
            seen = await self._read_target()
            self._tracker.note_reading(seen.refs)
            if not self._tracker.may_catch_up:
                return seen
            await self._pause(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _pause(self, seconds: float) -> None:
        await self._session.remote.rest()
        await trio.sleep(seconds)

    async def _read_target(self) -> Advertisement:
        if self._logged_in:
            return await self._planner.read_target()
        try:
            seen = await self._planner.read_target()
            self._logged_in = True
            return seen
        finally:
            # A login pins the host key, even if the repository then turns out to be missing.
            await self._daemon.note_login(self._session.remote.host_key, worked=self._logged_in)

    async def _doubt_source(self, steps: Sequence[Step], source: Snapshot) -> Snapshot | None:
        """A listing can miss a file that is being replaced, so a drop needs two that agree."""
        drops = [step.update for step in steps if step.drops]
        if not drops:
            return None
        again = await self._reread_source()
        agree = (again.damage, again.folder) == (source.damage, source.folder) and all(
            again.refs.get(u.name) == u.new for u in drops
        )
        return None if agree else again


def _when_to_retest(plan: Plan, inputs: PlanInputs) -> float | None:
    """A hold sets no timer, but what failed beside it must not wait for the next push."""
    if not plan.hold:
        return None
    left = [step for step in plan.steps if step.verdict == "leave"]
    passing = plan.next_round(inputs) or any(step.code == Code.REF_LOCKED for step in left)
    return 0 if passing else math.inf if left else None


def failed(failure: Failure) -> Outcome:
    return Outcome(
        "error",
        failure.problem,
        retry_after=failure.retry_after,
        credential_refused=isinstance(failure, CredentialRefused),
    )


def before_login(failure: Failure, mirror: Mirror) -> Failure:
    """A new deploy key's refusal is the expected next step, not a fault."""
    code, message = failure.problem.code, failure.problem.message
    if mirror.credential and mirror.auth == "token" and code in LOGIN_REFUSED:
        renewal = f"mirrorctl credential set {mirror.credential} --token-file FILE"
        how = (
            "put it into its rule's token_file, and reload"
            if "@" in mirror.credential
            else f"`{renewal}`"
        )
        return CredentialRefused(code, message, f"Give a valid token: {how}.")
    if mirror.rule and code == Code.HOST_KEY_MISMATCH:
        hint = (
            "Someone may be in between. If the target's operator confirms the new key, "
            f"make it the host_key of rule {mirror.rule}, and reload."
        )
        return Failure(code, message, hint)
    if mirror.auth != "ssh" or mirror.credential_worked or code != Code.AUTH_FAILED:
        return failure
    return CredentialRefused(
        Code.DEPLOY_KEY_PENDING,
        f"waiting for the deploy key to be added to the target ({message})",
        "Give the key write access there (`mirrorctl show <id>` prints it), "
        "then run `mirrorctl sync <id> --wait`.",
    )
