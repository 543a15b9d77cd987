"""Reuses connections, and limits how many are open to one host.

A `Remote` that has no connection takes over an idle one with the same host and login. So a
connection serves one attempt at a time, and a mirror that hangs blocks no other.

An idle connection belongs to a mirror's cached session, or is a spare that a restore or a
comparison has left.
"""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from msgspec import Struct

from mirrord.config import Settings
from mirrord.daemon.engine.environment import CurrentSettings, Environment
from mirrord.daemon.wakeups import Wakeup
from mirrord.model.login import Login
from mirrord.model.mirror import Mirror
from mirrord.policy.net.url import parse_url
from mirrord.transport.remote import Remote
from mirrord.transport.token_command import TokenCommands

# An older connection is not reused, so that a revoked key or a host's new address is noticed.
MAX_AGE = 900.0
# A receive-pack that waits for a push occupies the target, so it may wait only this long. If the
# target is moved during the wait, a fast-forward or a new ref can still go to its old directory.
# A spare connection lasts as long.
PREPARED_SECONDS = 8.0


class _Connection(Struct):
    host: str
    # Remotes for one host may share a connection if these are equal: the scheme, the user, the
    # jump host and the login.
    access: tuple[str, str | None, str, Login]
    # The host, the user there, and the name of the credential.
    account: tuple[str, str | None, str | None]
    # The settings that it was made under. After a reload, another guard or proxy may apply.
    settings: Settings
    opened_at: float = 0


class ConnectionPool:
    def __init__(
        self, environment: Environment, settings: CurrentSettings, max_spares: int
    ) -> None:
        self._max_spares = max_spares
        self._new_remote = environment.remote
        self._settings = settings
        self._open: dict[Remote, _Connection] = {}
        self._in_use: set[Remote] = set()
        # The released Remotes that have not given their connection away, oldest first, each with
        # the time of its release.
        self._idle: dict[Remote, float] = {}
        # Those of them that `borrow` has left.
        self._spares: set[Remote] = set()
        self._was_released = Wakeup()

    def open(self, mirror: Mirror, login: Login, commands: TokenCommands) -> Remote:
        """A new Remote. The caller must `acquire` it, and then `release` or `close` it."""
        url, remote = parse_url(mirror.url), self._new_remote(mirror, login, commands)
        access = url.scheme, url.user, mirror.options.jump, login
        self._open[remote] = _Connection(
            url.authority, access, _account_of(mirror), self._settings()
        )
        return remote

    async def acquire(
        self,
        remote: Remote,
        *,
        may_share: bool,
        takes_prepared: bool = False,
        opened_since: float = -math.inf,
    ) -> None:
        """Begin to use a Remote. Close the host's oldest idle connection if there are too many.

        A connection that waits for a push is taken only if it would otherwise be closed, or with
        `takes_prepared`. A restore needs that, since the sync after each repository leaves one.
        """
        self._idle.pop(remote, None)
        self._in_use.add(remote)
        host = self._open[remote].host
        if may_share and not remote.is_connected:
            await self._take_over_idle(
                remote, takes_prepared or self._is_over_limit(host), opened_since
            )
        if self._is_over_limit(host) and (idle := self._idle_connections(host)):
            await self.close(idle[0])

    def release(self, remote: Remote) -> None:
        self._in_use.discard(remote)
        self._idle[remote] = trio.current_time()
        self._was_released.set()

    @asynccontextmanager
    async def borrow(
        self, remote: Remote, *, takes_prepared: bool = True, opened_since: float = -math.inf
    ) -> AsyncIterator[None]:
        """Use a new Remote for reading. If the block ends well, its connection becomes a spare.

        It takes over no connection that is older than the trio time `opened_since`.
        """
        is_spare = False
        try:
            await self.acquire(
                remote, may_share=True, takes_prepared=takes_prepared, opened_since=opened_since
            )
            yield
            is_spare = remote.is_connected and len(self._spares) < self._max_spares
        finally:
            if is_spare:
                self._spares.add(remote)
                self.release(remote)
            else:
                await self.close(remote)

    async def close_spares(self) -> None:
        while self._spares:
            await self.close(self._spares.pop())

    async def close(self, remote: Remote) -> None:
        self._idle.pop(remote, None)
        self._in_use.discard(remote)
        self._spares.discard(remote)
        if self._open.pop(remote, None):
            with trio.CancelScope(shield=True):
                await remote.aclose()

    def is_reusable(self, remote: Remote) -> bool:
        """Whether it is still open, not too old, and made under the present settings.

        During the rotation of a key, each sync logs in anew, to try the new key.
        """
        if (connection := self._open.get(remote)) is None or connection.access[-1].old_secret:
            return False
        is_recent = trio.current_time() - connection.opened_at <= MAX_AGE
        return is_recent and connection.settings is self._settings()

    def has_idle_login(self, mirror: Mirror) -> bool:
        """Whether an idle SSH connection has logged in with the mirror's named credential."""
        if not (mirror.auth == "ssh" and mirror.credential):
            return False
        account = _account_of(mirror)
        return any(self._open[r].account == account for r in self._idle_connections(account[0]))

    def note_refused(self, mirror: Mirror) -> None:
        """If a shared SSH key was refused, reuse no connection that logged in with it earlier.

        A sync over one would count as a login, and make all paused mirrors try the key again.
        """
        if mirror.auth == "ssh" and mirror.credential:
            account = _account_of(mirror)
            for connection in self._open.values():
                if connection.account == account:
                    connection.opened_at = -math.inf

    async def expire_forever(self) -> None:
        """After PREPARED_SECONDS, close each spare, and end each idle Remote's wait for a push."""
        try:
            while True:
                oldest = next((r for r in self._idle if r.is_prepared or r in self._spares), None)
                if oldest is None:
                    await self._was_released.wait()
                elif (due := self._idle[oldest] + PREPARED_SECONDS) > trio.current_time():
                    await trio.sleep_until(due)
                else:
                    await (self.close(oldest) if oldest in self._spares else oldest.make_idle())
        finally:
            await self.close_spares()

    async def _take_over_idle(
        self, remote: Remote, takes_prepared: bool, opened_since: float
    ) -> None:
        own = self._open[remote]
        own.opened_at = trio.current_time()
        for other in reversed(self._idle_connections(own.host)):
            if (
                self._open[other].access == own.access
                and remote.host_key in (None, other.host_key)
                and self.is_reusable(other)
                and self._open[other].opened_at >= opened_since
                and (takes_prepared or not other.is_prepared)
            ):
                own.opened_at = self._open[other].opened_at
                await remote.take_connection(other)
                if other in self._spares:
                    await self.close(other)
                elif not other.is_connected:  # its own mirror may have used it meanwhile
                    self._idle.pop(other, None)
                return

    def _idle_connections(self, host: str) -> list[Remote]:
        return [r for r in self._idle if self._open[r].host == host and r.is_connected]

    def _is_over_limit(self, host: str) -> bool:
        """Idle connections count towards concurrency_per_host too."""
        in_use = sum(self._open[r].host == host for r in self._in_use)
        return in_use + len(self._idle_connections(host)) > self._settings().concurrency_per_host


def _account_of(mirror: Mirror) -> tuple[str, str | None, str | None]:
    url = parse_url(mirror.url)
    return url.authority, url.user, mirror.credential
