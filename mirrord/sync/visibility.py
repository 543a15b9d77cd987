"""Asks a target whether anyone can read it, at the moments when that may have changed."""

import math

import trio

from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.refs import Refs, Snapshot
from mirrord.policy import visibility
from mirrord.policy.refs import holds
from mirrord.sync.planning import Planner, TargetSession

# For an answer that is only shown, and decides nothing.
_TIMEOUT = 3.0


class VisibilityCheck:
    """Lasts for one attempt, and asks at most once. The answer goes to the survey."""

    def __init__(
        self, planner: Planner, session: TargetSession, audited_at: float, *, asked: bool
    ) -> None:
        """`asked`: a person wants the present answer."""
        self._planner = planner
        self._session = session
        self._audited_at = audited_at
        self._asked = asked

    def is_due(self, source: Snapshot) -> bool:
        notes = self._session.ledger.notes
        return (
            self._asked
            or self._planner.known_visibility(source).asked_for != (self._audited_at, source.mark)
            or bool(notes.hold and holds.holds_everything(notes.hold))
        )

    async def ask_if_due(self, source: Snapshot, target: Refs) -> bool:
        """Returns whether it has asked. Raises a Failure if nothing may go without an answer."""
        planner, ledger = self._planner, self._session.ledger
        # A target that has none of mirrord's values may have been deleted and made again.
        is_new = not ledger.notes.contacted or not any(ledger.owns(*ref) for ref in target.items())
        if planner.visibility or not (is_new or self.is_due(source)):
            return False
        known, replaced = planner.known_visibility(source), not await planner.is_same_source(source)
        matters = planner.needs_private_target(source, replaced=replaced)
        public = known.target_public
        asked_for: tuple[float, str] = self._audited_at, source.mark
        try:
            with trio.move_on_after(math.inf if matters else _TIMEOUT):
                public = await self._session.remote.is_public()
        except Failure as failure:
            if matters:
                # Only an answer that was given for this target and this mark still stands.
                if is_new or replaced or not known.asked_for or known.asked_for[1] != source.mark:
                    raise _unknown(failure) from None
                asked_for = known.asked_for
        planner.visibility = visibility.with_answer(known, public, asked_for)
        return True


def _unknown(failure: Failure) -> Failure:
    return Failure(
        Code.VISIBILITY_UNKNOWN,
        "the source may be private, and the target does not say whether it is public, "
        f"so nothing was sent: {failure.problem.message}",
        "mirrord asks over HTTPS, with no credential. If the source may be published, "
        "give the mirror `--publish`, or its rule `publish = true`.",
        retry_after=failure.retry_after,
    )
