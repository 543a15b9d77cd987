"""Decides when the keeper settles a journal's changes that no sync has settled.

Until then, pruning the source can lose what they have dropped, so they are settled at once. Only
moves of branches may wait, and only for a queued sync: that tells the fast-forwards among them, and
keeps what the others drop. Doing it twice would slow the syncs of a large change.
"""

from collections import deque
from collections.abc import Awaitable, Callable

import trio

from mirrord.daemon.engine.sources import Sources
from mirrord.daemon.logs import logging_failures
from mirrord.errors import StoreFailure
from mirrord.store import ref_changes
from mirrord.store.database import Database

# Lets the sync of a fast-forward go first, and gathers a burst of pushes.
INTERVAL = 0.5
# The seconds that moves may wait, by their number, or by that of the other sources that wait.
WAIT_PER_MOVE, LONGEST_FOR_MOVES = 0.001, 5.0
WAIT_PER_SOURCE, LONGEST_FOR_SOURCES = 0.05, 20.0
TASKS = 2


class BackgroundKeeping:
    def __init__(
        self, db: Database, sources: Sources, settle: Callable[[int], Awaitable[None]]
    ) -> None:
        self._db = db
        self._sources = sources
        self._settle = settle
        # By journal: when its wait for a sync ends.
        self._deadlines: dict[int, float] = {}
        # The journals that are due. Those that have waited for a sync in vain go last.
        self._urgent, self._overdue = deque[int](), deque[int]()
        self._due_count = trio.Semaphore(0)
        # The journals that are due or being settled. A further change waits until that has ended.
        self._taken: set[int] = set()

    async def run_forever(self) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(TASKS):
                nursery.start_soon(self._settle_forever)
            while True:
                if not (self._deadlines or self._sources.unsettled_journals):
                    await self._sources.has_unsettled.wait()
                await trio.sleep(INTERVAL)
                await self._take_due()

    async def _settle_forever(self) -> None:
        while True:
            await self._due_count.acquire()
            journal_id = (self._urgent or self._overdue).popleft()
            with logging_failures():
                await self._settle(journal_id)
            self._taken.remove(journal_id)

    async def _take_due(self) -> None:
        journal_ids = (self._sources.unsettled_journals - self._taken).union(self._deadlines)
        self._sources.unsettled_journals -= journal_ids
        try:
            moves = await self._db.run(ref_changes.moves_being_synced, journal_ids)
        except StoreFailure:
            moves = dict.fromkeys(journal_ids, 0)  # settling reports it
        others = sum(map(bool, moves.values())) - 1
        for_sources = min(LONGEST_FOR_SOURCES, WAIT_PER_SOURCE * others)
        now, earlier, self._deadlines = trio.current_time(), self._deadlines, {}
        for journal_id, count in moves.items():
            wait = max(for_sources, min(LONGEST_FOR_MOVES, WAIT_PER_MOVE * count))
            deadline = earlier.get(journal_id, now - INTERVAL + wait)
            if count and now < deadline:
                self._deadlines[journal_id] = deadline
            else:
                (self._overdue if count else self._urgent).append(journal_id)
                self._taken.add(journal_id)
                self._due_count.release()
