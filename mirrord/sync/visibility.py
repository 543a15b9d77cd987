"""Decides when an attempt asks its target whether anyone can read it.

There are two occasions. `ask_if_due` comes before a plan, and its answer is stored and shown.
`clear_to_send` comes before any content of a source that may be private leaves the daemon.

If such a source is pushed from a cached reading, the first occasion comes before that push.
"""

import math

import trio
from msgspec.structs import replace

from mirrord.errors import Failure
from mirrord.model.body import Body
from mirrord.model.codes import Code
from mirrord.model.ledger import Visibility
from mirrord.model.mirror import Mirror
from mirrord.model.refs import Refs, Snapshot
from mirrord.policy import visibility
from mirrord.policy.refs import holds
from mirrord.repo.objects.reader import Objects
from mirrord.sync.session import TargetSession
from mirrord.sync.source_check import is_same_source

# The timeout of a test whose answer is only shown to users, and decides nothing.
_TIMEOUT = 3.0


class Withheld(Exception):
    """Nothing more may be sent, because the target is public or does not say whether it is.

    This is not a Failure, so it is never counted against the ref or object that was being sent.
    """

    def __init__(self, failure: Failure | None) -> None:
        # None if the target is public. The next plan then holds the mirror.
        self.failure = failure


class VisibilityCheck:
    """Lasts for one attempt."""

    def __init__(
        self,
        session: TargetSession,
        objects: Objects,
        mirror: Mirror,
        audited_at: float,
        *,
        asked: bool,
    ) -> None:
        """`asked`: a person asked for this attempt, so no earlier answer is reused."""
        # Set once this attempt has asked the target whether it is public.
        self.answer: Visibility | None = None
        # Whether the source of the last plan must not go to a public target.
        self._must_stay_private = False
        self._session = session
        self._objects = objects
        self._mirror = mirror
        self._audited_at = audited_at
        self._asked = asked
        # Whether the previous reading of this attempt had any of mirrord's own values.
        self._had_own_refs = False
        # Several LFS uploads run at once, and share one test.
        self._testing = trio.Lock()
        # The target answered a test with Retry-After, so this attempt does not ask it again.
        self._told_to_wait: Failure | None = None

    def known(self, source: Snapshot) -> Visibility:
        notes = self._session.ledger.notes
        return self.answer or visibility.with_source(notes, self._mirror, source.mark)

    def needs_private_target(self, source: Snapshot, *, replaced: bool = False) -> bool:
        known, options = self.known(source), self._mirror.options
        return visibility.needs_private_target(known, options, source.mark, replaced=replaced)

    def note_plan(self, source: Snapshot, *, replaced: bool) -> bool:
        """Note the source that is being planned from. Returns whether a push would publish it."""
        self._must_stay_private = self.needs_private_target(source, replaced=replaced)
        return self._must_stay_private and bool(self.known(source).target_public)

    def _is_due(self, source: Snapshot) -> bool:
        """Whether the stored answer is out of date, whatever the target's refs are."""
        notes, known = self._session.ledger.notes, self.known(source)
        return (
            self._asked
            or known.asked_for != (self._audited_at, source.mark)
            or (known.unanswered and self.needs_private_target(source))
            or holds.holds_everything(notes.hold)
        )

    async def ask_if_due(self, source: Snapshot, target: Refs) -> None:
        """Ask the target if that is due: once, and again if it is emptied during the attempt.

        Raises a Failure if no answer comes and the source must not go to a public target.
        """
        ledger = self._session.ledger
        # A target that has none of mirrord's values may have been deleted and created again.
        has_own_refs = any(ledger.owns(*ref) for ref in target.items())
        is_new = not (ledger.notes.contacted and has_own_refs)
        is_emptied, self._had_own_refs = self._had_own_refs and not has_own_refs, has_own_refs
        if (self.answer and not is_emptied) or not (is_new or self._is_due(source)):
            return
        known = self.known(source)
        replaced = not await is_same_source(ledger, source, self._mirror.options, self._objects)
        matters = self.needs_private_target(source, replaced=replaced)
        asked_for: tuple[float, str] = self._audited_at, source.mark
        answer = replace(known, asked_for=asked_for, unanswered=True)
        try:
            with trio.move_on_after(math.inf if matters else _TIMEOUT):
                public = await self._test()
                answer = visibility.with_answer(known, public, asked_for)
        except Failure as failure:
            if matters:
                # An earlier answer for the same target and mark is enough until content is sent.
                same_mark = known.asked_for and known.asked_for[1] == source.mark
                if is_new or replaced or known.unanswered or not same_mark:
                    raise _unknown(failure) from None
                answer = known
        self.answer = answer

    async def ask_before_cached_push(self, source: Snapshot) -> None:
        """Ask now if that is due, and the answer could stop the last plan. Raises Withheld if so.

        Without an answer, `ask_if_due` asks again after the reading, which shows an outage as such.
        """
        if not (self._must_stay_private and self._is_due(source)):
            return
        public, asked_for = await self._test_or_withhold(), (self._audited_at, source.mark)
        self.answer = visibility.with_answer(self.known(source), public, asked_for)
        self._had_own_refs = True  # if the reading has none, the target is asked again
        if public:
            raise Withheld(None)

    async def clear_to_send(self) -> None:
        """Raise Withheld unless the last plan's source may go to the target right now."""
        if not self._must_stay_private:
            return
        async with self._testing:
            while not self._session.privacy_test.passed_within(visibility.REUSE_FOR):
                if await self._test_or_withhold():
                    known = self.answer or self._session.ledger.notes.visibility
                    self.answer = replace(known or Visibility(), target_public=True)
                    raise Withheld(None)

    def guarded(self, body: Body) -> Body:
        """The same body, but it calls `clear_to_send` before each piece, as a test can expire.

        Apply this last, so that no wait for bandwidth_limit comes between the test and the piece.
        """

        async def more() -> bytes:
            assert body.more
            if piece := await body.more():
                await self.clear_to_send()
            return piece

        return replace(body, more=more if body.more else None, before_start=self.clear_to_send)

    async def _test_or_withhold(self) -> bool | None:
        try:
            return await self._test()
        except Failure as failure:
            raise Withheld(_unknown(failure)) from None

    async def _test(self) -> bool | None:
        if self._told_to_wait:
            raise self._told_to_wait
        try:
            return await self._session.privacy_test.run()
        except Failure as failure:
            self._told_to_wait = failure if failure.retry_after else None
            raise


def _unknown(failure: Failure) -> Failure:
    return Failure(
        Code.VISIBILITY_UNKNOWN,
        "the source may be private, and the target does not say whether it is public, "
        f"so nothing was sent: {failure.problem.message}",
        "mirrord asks over HTTPS, with no credential. If the source may be published, "
        "give the mirror `--publish`, or its rule `publish = true`.",
        retry_after=failure.retry_after,
    )
