"""Sends a round of steps, and finds out which refs the target will not take."""

import random
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from mirrord.errors import ConnectionLost, SourceDamaged
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.push import in_batches
from mirrord.model.codes import Code
from mirrord.model.ledger import Rejection
from mirrord.model.outcome import Problem
from mirrord.model.refs import Refs, Step, Update
from mirrord.policy.push import rejections
from mirrord.policy.refs import rescue
from mirrord.policy.refs.inputs import PlanInputs
from mirrord.sync.planning import TargetSession
from mirrord.sync.push.chunks import Answer, ChunkedPusher
from mirrord.sync.push.request import TargetObjects
from mirrord.sync.slot import Slot

# Refusals that say nothing lasting about the target.
_FORGOTTEN = (Code.REF_LOCKED, Code.SOURCE_DAMAGED)
# When a push has more refused refs than this, each keeps only the end of the target's words.
_FEW, _SHORT_WORDS = 5, 200
# From this size, a refused upload is not repeated before its retry is due.
COSTLY_BYTES = 2**20


class _PlanOutdated(Exception):
    """The target must be read again before anything more is sent."""


class RefPusher:
    """Lasts for one attempt, so that its bounds hold across all of its rounds."""

    def __init__(
        self,
        session: TargetSession,
        chunks: ChunkedPusher,
        slot: Slot,
        now: float,
        standing: dict[bytes, Rejection],
    ) -> None:
        self.refused = dict(standing)
        self.accepted: dict[Update, None] = {}
        self._chunks = chunks
        self._session = session
        self._slot = slot
        self._now = now
        self._words = ""
        self._last_push: Sequence[Update] = ()
        self._extra_pushes = 0
        self._refused_bytes = 0
        self._unanswered: dict[Update, ConnectionLost] = {}
        self._steps: dict[Update, Step] = {}
        self._unseen_push: tuple[Sequence[Update], Refs, Answer] | None = None
        self._target = TargetObjects(Advertisement(), set(), set())

    @property
    def lasting_rejections(self) -> dict[bytes, Rejection]:
        earlier = self._session.ledger.notes.refusals
        lasting = {name: r for name, r in self.refused.items() if r.code not in _FORGOTTEN}
        arrived = {update.name for update in self.accepted}
        return {name: r for name, r in earlier.items() if name not in arrived} | lasting

    def reject_last_push(self, problem: Problem) -> None:
        """Count the failure that has ended the attempt against the updates of its last push."""
        for update in self._last_push:
            if update.new and update not in self.accepted and update.name not in self.refused:
                self.refused[update.name] = Rejection(
                    update, problem.code, problem.message, self._now, False, costly=True
                )

    async def send_from_cache(self, steps: Sequence[Step], remembered: Advertisement) -> None:
        """One push with no reading before it. What it does not deliver is planned again."""
        updates, target = [step.update for step in steps], self._target_objects(remembered)
        self._last_push = updates
        with suppress(SourceDamaged):
            answer = await self._chunks.push(updates, target, from_memory=True)
            self.accepted.update(dict.fromkeys(u for u in updates if u.name not in answer.reasons))
            self._unseen_push = updates, remembered.refs, answer

    async def send(self, steps: Sequence[Step], seen: Advertisement, inputs: PlanInputs) -> None:
        self._target, self._inputs = self._target_objects(seen), inputs
        self._steps = {
            rescue.saving(step.update, self._now) if step.verdict == "rescue" else step.update: step
            for step in steps
        }
        # Refs with a bad record travel apart, and last, so that they cannot delay the rest.
        fresh: list[Update] = []
        suspects: list[Update] = []
        culprits: list[Update] = []
        for update, step in self._steps.items():
            record = self._session.ledger.notes.refusals.get(step.update.name)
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
            doubtful = [u for batch in in_batches(culprits) for u in await self._try(batch)]
            for update in random.sample(doubtful, min(len(doubtful), rejections.MAX_RETESTS)):
                await self._try([update])

    def _target_objects(self, seen: Advertisement) -> TargetObjects:
        haves, confirmed = {*seen.refs.values(), *seen.haves}, self._session.ledger.confirmed
        usual = seen.refs == confirmed and not seen.haves
        lfs_unchecked = set() if usual else haves.difference(confirmed.values())
        check = self._session.ledger.notes.lfs
        return TargetObjects(seen, haves, lfs_unchecked.union(check.skipped if check else ()))

    async def _narrow(self, updates: Sequence[Update], *, depth_first: bool) -> None:
        """Breadth first delivers the most refs soonest; depth first always settles some."""
        groups, accepted_before = deque(in_batches(updates)), len(self.accepted)
        while groups:
            group = groups.pop() if depth_first else groups.popleft()
            doubtful = await self._try(group)
            fruitful = len(self.accepted) > accepted_before
            most = rejections.MAX_EXTRA_PUSHES if fruitful else rejections.MAX_FRUITLESS_PUSHES
            if (
                doubtful
                and self._extra_pushes < most
                and self._refused_bytes < rejections.MAX_REJECTED_BYTES
            ):
                parts = (
                    rejections.split(group, self._words)
                    if len(doubtful) == len(group)
                    else [doubtful]
                )
                self._extra_pushes += len(parts)
                groups.extend(parts)

    async def _try(self, group: Sequence[Update]) -> list[Update]:
        """Push it, and note each ref's fate. Returns those whose refusal may not be their own."""
        before = self._slot.bytes_sent
        try:
            answer = await self._push(group)
        except SourceDamaged as damage:
            names = [update.name for update in group]
            reasons = dict.fromkeys(names, damage.problem.message)
            answer = Answer(reasons, codes=dict.fromkeys(names, Code.SOURCE_DAMAGED))
        reasons, self._words = answer.reasons, answer.words
        doubtful = rejections.in_doubt([u for u in group if u.name not in answer.blocked], reasons)
        if doubtful:
            self._refused_bytes += self._slot.bytes_sent - before
        words = self._words if len(reasons) <= _FEW else self._words[-_SHORT_WORDS:]
        unsure = set(doubtful)
        for update in group:
            if reason := reasons.get(update.name):
                code = answer.codes.get(update.name, Code.REF_REJECTED)
                said = f"{reason}: {words}" if words and code == Code.REF_REJECTED else reason
                costly = answer.bytes_sent >= COSTLY_BYTES
                self._refuse(update, said, code, singled_out=update not in unsure, costly=costly)
            else:
                self.refused.pop(self._steps[update].update.name, None)
                self.accepted[update] = None
                if update.new:
                    self._target.add(update.new)
        return doubtful

    async def _push(self, group: Sequence[Update]) -> Answer:
        symrefs, seen = self._session.symrefs, self._target.seen
        drops = [update for update in group if update.old and self._steps[update].drops]
        pushed = [*group, *symrefs.no_op_updates(drops, group, self._inputs)]
        self._last_push = group
        earlier, self._unseen_push = self._unseen_push, None
        chunks_arrived = self._chunks.chunks_arrived
        try:
            if earlier and earlier[:2] == (pushed, seen.refs):
                answer = earlier[2]  # the memory was right, so the target has answered this already
            elif not self._slot.may_push:
                raise _PlanOutdated
            else:
                answer = await self._chunks.push(pushed, self._target)
        except ConnectionLost as lost:
            # If a step has landed, the next round goes on from there.
            if self._chunks.chunks_arrived == chunks_arrived:
                self._unanswered.update(dict.fromkeys(group, lost))
            raise _PlanOutdated from None
        if answer.reasons and symrefs.learn_from_rejection(answer.words, pushed):
            self.accepted.update(dict.fromkeys(u for u in group if u.name not in answer.reasons))
            raise _PlanOutdated
        return answer

    def _refuse(
        self,
        update: Update,
        reason: str,
        code: Code = Code.REF_REJECTED,
        *,
        singled_out: bool = True,
        costly: bool = False,
    ) -> None:
        step = self._steps[update]
        earlier = self._session.ledger.notes.refusals.get(step.update.name)
        singled_out = singled_out or bool(earlier and earlier.singled_out)
        if rejections.is_lock_failure(reason):
            code = Code.REF_LOCKED
        elif step.verdict == "rescue":
            code, reason = (
                Code.RESCUE_REFUSED,
                f"it was changed on the target, and cannot be rescued: {reason}",
            )
        elif update.new is None and rejections.protects_default_branch(reason):
            code = Code.DEFAULT_BRANCH
        elif code == Code.REF_REJECTED and singled_out and rejections.protects_branch(reason):
            code = Code.BRANCH_PROTECTED
        self.refused[step.update.name] = Rejection(
            step.update, code, reason, self._now, singled_out, costly
        )
