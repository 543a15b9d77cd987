"""Makes pushes fit. History that is too large for one goes ahead in steps, under temporary refs,
so no real ref ever moves to anything but its final value.

The target's own refs show which steps have arrived, so nothing else needs remembering.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from mirrord.errors import ConnectionLost, Failure, GatewayTrouble, SourceDamaged, TooLarge
from mirrord.gitwire import pktline
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.push import ReportReader, in_batches
from mirrord.model.body import Body
from mirrord.model.codes import Code
from mirrord.model.ledger import Entry, OversizedCommit
from mirrord.model.mirror import Mirror
from mirrord.model.refs import Refs, Snapshot, Update
from mirrord.policy.push import push_size, rejections
from mirrord.policy.refs.plan import Plan
from mirrord.repo.objects.history import Chunk
from mirrord.repo.objects.reader import Objects
from mirrord.sync.context import AttemptParams
from mirrord.sync.ledger_writer import LedgerWriter
from mirrord.sync.push.request import OverLimit, PackSender, TargetObjects, wants_of
from mirrord.sync.slot import Slot
from mirrord.text import size
from mirrord.transport.remote import Remote


class Answer(Struct):
    """The reason for each ref that was refused, and the target's words."""

    reasons: dict[bytes, str] = {}
    words: str = ""
    # For refusals that are not the target's verdict on the ref itself.
    codes: dict[bytes, Code] = {}
    # Those that need one particular commit which the target will not take.
    blocked: set[bytes] = set()
    bytes_sent: int = 0


class _Balked(Exception):
    """The target did not take a push, and its size may be why."""

    def __init__(self, words: str, *, sure: bool = True, report: ReportReader | None = None):
        self.words = words
        # False for a cut or a gateway's error, which can have any cause.
        self.sure = sure
        # Given if a hook refused, which is rather for one file's size than for the push's.
        self.report = report


class _Blocked(Exception):
    """An obstacle has been found."""


class _Refused(Exception):
    def __init__(self, code: Code, reason: str) -> None:
        self.code, self.reason = code, reason


class ChunkedPusher:
    """Lasts for one attempt."""

    def __init__(
        self,
        mirror: Mirror,
        remote: Remote,
        objects: Objects,
        sender: PackSender,
        writer: LedgerWriter,
        slot: Slot,
        params: AttemptParams,
    ) -> None:
        # Whether the attempt has ended with steps of its own on the target.
        self.gained_ground = False
        self._steps: set[frozenset[bytes]] = set()
        self._has_repeated = False
        self._asked = params.asked
        self._remote = remote
        self._objects = objects
        self._sender = sender
        self._writer = writer
        self._slot = slot
        self._now = params.now
        self._prefix = push_size.temporary_prefix(mirror, writer.notes)
        self._max_push_size = params.max_push_size
        # Commits that may only have had bad luck, so they get another chance at the next retry.
        self._suspects: dict[bytes, OversizedCommit] = {}
        self._from_memory = False

    async def begin(self) -> None:
        """Someone who asks after an obstacle has most likely raised the target's limit."""
        notes = self._writer.notes
        if self._asked and notes.obstacles:
            await self._writer.note(obstacles={}, push_limit=None)
        else:
            await self._writer.note(obstacles=push_size.standing_obstacles(notes, self._now))

    @property
    def chunks_arrived(self) -> int:
        """A step that a forgetful target gets twice counts once."""
        return len(self._steps)

    @property
    def _limit(self) -> int:
        return push_size.limit_for(self._writer.notes, self._max_push_size, self._now)

    async def push(
        self, updates: Sequence[Update], target: TargetObjects, *, from_memory: bool = False
    ) -> Answer:
        """Raises ConnectionLost if the target must be read again."""
        answer, self._from_memory, before = Answer(), from_memory, self._slot.bytes_sent
        while updates := await self._unblocked(updates, target, answer):
            try:
                report = await self._fit(updates, target, None, self._limit)
            except _Blocked:
                continue
            except _Refused as refusal:
                answer.reasons |= {update.name: refusal.reason for update in updates}
                answer.codes |= {update.name: refusal.code for update in updates}
            else:
                answer.reasons |= report.refusals()
                answer.words = report.words
            break
        answer.bytes_sent = self._slot.bytes_sent - before
        return answer

    async def tidy(self, plan: Plan, seen: Advertisement, source: Snapshot) -> list[bytes]:
        """Delete the steps that lead to nothing that is still to be sent.

        Returns those that the target keeps although the source has dropped their history.
        """
        others = seen.refs.keys() - self._writer.ledger.confirmed.keys()
        steps = {name: seen.refs[name] for name in others if name.startswith(self._prefix)}
        if not steps or plan.hold:
            return []
        spent = await self.not_behind(steps, wants_of([step.update for step in plan.steps]))
        made = frozenset[bytes]().union(*self._steps)
        self.gained_ground = any(steps[name] in made for name in steps.keys() - spent)
        deletions = [Update(name, value, None) for name, value in spent.items()]
        for batch in in_batches(deletions if b"delete-refs" in seen.capabilities else []):
            await self._wait_for_pace()
            report = await self._sender.push(batch, TargetObjects(seen, set(), set()))
            for name in {update.name for update in batch} - report.refusals().keys():
                del seen.refs[name], spent[name]
        return sorted(await self.not_behind(spent, set(source.refs.values())))

    async def not_behind(self, steps: Refs, tips: set[bytes]) -> Refs:
        if not (steps and tips):
            return dict(steps)
        try:
            present = await self._objects.present(tips)
            outside = await self._objects.not_behind(set(steps.values()), present)
        except SourceDamaged:
            return {}
        return {name: value for name, value in steps.items() if value in outside}

    async def _unblocked(
        self, updates: Sequence[Update], target: TargetObjects, answer: Answer
    ) -> Sequence[Update]:
        obstacles = self._writer.notes.obstacles | self._suspects
        if obstacles and (wants := wants_of(updates) - target.haves):
            brings = await self._objects.containing(wants, target.haves, obstacles)
            for update in updates:
                if commit := brings.get(update.new or b""):
                    answer.reasons[update.name] = obstacles[commit].reason
                    answer.codes[update.name] = Code.PUSH_TOO_LARGE
                    answer.blocked.add(update.name)
        return [update for update in updates if update.name not in answer.blocked]

    async def _fit(
        self, updates: Sequence[Update], target: TargetObjects, chunk: Chunk | None, limit: int
    ) -> ReportReader:
        """`stretch` is the history that the push brings, if it has been measured."""
        wants, budget = wants_of(updates), push_size.budget_under(limit)
        balk: _Balked | None = None
        lowered = False
        # Starting on a pack that proves too large wastes little, unless it is all of history.
        measure = chunk is None and not target.seen.refs and not await self._all_fit(limit)
        while True:
            limit = min(limit, self._limit)
            budget = min(budget, push_size.budget_under(limit))
            if measure or (chunk and chunk.commits > 1 and chunk.size > budget):
                *earlier, chunk = await self._objects.divide(wants, target.haves, budget)
                for step in earlier:
                    await self._climb(step, target, limit)
                # A part of a step may have ended at one of that step's own tips.
                made = {self._prefix + tip for step in earlier for tip in step.tips}
                updates = [update for update in updates if update.name not in made]
                balk, measure = None if earlier else balk, False
                continue
            if balk and chunk and chunk.commits <= 1:
                if not chunk.commits or len(wants - target.haves) == 1:
                    return await self._give_up(chunk, balk)
                # Alone, since the fault may lie with the tags or commands that came with it.
                await self._climb(chunk, target, limit)
                chunk = Chunk()
            try:
                report = await self._try(updates, target, chunk, limit)
            except OverLimit:
                budget = chunk.size // 2 if chunk else budget
                balk, measure = None, True
                continue
            except _Balked as balked:
                balk, measure, lowered = balked, chunk is None, True
                # A single commit is sent whatever the limit, and so says nothing against that.
                alone = chunk and chunk.commits <= 1
                size_sent = self._sender.size
                limit = min(limit, size_sent // 2) if alone else min(limit, size_sent) // 2
                if balk.sure and not balk.report:
                    await self._learn(limit, sure=True)
                continue
            if not report.refusals():
                learned = self._writer.notes.push_limit
                if lowered:
                    await self._learn(limit, sure=False)
                elif learned and self._sender.size > 2 * learned[0]:
                    # The target has taken what it once refused.
                    await self._writer.note(push_limit=None)
            return report

    async def _climb(self, step: Chunk, target: TargetObjects, limit: int) -> None:
        self._slot.run_long()
        await self._check_memory(target)
        updates = push_size.temporary_refs_for(step.tips, self._prefix)
        notes = replace(self._writer.notes, step_prefix=self._prefix)
        await self._writer.record(Entry(notes=notes, open=self._sender.tracker.announce(updates)))
        report = await self._fit(updates, target, step, limit)
        for reason in report.refusals().values():
            if rejections.is_lock_failure(reason):
                raise _Refused(Code.REF_LOCKED, reason)
            said = f"{reason}: {report.words}" if report.words else reason
            raise _Refused(Code.STEP_REFUSED, f"it must go in steps, and one was refused: {said}")
        for tip in step.tips:
            target.add(tip)
        self._steps.add(frozenset(step.tips))

    async def _try(
        self, updates: Sequence[Update], target: TargetObjects, chunk: Chunk | None, limit: int
    ) -> ReportReader:
        """A single commit cannot be divided, so it is tried whatever its size."""

        async def before_streaming() -> None:
            await self._check_memory(target)
            if chunk is None and not await self._all_fit(limit):
                budget = push_size.budget_under(limit)
                parts = await self._objects.divide(wants_of(updates), target.haves, budget)
                if len(parts) > 1 or parts[0].size > limit:
                    raise OverLimit

        cap = limit if chunk is None or chunk.commits > 1 else math.inf
        while True:
            await self._wait_for_pace()
            try:
                report = await self._sender.push(updates, target, cap, before_streaming)
                break
            except TooLarge as refusal:
                raise _Balked(refusal.problem.message) from None
            except (ConnectionLost, GatewayTrouble) as failure:
                await self._judge(failure, updates)
        reasons = report.refusals()
        said = f"{next(iter(reasons.values()), '')}: {report.words}"
        if len(reasons) == len(updates):
            if push_size.blames_push_size(said):
                raise _Balked(said)
            if self._sender.size >= push_size.LARGE and push_size.may_blame_file_size(
                said, updates
            ):
                raise _Balked(said, report=report)
        return report

    async def _judge(self, failure: Failure, updates: Sequence[Update]) -> None:
        """After a push with no report. Returns if it is worth making once more as it is."""
        said, sent = failure.problem.message, self._sender.size
        if push_size.blames_push_size(said):
            raise _Balked(said)
        if sent < push_size.LARGE:
            raise failure
        # A gateway can give up on a push that then lands, and a target that is down has no limit.
        refs = (await self._remote.advertise()).refs
        if any(refs.get(update.name) != update.old for update in updates):
            if updates[0].name.startswith(self._prefix):
                self._steps.add(frozenset(wants_of(updates)))
            raise ConnectionLost(said)
        if not self._has_repeated and sent < push_size.CHEAP_TO_REPEAT:
            self._has_repeated = True
            return
        if isinstance(failure, GatewayTrouble):
            # A target that fails a push of nothing in the same way is simply out of order.
            with suppress(ConnectionLost):
                await self._remote.push(Body(pktline.FLUSH), ReportReader([], frozenset()))
        raise _Balked(said, sure=False)

    async def _give_up(self, chunk: Chunk, balk: _Balked) -> ReportReader:
        if not chunk.commits:
            if balk.report:
                return balk.report
            raise _Refused(Code.PUSH_TOO_LARGE, balk.words)
        [commit] = chunk.tips
        verdict = "is too large" if balk.sure else "may be too large"
        reason = f"its commit {commit.decode()} ({size(chunk.size)}) {verdict}: {balk.words}"
        found = {commit: OversizedCommit(reason, self._now)}
        if balk.sure and len(self._writer.notes.obstacles) < push_size.MAX_OVERSIZED:
            await self._writer.note(obstacles=self._writer.notes.obstacles | found)
        else:
            self._suspects |= found
        raise _Blocked

    async def _learn(self, limit: int, *, sure: bool) -> None:
        if limit < self._limit and (lesson := push_size.lesson(limit, self._now, sure=sure)):
            await self._writer.note(push_limit=lesson)

    async def _all_fit(self, limit: int) -> bool:
        return await self._objects.all_fit_in(push_size.budget_under(limit))

    async def _wait_for_pace(self) -> None:
        if not self._slot.may_push:
            await self._remote.rest()
            await self._slot.wait_for_pace()

    async def _check_memory(self, target: TargetObjects) -> None:
        """A round trip is nothing beside a large upload in vain."""
        if self._from_memory:
            refs, remembered = (await self._remote.advertise()).refs, target.seen.refs
            unknown = refs.keys() - remembered.keys()
            if not remembered.items() <= refs.items() or any(
                name.startswith(self._prefix) for name in unknown
            ):
                raise ConnectionLost("the target has changed")
            self._from_memory = False
