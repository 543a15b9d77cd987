"""Connections and ledgers that are kept between attempts. Each belongs to one mirror, so no
connection ever serves two credentials.
"""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from msgspec import Struct

from mirrord.config import Settings
from mirrord.model.mirror import Mirror
from mirrord.policy.net.url import parse_url
from mirrord.store import ledgers
from mirrord.store.database import Database
from mirrord.sync.planning import TargetSession
from mirrord.sync.symrefs import TargetSymrefs
from mirrord.transport.remotes import Remotes
from mirrord.vault import Vault

# Below the four minutes after which the least patient NATs forget a connection.
KEEP_SECONDS = 180.0
MAX_KEPT = 256
# Each costs about 400 bytes. The newest link is kept whatever its size.
MAX_KEPT_REFS = 500_000


class _Kept(Struct):
    session: TargetSession
    host: str
    expires: float
    generation: int


class ConnectionCache:
    def __init__(self, db: Database, vault: Vault, remotes: Remotes, most_kept: int) -> None:
        self._most_kept = min(most_kept, MAX_KEPT)
        self._db = db
        self._vault = vault
        self._remotes = remotes
        # Links from before the last change of settings may not pass its guard, or use its proxy.
        self._generation = 0
        # Oldest first.
        self._kept: dict[int, _Kept] = {}
        # Kept and in use alike.
        self._open = Counter[str]()

    def apply(self, settings: Settings) -> None:
        self._per_host = settings.concurrency_per_host
        self._generation += 1

    @asynccontextmanager
    async def using(
        self, mirror: Mirror, *, temporary: bool = False
    ) -> AsyncIterator[TargetSession]:
        """It is kept afterwards if it has `seen` its target. A temporary one is always new."""
        if mirror.id in self._kept and self._kept[mirror.id].generation != self._generation:
            await self.drop(mirror.id)
        kept = (None if temporary else self._kept.pop(mirror.id, None)) or await self._make(mirror)
        keep = False
        try:
            yield kept.session
            keep = not temporary and kept.session.seen is not None
        finally:
            await (self._keep(mirror.id, kept) if keep else self._close(kept))

    async def drop(self, mirror_id: int) -> None:
        if kept := self._kept.pop(mirror_id, None):
            await self._close(kept)

    async def expire_forever(self) -> None:
        """Closes all that is kept when it is cancelled."""
        try:
            while True:
                oldest = next(iter(self._kept), None)
                if oldest is None:
                    await trio.sleep(KEEP_SECONDS)
                elif self._kept[oldest].expires > trio.current_time():
                    await trio.sleep_until(self._kept[oldest].expires)
                else:
                    await self.drop(oldest)
        finally:
            for mirror_id in list(self._kept):
                await self.drop(mirror_id)

    async def _make(self, mirror: Mirror) -> _Kept:
        secret = (await self._vault.read_key()).credential_of(mirror)
        ledger = await self._db.run(ledgers.load, mirror.id)
        host = parse_url(mirror.url).authority
        self._open[host] += 1
        if self._open[host] > self._per_host:
            for idle in [i for i, kept in self._kept.items() if kept.host == host][:1]:
                await self.drop(idle)
        session = TargetSession(
            self._remotes.remote(mirror, secret), ledger, TargetSymrefs(ledger.notes.symrefs)
        )
        return _Kept(session, host, 0, self._generation)

    async def _keep(self, mirror_id: int, kept: _Kept) -> None:
        kept.expires = trio.current_time() + KEEP_SECONDS
        self._kept[mirror_id] = kept
        while len(self._kept) > self._most_kept or (
            len(self._kept) > 1 and self._refs() > MAX_KEPT_REFS
        ):
            await self.drop(next(iter(self._kept)))

    def _refs(self) -> int:
        return sum(len(kept.session.seen.refs) for kept in self._kept.values() if kept.session.seen)

    async def _close(self, kept: _Kept) -> None:
        self._open[kept.host] -= 1
        with trio.CancelScope(shield=True):
            await kept.session.remote.aclose()
