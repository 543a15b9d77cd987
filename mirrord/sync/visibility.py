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
        """Whether it has asked. Raises a Failure if nothing may be sent without an answer."""
        planner, ledger = self._planner, self._session.ledger
        is_new = not ledger.notes.contacted or not any(name in ledger.confirmed for name in target)
        if planner.visibility or not (is_new or self.is_due(source)):
            return False
        known, replaced = planner.known_visibility(source), not await planner.is_same_source(source)
        matters, public = (
            planner.needs_private_target(source, replaced=replaced),
            known.target_public,
        )
        try:
            with trio.move_on_after(math.inf if matters else _TIMEOUT):
                public = await self._session.remote.is_public()
        except Failure as failure:
            if matters and is_new:
                raise Failure(
                    Code.VISIBILITY_UNKNOWN,
                    "the source may be private, and the target does not say whether it is public, "
                    f"so nothing was sent: {failure.problem.message}",
                    "mirrord asks over HTTPS, with no credential. If the source may be published, "
                    "give the mirror `--publish`, or its rule `publish = true`.",
                    retry_after=failure.retry_after,
                ) from None
        planner.visibility = visibility.with_answer(known, public, (self._audited_at, source.mark))
        return True
