"""Connections and ledgers that are kept between attempts. Each belongs to one mirror, so no
connection ever serves two credentials.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from mirrord.model import Mirror
from mirrord.store import ledgers
from mirrord.store.database import Database
from mirrord.sync.aliases import Aliases
from mirrord.sync.survey import Link
from mirrord.transport.network import Network
from mirrord.vault import Vault

# Below the four minutes after which the least patient NATs forget a connection.
KEEP_SECONDS = 180.0
MAX_KEPT = 256


class Links:
    def __init__(self, db: Database, vault: Vault, network: Network) -> None:
        self._db = db
        self._vault = vault
        self._network = network
        # Oldest first, each with the trio time at which it expires.
        self._kept: dict[int, tuple[Link, float]] = {}

    async def take(self, mirror: Mirror) -> Link:
        """The caller owns it, until it calls `keep` or closes the remote."""
        if kept := self._kept.pop(mirror.id, None):
            return kept[0]
        return await self._open(mirror)

    async def keep(self, mirror_id: int, link: Link) -> None:
        self._kept[mirror_id] = link, trio.current_time() + KEEP_SECONDS
        if len(self._kept) > MAX_KEPT:
            await self.drop(next(iter(self._kept)))

    async def drop(self, mirror_id: int) -> None:
        if kept := self._kept.pop(mirror_id, None):
            await close(kept[0])

    @asynccontextmanager
    async def temporary(self, mirror: Mirror) -> AsyncIterator[Link]:
        link = await self._open(mirror)
        try:
            yield link
        finally:
            await close(link)

    async def expire_forever(self) -> None:
        """Closes all that is kept when it is cancelled."""
        try:
            while True:
                oldest = next(iter(self._kept), None)
                if oldest is None:
                    await trio.sleep(KEEP_SECONDS)
                elif self._kept[oldest][1] > trio.current_time():
                    await trio.sleep_until(self._kept[oldest][1])
                else:
                    await self.drop(oldest)
        finally:
            for mirror_id in list(self._kept):
                await self.drop(mirror_id)

    async def _open(self, mirror: Mirror) -> Link:
        secret = await trio.to_thread.run_sync(self._vault.credential_of, mirror)
        ledger = await self._db.run(ledgers.load, mirror.id)
        return Link(self._network.remote(mirror, secret), ledger, Aliases())


async def close(link: Link) -> None:
    with trio.CancelScope(shield=True):
        await link.remote.aclose()
