"""Decides when the keeper settles a journal's changes that no sync has settled.

Until then, pruning the source can lose what they have dropped, so they are settled at once. Only
moves may wait, and only for a sync that is under way: it tells the fast-forwards among them, and
keeps what the others drop. Doing that twice would slow the syncs of a large change.
"""

import math
from collections.abc import Awaitable, Callable

import trio

from mirrord.daemon.engine.sources import Sources
from mirrord.daemon.logs import logging_failures
from mirrord.errors import StoreFailure
from mirrord.store import ref_changes
from mirrord.store.database import Database

# Lets the sync of a fast-forward go first, and gathers a burst of pushes.
INTERVAL = 0.5
# Seconds that moves may wait: for each other source that waits, for each move, and at most.
WAIT_PER_SOURCE, WAIT_PER_MOVE, LONGEST_WAIT = 0.05, 0.001, 20.0
TASKS = 2


class BackgroundKeeping:
    def __init__(
        self, db: Database, sources: Sources, settle: Callable[[int], Awaitable[None]]
    ) -> None:
        self._db = db
        self._sources = sources
        self._settle = settle
        # By journal: when its wait ends.
        self._deadlines: dict[int, float] = {}
        # The journals that are due, or being settled. None gets a second task meanwhile.
        self._due: set[int] = set()

    async def run_forever(self) -> None:
        send, receive = trio.open_memory_channel[int](math.inf)

        async def settle_each() -> None:
            async for journal_id in receive:
                with logging_failures():
                    await self._settle(journal_id)
                self._due.remove(journal_id)

        async with trio.open_nursery() as nursery:
            for _ in range(TASKS):
                nursery.start_soon(settle_each)
            while True:
                if not self._deadlines:
                    await self._sources.has_unsettled.wait()
                await trio.sleep(INTERVAL)
                for journal_id in await self._take_due():
                    self._due.add(journal_id)
                    send.send_nowait(journal_id)

    async def _take_due(self) -> list[int]:
        journal_ids, self._sources.unsettled_journals = self._sources.unsettled_journals, set()
        journal_ids.update(self._deadlines)
        try:
            moves = await self._db.run(ref_changes.moves_being_synced, journal_ids)
        except StoreFailure:
            moves = dict.fromkeys(journal_ids, 0)  # settling reports it
        now, due, waiting = trio.current_time(), [], {}
        for journal_id, count in moves.items():
            wait = min(LONGEST_WAIT, WAIT_PER_SOURCE * (len(moves) - 1) + WAIT_PER_MOVE * count)
            deadline = self._deadlines.get(journal_id, now - INTERVAL + wait)
            if journal_id in self._due or (count and now < deadline):
                waiting[journal_id] = deadline
            else:
                due.append(journal_id)
        self._deadlines = waiting
        return due
