"""Caches each mirror's `TargetSession`, with its ledger and last reading, between attempts."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from msgspec import Struct

from mirrord.daemon.engine.connection_pool import ConnectionPool
from mirrord.daemon.engine.environment import Clock
from mirrord.daemon.engine.logins import Logins
from mirrord.model.mirror import Mirror
from mirrord.policy.visibility import RENEW_AFTER
from mirrord.store import ledgers
from mirrord.store.database import Database
from mirrord.sync.cached_reading import needs_privacy_test
from mirrord.sync.privacy_test import PrivacyTest
from mirrord.sync.session import TargetSession
from mirrord.sync.symrefs import TargetSymrefs

# Below four minutes, after which the strictest NATs forget an idle connection.
IDLE_SECONDS = 180.0
MAX_CACHED = 256
# A cached ref costs about 400 bytes. The newest session stays however many refs it has.
MAX_CACHED_REFS = 500_000


class _Cached(Struct, frozen=True):
    session: TargetSession
    expires: float
    refs: int


class TargetSessions:
    def __init__(
        self, db: Database, logins: Logins, pool: ConnectionPool, clock: Clock, max_cached: int
    ) -> None:
        self._db = db
        self._logins = logins
        self._pool = pool
        self._clock = clock
        self._max_cached = min(max_cached, MAX_CACHED)
        # By mirror, oldest first: the sessions that are not in use.
        self._cached: dict[int, _Cached] = {}

    @asynccontextmanager
    async def use(
        self, mirror: Mirror, *, temporary: bool = False, preparing: bool = False
    ) -> AsyncIterator[TargetSession]:
        """Yield the mirror's cached session, or a new one. A `temporary` session is always new.

        The session is cached afterwards only if its attempt has ended on a reading of the target,
        or it is prepared for a push. With `preparing`, a connection or a privacy test is enough.
        """
        session = (None if temporary else await self._take(mirror.id)) or await self._new(mirror)
        remote, is_worth_caching = session.remote, False
        try:
            await self._pool.acquire(remote, may_share=not temporary)
            yield session
            has_head_start = remote.is_connected or session.privacy_test.passed_within(RENEW_AFTER)
            is_ready = remote.is_prepared or (preparing and has_head_start)
            is_worth_caching = not temporary and bool(session.cached_reading or is_ready)
        finally:
            await (self._put(mirror.id, session) if is_worth_caching else self._pool.close(remote))

    @asynccontextmanager
    async def for_comparison(self, mirror: Mirror, asked_at: float) -> AsyncIterator[TargetSession]:
        """Yield a new session that is not cached. Comparisons pass their connections on.

        A comparison must show that the login works now, so it uses none from before `asked_at`.
        """
        session = await self._new(mirror)
        async with self._pool.borrow(session.remote, takes_prepared=False, opened_since=asked_at):
            yield session
            await session.remote.make_idle()

    async def finish_rotation(self, mirror: Mirror, session: TargetSession) -> None:
        """Drop the mirror's old key if the target accepts the new one. The target must exist."""
        if mirror.old_public_key and await session.remote.accepts_new_key():
            await self._logins.drop_old_key(mirror)

    def is_prepared(self, mirror: Mirror) -> bool:
        cached = self._cached.get(mirror.id)
        if cached is None or needs_privacy_test(cached.session, mirror.options):
            return False
        return cached.session.remote.is_prepared

    async def drop(self, mirror_id: int) -> None:
        if session := await self._take(mirror_id):
            await self._pool.close(session.remote)

    async def expire_forever(self) -> None:
        """Drop sessions as they expire, and all of them when this task is cancelled."""
        try:
            while True:
                oldest = next(iter(self._cached), None)
                if oldest is None:
                    await trio.sleep(IDLE_SECONDS)
                elif (expires := self._cached[oldest].expires) > trio.current_time():
                    await trio.sleep_until(expires)
                else:
                    await self.drop(oldest)
        finally:
            for mirror_id in list(self._cached):
                await self.drop(mirror_id)

    async def _new(self, mirror: Mirror) -> TargetSession:
        ledger = await self._db.run(ledgers.load, mirror.id)
        remote = self._pool.open(mirror, await self._logins.login_of(mirror), self._logins.commands)
        privacy_test = PrivacyTest(remote, self._clock)
        return TargetSession(remote, ledger, TargetSymrefs(ledger.notes.symrefs), privacy_test)

    async def _take(self, mirror_id: int) -> TargetSession | None:
        """Remove the mirror's session from the cache. Returns it if it can still be used."""
        cached = self._cached.pop(mirror_id, None)
        session = cached.session if cached else None
        if session and not self._pool.is_reusable(session.remote):
            await self._pool.close(session.remote)
            return None
        return session

    async def _put(self, mirror_id: int, session: TargetSession) -> None:
        expires = trio.current_time() + IDLE_SECONDS
        self._cached[mirror_id] = _Cached(session, expires, _size_of(session))
        self._pool.release(session.remote)
        while self._is_overfull():
            # The oldest session with no connection goes first, since it saves the least time.
            older = [other for other in self._cached if other != mirror_id] or [mirror_id]
            unconnected = (i for i in older if not self._cached[i].session.remote.is_connected)
            await self.drop(next(unconnected, older[0]))

    def _is_overfull(self) -> bool:
        if len(self._cached) > self._max_cached:
            return True
        refs = sum(cached.refs for cached in self._cached.values())
        return len(self._cached) > 1 and refs > MAX_CACHED_REFS


def _size_of(session: TargetSession) -> int:
    """How many refs it holds. An encrypted mirror's are only in its ledger, beside its files."""
    reading, ledger = session.cached_reading, session.ledger
    return max(len(reading.refs) if reading else 0, len(ledger.confirmed) + len(ledger.files))
