"""Sends a round of steps, and finds out which refs the target will not take."""

import random
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from mirrord.errors import ConnectionLost, SourceDamaged
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.push import ReportReader
from mirrord.model import Refs, Refusal, Step, Update
from mirrord.policy import narrowing, rescue
from mirrord.repo.objects import Objects
from mirrord.sync.courier import Courier
from mirrord.sync.seat import Seat
from mirrord.sync.survey import Link

# Refusals that say nothing lasting about the target.
_FORGOTTEN = ("ref_locked", "source_damaged")
# When a push has more refused refs than this, each keeps only the end of the target's words.
_FEW, _SHORT_WORDS = 5, 200


class _PlanOutdated(Exception):
    """The target must be read again before anything more is sent."""


class Delivery:
    """Lasts for one attempt, so that its bounds hold across all of its rounds."""

    def __init__(
        self, link: Link, objects: Objects, seat: Seat, now: float, standing: dict[bytes, Refusal]
    ) -> None:
        self.refused = dict(standing)
        self.accepted: dict[Update, None] = {}
        self.courier = Courier(link, objects, seat)
        self._link = link
        self._seat = seat
        self._now = now
        self._words = ""
        self._extra_pushes = 0
        self._refused_bytes = 0
        self._unanswered: dict[Update, ConnectionLost] = {}
        self._steps: dict[Update, Step] = {}
        self._unseen_push: tuple[Sequence[Update], Refs, ReportReader] | None = None
        self._seen = Advertisement()
        self._haves: set[bytes] = set()

    @property
    def lasting_refusals(self) -> dict[bytes, Refusal]:
        earlier = self._link.ledger.notes.refusals
        lasting = {name: r for name, r in self.refused.items() if r.code not in _FORGOTTEN}
        arrived = {update.name for update in self.accepted}
        return {name: r for name, r in earlier.items() if name not in arrived} | lasting

    async def try_unseen(self, steps: Sequence[Step], remembered: Advertisement) -> None:
        """One push with no reading before it. What it does not deliver is planned again."""
        updates, haves = (
            [step.update for step in steps],
            {*remembered.refs.values(), *remembered.haves},
        )
        with suppress(SourceDamaged):
            report = await self.courier.push(updates, haves, remembered, unseen=True)
            refused = report.refusals()
            self.accepted.update(dict.fromkeys(u for u in updates if u.name not in refused))
            self._unseen_push = updates, remembered.refs, report

    async def send(self, steps: Sequence[Step], seen: Advertisement) -> None:
        self._seen = seen
        self._haves = {*seen.refs.values(), *seen.haves}
        self._steps = {
            rescue.saving(step.update, self._now) if step.verdict == "rescue" else step.update: step
            for step in steps
        }
        # Refs with a bad record travel apart, and last, so that they cannot delay the rest.
        fresh: list[Update] = []
        suspects: list[Update] = []
        culprits: list[Update] = []
        for update, step in self._steps.items():
            record = self._link.ledger.notes.refusals.get(step.update.name)
            if update in self._unanswered:
                raise self._unanswered[update]
            if update in self.accepted:
                self._refuse(update, "the target reported success, but does not show the change")
            elif update.new is None and b"delete-refs" not in seen.capabilities:
                self._refuse(update, "the target does not allow deletions")
            else:
                (fresh if not record else culprits if record.singled_out else suspects).append(
                    update
                )
        with suppress(_PlanOutdated):
            await self._narrow(fresh, depth_first=False)
            # In another order each time, so that bounded attempts get round to every ref.
            start = random.randrange(len(suspects) or 1)
            await self._narrow(suspects[start:] + suspects[:start], depth_first=True)
            doubtful = await self._try(culprits)
            for update in random.sample(doubtful, min(len(doubtful), narrowing.MAX_RETESTS)):
                await self._try([update])

    async def _narrow(self, updates: Sequence[Update], *, depth_first: bool) -> None:
        """Breadth first delivers the most refs soonest; depth first always settles some."""
        groups, accepted_before = deque([updates]), len(self.accepted)
        while groups:
            group = groups.pop() if depth_first else groups.popleft()
            doubtful = await self._try(group)
            fruitful = len(self.accepted) > accepted_before
            most = narrowing.MAX_EXTRA_PUSHES if fruitful else narrowing.MAX_FRUITLESS_PUSHES
            if (
                doubtful
                and self._extra_pushes < most
                and self._refused_bytes < narrowing.MAX_REFUSED_BYTES
            ):
                parts = (
                    narrowing.split(group, self._words)
                    if len(doubtful) == len(group)
                    else [doubtful]
                )
                self._extra_pushes += len(parts)
                groups.extend(parts)

    async def _try(self, group: Sequence[Update]) -> list[Update]:
        """Push it, and note each ref's fate. Returns those whose refusal may not be their own."""
        if not group:
            return []
        before, code = self.courier.bytes_sent, "ref_rejected"
        try:
            reasons, self._words = await self._push(group)
        except SourceDamaged as damage:
            code, self._words = "source_damaged", ""
            reasons = {update.name: damage.problem.message for update in group}
        doubtful = narrowing.in_doubt(group, reasons)
        if doubtful:
            self._refused_bytes += self.courier.bytes_sent - before
        words = self._words if len(reasons) <= _FEW else self._words[-_SHORT_WORDS:]
        unsure = set(doubtful)
        for update in group:
            if reason := reasons.get(update.name):
                said = f"{reason}: {words}" if words else reason
                self._refuse(update, said, code, singled_out=update not in unsure)
            else:
                self.refused.pop(self._steps[update].update.name, None)
                self.accepted[update] = None
                self._haves.update(filter(None, [update.new]))
        return doubtful

    async def _push(self, group: Sequence[Update]) -> tuple[dict[bytes, str], str]:
        """The reason for each refused ref, and the target's words."""
        aliases = self._link.aliases
        drops = [update for update in group if update.old and self._steps[update].drops]
        pushed = [*group, *aliases.tripwires(drops, group, self._seen.refs)]
        earlier, self._unseen_push = self._unseen_push, None
        try:
            if earlier and earlier[:2] == (pushed, self._seen.refs):
                report = earlier[2]  # the memory was right, so the target has answered this already
            elif not self._seat.may_push:
                raise _PlanOutdated
            else:
                report = await self.courier.push(pushed, self._haves, self._seen)
        except ConnectionLost as lost:
            self._unanswered.update(dict.fromkeys(group, lost))
            raise _PlanOutdated from None
        reasons = report.refusals()
        if reasons and aliases.learn_from(report.words, pushed):
            self.accepted.update(dict.fromkeys(u for u in group if u.name not in reasons))
            raise _PlanOutdated
        return reasons, report.words

    def _refuse(
        self, update: Update, reason: str, code: str = "ref_rejected", *, singled_out: bool = True
    ) -> None:
        step = self._steps[update]
        earlier = self._link.ledger.notes.refusals.get(step.update.name)
        singled_out = singled_out or bool(earlier and earlier.singled_out)
        if narrowing.is_passing(reason):
            code = "ref_locked"
        elif step.verdict == "rescue":
            code, reason = (
                "rescue_refused",
                f"it was changed on the target, and cannot be rescued: {reason}",
            )
        elif update.new is None and narrowing.protects_default_branch(reason):
            code = "default_branch"
        self.refused[step.update.name] = Refusal(step.update, code, reason, self._now, singled_out)
