"""Writes to a target's ledger: to the disk first, and then to the copy in memory."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio
from msgspec.structs import replace

from mirrord.model.ledger import Entry, Ledger, Notes


class LedgerWriter:
    def __init__(self, ledger: Ledger, store: Callable[[Entry], Awaitable[None]]) -> None:
        self.ledger = ledger
        self._store = store

    @property
    def notes(self) -> Notes:
        return self.ledger.notes

    async def record(self, entry: Entry) -> None:
        """Write the entry, unless it changes nothing. Cancellation waits for the write."""
        if entry.notes == self.notes:
            entry = replace(entry, notes=None)
        if entry != Entry():
            with trio.CancelScope(shield=True):
                await self._store(entry)
            self.ledger.apply(entry)

    async def note(self, **changes: Any) -> None:
        """Change these fields of the ledger's notes."""
        await self.record(Entry(notes=replace(self.notes, **changes)))
