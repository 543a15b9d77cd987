"""Saves a round trip by pushing from the last attempt's reading, before the target is read.

The cached reading may be stale, so this push only creates and fast-forwards refs. The usual rounds
always follow it. They confirm the push, and send whatever it did not deliver.
policy/shortcuts.py decides when it applies.
"""

from contextlib import suppress
from functools import partial

from mirrord.concurrency import compute, together
from mirrord.errors import Failure
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.push import MAX_COMMANDS
from mirrord.model.codes import Code
from mirrord.model.mirror import Mirror, Options
from mirrord.model.refs import Snapshot
from mirrord.policy import visibility
from mirrord.policy.refs import holds, ledger
from mirrord.policy.shortcuts import CachedPush, why_not_push_from_cache
from mirrord.sync.attempt_context import AttemptContext
from mirrord.sync.planning import Planner
from mirrord.sync.push.refs import RefPusher
from mirrord.sync.session import TargetSession
from mirrord.sync.visibility import VisibilityCheck, Withheld

# After these errors the attempt goes on, since it may only need a new connection, or the redirect
# that a reading follows. Any other error ends it, so that the target is not asked again at once.
MAY_BE_STALE = (
    Code.CONNECTION_LOST,
    Code.TARGET_ERROR,
    Code.TARGET_NOT_FOUND,
    Code.BAD_RESPONSE,
)


def needs_privacy_test(session: TargetSession, options: Options) -> bool:
    """Whether the next push might have to wait for a privacy test of the target."""
    is_fresh = session.privacy_test.passed_within(visibility.RENEW_AFTER)
    return not is_fresh and visibility.last_needed_private_target(session.ledger.notes, options)


async def prepare(session: TargetSession, mirror: Mirror) -> None:
    """Get the session ready for a push from its cached reading."""
    remote, test = session.remote, session.privacy_test

    async def renew_test() -> None:
        with suppress(Failure):  # the sync asks again, and reports it
            await test.run()

    if not needs_privacy_test(session, mirror.options):
        await _connect(session, mirror)
    elif remote.stateless:
        # The privacy test opens the connection that the push will reuse.
        await renew_test()
        await remote.make_idle()
        await _connect(session, mirror)
    else:
        await together(renew_test, partial(_connect, session, mirror))


async def _connect(session: TargetSession, mirror: Mirror) -> None:
    remote, notes = session.remote, session.ledger.notes
    creates = mirror.options.create and (not notes.creation or notes.creation.creates_on_push)
    # Starting receive-pack could recreate a vanished target, and that needs an approval.
    if creates and not remote.stateless:
        return
    # A snapshot's push names the old id that the ledger has, and needs no reading.
    if (reading := await remote.prepare()) and not mirror.options.encrypt:
        session.cache_reading(reading)
        if not session.ledger.confirmed.items() <= reading.refs.items():
            await remote.make_idle()  # the target has changed, so the sync must read it first


class CachedReading:
    """Lasts for one attempt."""

    def __init__(
        self,
        context: AttemptContext,
        planner: Planner,
        visibility: VisibilityCheck,
        pusher: RefPusher,
    ) -> None:
        # See `Outcome.way`. Set by `push`.
        self.way: str | None = None
        self._context = context
        self._session = context.session
        self._planner = planner
        self._visibility = visibility
        self._pusher = pusher

    async def push(self, source: Snapshot) -> None:
        """Push from the cached reading, if there is one and the push can lose nothing."""
        try:
            why_not = await self._push(source, self._take())
        except Failure as failure:
            if failure.retry_after or failure.problem.code not in MAY_BE_STALE:
                raise
            why_not = "the push from the cached reading failed"
        except Withheld as withheld:
            # The rounds test again. They hold the mirror if the target is public, and report an
            # outage or a missing answer otherwise.
            if withheld.failure and withheld.failure.retry_after:
                raise withheld.failure from None
            why_not = "the target may be public"
        self.way = f"read first: {why_not}" if why_not else "cached_reading"

    async def store(self, reading: Advertisement) -> None:
        """Cache the attempt's last reading. Note whether the ledger can rebuild it."""
        self._session.cache_reading(reading)
        if self._session.remote.stateless:
            size, confirmed = len(reading.refs), self._session.ledger.confirmed
            can_rebuild = await compute(size, ledger.can_skip_reading, confirmed, reading.refs)
            # Some servers offer a new session id each time.
            offered = frozenset(c for c in reading.capabilities if not c.startswith(b"session-id="))
            await self._context.writer.note(capabilities=offered if can_rebuild else None)

    def _take(self) -> Advertisement | None:
        """Remove the reading from the session, so that an attempt which fails leaves none."""
        stored, reading = self._session.ledger, self._session.cached_reading
        self._session.cache_reading(None)
        if reading is None and stored.notes.capabilities is not None:
            return Advertisement(dict(stored.confirmed), set(), stored.notes.capabilities)
        return reading

    async def _push(self, source: Snapshot, reading: Advertisement | None) -> str | None:
        """Push if possible. Returns None if an update was accepted, and otherwise why none was."""
        push = self._circumstances(source, reading)
        if why_not := why_not_push_from_cache(push):
            return why_not
        assert reading
        plan, inputs = await self._planner.plan(source, reading.refs, self._pusher.rejected)
        rejected = self._session.ledger.notes.rejections
        steps = [step for step in plan.next_round(inputs) if step.update.name not in rejected]
        if why_not := why_not_push_from_cache(push, plan.steps, steps):
            return why_not
        await self._visibility.ask_before_cached_push(source)
        await self._pusher.send_from_cache(steps, reading, inputs)
        return None if self._pusher.accepted else "the push was rejected, or needed a fresh reading"

    def _circumstances(self, source: Snapshot, reading: Advertisement | None) -> CachedPush:
        context, session = self._context, self._session
        return CachedPush(
            has_reading=reading is not None and reading.hash == source.hash,
            must_start_receive_pack=not (session.remote.stateless or session.remote.is_prepared),
            has_push_options=bool(context.mirror.options.push_option),
            lost_last_report=session.lost_last_report,
            has_open_updates=bool(session.ledger.open),
            is_rereading=context.params.rereading,
            is_rate_limited=not context.slot.may_push,
            is_held=holds.holds_everything(session.ledger.notes.hold),
            is_first_contact=not session.ledger.notes.contacted,
            needs_private_target=self._visibility.needs_private_target(source),
            max_refs=min(MAX_COMMANDS, self._pusher.limits.safe),
        )
