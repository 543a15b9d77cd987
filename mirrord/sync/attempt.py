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

from mirrord.errors import LOGIN_REFUSED, CredentialRefused, Failure, StoreFailure
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.push import MAX_COMMANDS
from mirrord.model import Entry, Mirror, Outcome, Snapshot, Step
from mirrord.policy.push import push_size
from mirrord.policy.refs import holds, ledger, open_updates, summary
from mirrord.policy.refs.inputs import Situation
from mirrord.policy.refs.plan import Plan
from mirrord.policy.refs.scope import OWN_NAMESPACE
from mirrord.repo.objects.reader import Objects
from mirrord.sync.concurrency import compute
from mirrord.sync.context import Terms
from mirrord.sync.ledger_writer import Journal
from mirrord.sync.lfs import LfsUploads
from mirrord.sync.planning import Link, Survey
from mirrord.sync.push.chunks import Stairs
from mirrord.sync.push.refs import Delivery
from mirrord.sync.push.request import Courier
from mirrord.sync.push.tracker import PushTracker
from mirrord.sync.slot import Seat
from mirrord.sync.visibility import VisibilityCheck

# The longest honest attempt takes five: default branch, the rest with rescues, an alias found,
# drops, and creations that waited for them. The others are for races and for pacing.
MAX_ROUNDS = 10
# After these, a push from memory is followed by a reading: it may only need a new connection, or
# the redirect that a reading follows. After the others, asking again would be hammering.
_MAY_BE_STALE = ("connection_lost", "target_error", "target_not_found", "bad_response")
# Between readings of a target that lags: the first pause, which doubles, and the longest.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# For this long after a push, a reading that has gone back is doubted, and for how long it is.
_REPLICAS_MAY_DIFFER, _DOUBT_LASTS = 60.0, 3.0


class Surroundings(Protocol):
    """What the daemon does for an attempt."""

    async def record(self, entry: Entry) -> None: ...

    async def note_login(self, host_key: str | None, *, worked: bool) -> None: ...

    async def reread_source(self) -> Snapshot: ...


class Attempt:
    def __init__(
        self,
        mirror: Mirror,
        link: Link,
        objects: Objects,
        around: Surroundings,
        seat: Seat,
        terms: Terms,
    ) -> None:
        now, refusals = terms.now, link.ledger.notes.refusals
        standing = {name: r for name, r in refusals.items() if abs(now - r.at) < terms.patience}
        self._mirror = mirror
        self._link = link
        self._around = around
        self._seat = seat
        self._terms = terms
        self._logged_in = False
        # The refs about which the last reading proves nothing; None until the attempt knows.
        self._unsettled: dict[bytes, tuple[str, str]] | None = None
        self._survey = Survey(link, objects, mirror, now)
        self._visibility = VisibilityCheck(self._survey, link, terms.audited_at, asked=terms.asked)
        self._journal = journal = Journal(link.ledger, around.record)
        self._tracker = PushTracker(link.ledger, terms)
        self._lfs = LfsUploads(
            link.remote, objects, journal, seat, terms, enabled=mirror.options.lfs
        )
        courier = Courier(link, objects, self._lfs, seat, self._tracker)
        self._stairs = Stairs(mirror, link.remote, objects, courier, journal, seat, terms)
        self._delivery = Delivery(link, self._stairs, seat, now, standing)

    async def run(self, source: Snapshot) -> Outcome:
        rereading = self._terms.rereading
        try:
            outcome = await self._converge(source)
        except StoreFailure:
            raise
        except Failure as failure:
            outcome = failed(failure if self._logged_in else before_login(failure, self._mirror))
            # Retries and probes tell of a target that is down; a rereading need not.
            silent = rereading and not (self._logged_in or failure.retry_after)
            outcome = replace(outcome, nothing_new=silent and not outcome.credential_refused)
        finally:
            await self._link.remote.rest()
            await self._journal.record(Entry(open=self._tracker.changes()))
        changes = tuple(map(summary.describe, self._delivery.accepted))
        broke_off = outcome.coverage is None or (
            outcome.problem and outcome.problem.code == "lfs_failed"
        )
        progressed = bool(
            self._stairs.gained_ground or (broke_off and (self._headway or self._lfs.uploaded))
        )
        # Logins that are refused must not be repeated.
        reread_in = self._tracker.next_rereading(self._unsettled)
        return replace(
            outcome,
            changes=changes,
            bytes_sent=self._seat.bytes_sent,
            progressed=progressed,
            reread_in=None if outcome.credential_refused else reread_in,
        )

    @property
    def _headway(self) -> int:
        """Rises with each step, and each full batch of refs, that arrives."""
        return self._stairs.climbed + len(self._delivery.accepted) // MAX_COMMANDS

    async def _converge(self, source: Snapshot) -> Outcome:
        await self._note_source(source)
        await self._stairs.begin()
        await self._lfs.begin()
        if remembered := self._recall_target(source):
            try:
                await self._take_shortcut(source, remembered)
            except Failure as failure:
                if failure.retry_after or failure.problem.code not in _MAY_BE_STALE:
                    raise
        before: Situation | None = None
        for rounds in itertools.count():
            earlier, confirmed = self._tracker.open, self._link.ledger.confirmed
            seen = await self._read_caught_up()
            only_rereading = rounds == 0 and self._terms.rereading
            landed = only_rereading and open_updates.has_landed_since(earlier, seen.refs, confirmed)
            if before:
                self._link.aliases.learn_from_deletions(self._delivery.accepted, before, seen.refs)
            seen, plan, at = await self._plan(source, seen)
            steps, before = plan.next_round(at), at
            if only_rereading and not landed:
                unsettled = await self._find_unsettled(at)
                if unsettled or any(step.verdict != "ignore" for step in plan.steps):
                    self._unsettled = open_updates.unsettled(self._tracker.open, at.target)
                    return Outcome("error", nothing_new=True)
            if not steps or rounds >= MAX_ROUNDS + 2 * self._headway:
                break
            if not self._seat.may_push:
                await self._link.remote.rest()
                await self._seat.wait_for_pace()
                source = await self._reread_source()
                continue
            if corrected := await self._doubt_source(steps, source):
                source = corrected
                continue
            await self._announce(steps, at)
            try:
                await self._delivery.send(steps, seen, at)
            finally:
                await self._journal.note(refusals=self._delivery.lasting_refusals)
        return await self._conclude(plan, at, seen)

    async def _note_source(self, source: Snapshot) -> None:
        """Before the target is asked anything, so that an outage cannot delay an adoption."""
        if await self._survey.is_same_source(source):
            known = self._survey.known_visibility(source)
            await self._journal.note(folder=source.folder, visibility=known)

    async def _reread_source(self) -> Snapshot:
        source = await self._around.reread_source()
        await self._note_source(source)
        return source

    async def _plan(
        self, source: Snapshot, seen: Advertisement
    ) -> tuple[Advertisement, Plan, Situation]:
        """Plan from this reading, or a later one if it is in doubt, and record what it shows."""
        link, tracker, now = self._link, self._tracker, trio.current_time()
        doubt_ends = now + _DOUBT_LASTS * (now - link.pushed_at < _REPLICAS_MAY_DIFFER)
        while True:
            if await self._visibility.ask_if_due(source, seen.refs):
                await self._journal.note(visibility=self._survey.visibility)
            plan, at = await self._survey.plan(
                source, seen.refs, self._delivery.refused, self._lagging_refs()
            )
            entry = await compute(len(source.refs) + len(seen.refs), ledger.after_reading, plan, at)
            if trio.current_time() >= doubt_ends or not ledger.has_gone_back(
                entry, at, tracker.pushed
            ):
                await self._journal.record(replace(self._lfs.vet(entry), open=tracker.changes()))
                return seen, plan, at
            await self._pause(_LONGEST_PAUSE / 2)
            seen = await self._read_caught_up()

    def _lagging_refs(self) -> dict[bytes, tuple[str, str]]:
        """Their updates are not sent again before a retry is due."""
        due = not self._terms.patience
        return {
            update.name: open_updates.LAGGING
            for update, sent in self._tracker.open.items()
            if sent.acknowledged and (not due or update.name in self._tracker.pushed)
        }

    async def _announce(self, steps: Sequence[Step], at: Situation) -> None:
        sending = self._tracker.announce(step.update for step in steps if step.verdict == "send")
        await self._journal.record(replace(ledger.before_sending(steps, at), open=sending))

    async def _conclude(self, plan: Plan, at: Situation, seen: Advertisement) -> Outcome:
        unsettled = await self._find_unsettled(at)
        stuck = await self._stairs.tidy(plan, seen, at.source)
        await self._check_lfs(at)
        if not seen.refs and not plan.steps:
            await self._check_target_exists()
        await self._remember_target(seen)
        size, self._unsettled = len(at.source.refs) + len(seen.refs), unsettled
        outcome = await compute(size, summary.summarise, plan, at, self._mirror, stuck, unsettled)
        return replace(outcome, retest_in=_when_to_retest(plan, at))

    async def _find_unsettled(self, at: Situation) -> dict[bytes, tuple[str, str]]:
        """Of mirrord's own refs, only a temporary one with dropped history could do harm."""
        unsettled = open_updates.unsettled(self._tracker.open, at.target)
        steps = {
            update.name: update.new
            for update in self._tracker.open
            if update.new and update.name.startswith(push_size.STEPS) and update.name in unsettled
        }
        harmful = (
            await self._stairs.not_behind(steps, set(at.source.refs.values())) if steps else ()
        )
        return {
            name: doubt
            for name, doubt in unsettled.items()
            if name in harmful or not name.startswith(OWN_NAMESPACE)
        }

    async def _check_target_exists(self) -> None:
        """A forge that creates on push lists no refs for a missing repository too."""
        try:
            await self._link.remote.check_exists()
        except Failure as failure:
            if failure.problem.code != "access_denied":
                raise

    async def _check_lfs(self, at: Situation) -> None:
        dropped = any(
            u.old and (u.old, u.new) not in at.facts.forward for u in self._delivery.accepted
        )
        if not holds.holds_everything(at.ledger.notes.hold):
            await self._lfs.finish(at.scope.covers, history_dropped=dropped)

    def _recall_target(self, source: Snapshot) -> Advertisement | None:
        link, kept = self._link, self._link.ledger
        remembered, link.seen = link.seen, None
        if remembered is None and kept.notes.capabilities is not None:
            remembered = Advertisement(dict(kept.confirmed), set(), kept.notes.capabilities)
        needs_reading = kept.open or self._terms.rereading or self._visibility.is_due(source)
        worthwhile = link.remote.stateless and link.brisk and self._seat.may_push
        worthwhile = worthwhile and not needs_reading
        return remembered if worthwhile and remembered and remembered.hash == source.hash else None

    async def _remember_target(self, seen: Advertisement) -> None:
        link, kept = self._link, self._link.ledger
        link.seen = seen
        if link.remote.stateless:
            enough = await compute(len(seen.refs), ledger.can_stand_in, kept.confirmed, seen.refs)
            # Some servers put a new session id among them each time.
            offered = frozenset(c for c in seen.capabilities if not c.startswith(b"session-id="))
            await self._journal.note(capabilities=offered if enough else None)

    async def _take_shortcut(self, source: Snapshot, remembered: Advertisement) -> None:
        """Push by the last reading, if that can lose nothing even when the reading is stale."""
        notes = self._link.ledger.notes
        plan, at = await self._survey.plan(source, remembered.refs, self._delivery.refused)
        steps = [step for step in plan.next_round(at) if step.update.name not in notes.refusals]
        # A new ref would also land on a target that has been made again, as a public one.
        creates = any(step.action == "create" for step in steps)
        # With drops ahead, the holds must first judge the target as it is without the new refs.
        if (
            0 < len(steps) <= MAX_COMMANDS
            and notes.contacted
            and not any(s.drops and s.verdict in ("send", "rescue", "hold") for s in plan.steps)
            and not (creates and self._survey.needs_private_target(source, replaced=False))
        ):
            await self._announce(steps, at)
            await self._delivery.try_unseen(steps, remembered)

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
        await self._link.remote.rest()
        await trio.sleep(seconds)

    async def _read_target(self) -> Advertisement:
        if self._logged_in:
            return await self._survey.read_target()
        try:
            seen = await self._survey.read_target()
            self._logged_in = True
            return seen
        finally:
            # A login pins the host key, even if the repository then turns out to be missing.
            await self._around.note_login(self._link.remote.host_key, worked=self._logged_in)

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


def _when_to_retest(plan: Plan, at: Situation) -> float | None:
    """A hold sets no timer, but what failed beside it must not wait for the next push."""
    if not plan.hold:
        return None
    left = [step for step in plan.steps if step.verdict == "leave"]
    passing = plan.next_round(at) or any(step.code == "ref_locked" for step in left)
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
    if mirror.rule and code == "host_key_mismatch":
        hint = (
            "Someone may be in between. If the target's operator confirms the new key, "
            f"make it the host_key of rule {mirror.rule}, and reload."
        )
        return Failure(code, message, hint)
    if mirror.auth != "ssh" or mirror.credential_worked or code != "auth_failed":
        return failure
    return CredentialRefused(
        "deploy_key_pending",
        f"waiting for the deploy key to be added to the target ({message})",
        "Give the key write access there (`mirrorctl show <id>` prints it), "
        "then run `mirrorctl sync <id> --wait`.",
    )
