"""One attempt: read the target, plan and send a round, until a reading leaves nothing to send.

So the verdict always comes from the target's own list of refs, never from its report alone.
"""

import math
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from mirrord.errors import CredentialRefused, Failure, StoreFailure
from mirrord.gitwire.advertisement import Advertisement
from mirrord.model import Entry, Mirror, Outcome, Snapshot, Step
from mirrord.policy import ledger, report
from mirrord.policy.plan import Plan
from mirrord.policy.situation import Situation
from mirrord.repo.objects import Objects
from mirrord.sync.delivery import Delivery
from mirrord.sync.effort import compute
from mirrord.sync.seat import Seat
from mirrord.sync.survey import Link, Survey

# The longest honest attempt takes five: default branch, the rest with rescues, an alias found,
# drops, and creations that waited for them. The others are for races and for pacing.
MAX_ROUNDS = 10
# After these, a push from memory is followed by a reading: it may only need a new connection, or
# the redirect that a reading follows. After the others, asking again would be hammering.
_MAY_BE_STALE = ("connection_lost", "target_error", "target_not_found", "bad_response")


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
        now: float,
        patience: float,
    ) -> None:
        """A refusal is not tested again until it is `patience` seconds old."""
        refusals = link.ledger.notes.refusals
        standing = {name: r for name, r in refusals.items() if abs(now - r.at) < patience}
        self._retest_in = {r: r.at + patience - now for r in standing.values()}
        self._mirror = mirror
        self._link = link
        self._around = around
        self._seat = seat
        self._logged_in = False
        self._survey = Survey(link, objects, mirror.options, now)
        self._delivery = Delivery(link, objects, seat, now, standing)

    async def run(self, source: Snapshot) -> Outcome:
        try:
            outcome = await self._converge(source)
        except StoreFailure:
            raise
        except Failure as failure:
            outcome = failed(failure if self._logged_in else before_login(failure, self._mirror))
        finally:
            await self._link.remote.rest()
        changes = tuple(map(report.describe, self._delivery.accepted))
        return replace(outcome, changes=changes, bytes_sent=self._delivery.courier.bytes_sent)

    async def _converge(self, source: Snapshot) -> Outcome:
        if remembered := self._recall_target():
            try:
                await self._take_shortcut(source, remembered)
            except Failure as failure:
                if failure.retry_after or failure.problem.code not in _MAY_BE_STALE:
                    raise
        for rounds_left in range(MAX_ROUNDS, -1, -1):
            seen = await self._read_target()
            plan, at = await self._survey.plan(source, seen.refs, self._delivery.refused)
            size = len(source.refs) + len(seen.refs)
            await self._record(await compute(size, ledger.after_reading, plan, at))
            steps = plan.next_round(at)
            if not steps or not rounds_left:
                break
            if not self._seat.may_push:
                await self._link.remote.rest()
                await self._seat.wait_for_pace()
                source = await self._around.reread_source()
                continue
            if corrected := await self._doubt_source(steps, source):
                source = corrected
                continue
            await self._record(ledger.before_sending(steps, at))
            await self._delivery.send(steps, seen)
            refusals = self._delivery.lasting_refusals
            await self._record(Entry(notes=replace(self._link.ledger.notes, refusals=refusals)))
        await self._remember_target(seen)
        outcome = await compute(size, report.summarise, plan, at, self._mirror)
        return replace(outcome, retest_in=self._when_to_retest(plan, at))

    def _when_to_retest(self, plan: Plan, at: Situation) -> float | None:
        left = [step for step in plan.steps if step.verdict == "leave"]
        if plan.hold:
            # A hold sets no timer, but what failed beside it must not wait for the next push.
            passing = plan.next_round(at) or any(step.code == "ref_locked" for step in left)
            return 0 if passing else math.inf if left else None
        # If all that is left was skipped as refused, its retry has been neither used nor put off.
        refusals = [at.refused.get(step.update.name) for step in left]
        waits = [self._retest_in[r] for r in refusals if r in self._retest_in]
        skipped = waits and len(waits) == len(left) and not plan.next_round(at)
        return min(waits) if skipped else None

    def _recall_target(self) -> Advertisement | None:
        link, kept = self._link, self._link.ledger
        remembered, link.seen = link.seen, None
        if remembered is None and kept.notes.capabilities is not None:
            remembered = Advertisement(dict(kept.confirmed), set(), kept.notes.capabilities)
        return remembered if link.remote.stateless and link.brisk and self._seat.may_push else None

    async def _remember_target(self, seen: Advertisement) -> None:
        link, kept = self._link, self._link.ledger
        link.seen = seen
        if link.remote.stateless:
            enough = await compute(len(seen.refs), ledger.can_stand_in, kept.confirmed, seen.refs)
            # Some servers put a new session id among them each time.
            offered = frozenset(c for c in seen.capabilities if not c.startswith(b"session-id="))
            await self._record(
                Entry(notes=replace(kept.notes, capabilities=offered if enough else None))
            )

    async def _take_shortcut(self, source: Snapshot, remembered: Advertisement) -> None:
        """Push by the last reading, if that can lose nothing even when the reading is stale."""
        notes = self._link.ledger.notes
        plan, at = await self._survey.plan(source, remembered.refs, self._delivery.refused)
        steps = [step for step in plan.next_round(at) if step.update.name not in notes.refusals]
        # With drops ahead, the holds must first judge the target as it is without the new refs.
        if (
            steps
            and notes.contacted
            and not any(s.drops and s.verdict in ("send", "rescue", "hold") for s in plan.steps)
        ):
            await self._record(ledger.before_sending(steps, at))
            await self._delivery.try_unseen(steps, remembered)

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
        again = await self._around.reread_source()
        agree = again.damage == source.damage and all(
            again.refs.get(u.name) == u.new for u in drops
        )
        return None if agree else again

    async def _record(self, entry: Entry) -> None:
        kept = self._link.ledger
        if entry.notes == kept.notes:
            entry = replace(entry, notes=None)
        if entry != Entry():
            await self._around.record(entry)
            kept.apply(entry)


def failed(failure: Failure) -> Outcome:
    return Outcome(
        "error",
        failure.problem,
        retry_after=failure.retry_after,
        credential_refused=isinstance(failure, CredentialRefused),
    )


def before_login(failure: Failure, mirror: Mirror) -> Failure:
    """A new deploy key's refusal is the expected next step, not a fault."""
    if (
        mirror.auth != "ssh"
        or mirror.credential_worked
        or not isinstance(failure, CredentialRefused)
    ):
        return failure
    return CredentialRefused(
        "deploy_key_pending",
        f"waiting for the deploy key to be added to the target ({failure.problem.message})",
        "Give the key write access there (`mirrorctl show <id>` prints it), "
        "then run `mirrorctl sync <id> --wait`.",
    )
