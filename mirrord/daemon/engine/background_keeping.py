"""Decides when the keeper settles a journal's changes that no sync has settled.

Until then, pruning the source can lose what they have dropped, so they are settled at once. Only
moves of branches may wait, and only for a queued sync: that tells the fast-forwards among them, and
keeps what the others drop. Doing it twice would slow the syncs of a large change.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable

import trio

from mirrord.daemon.engine.sources import Sources
from mirrord.daemon.logs import logging_failures
from mirrord.errors import StoreFailure
from mirrord.store import ref_changes
from mirrord.store.database import Database
from mirrord.store.ref_changes import Pending

# Lets the sync of a fast-forward go first, and gathers a burst of pushes.
INTERVAL = 0.5
# The seconds that moves may wait, by their number, or by that of the other sources that wait.
WAIT_PER_MOVE, LONGEST_FOR_MOVES = 0.001, 5.0
WAIT_PER_SOURCE, LONGEST_FOR_SOURCES = 0.05, 20.0

# Journals, first come, first served.
_Line = OrderedDict[int, None]


class BackgroundKeeping:
    def __init__(
        self, db: Database, sources: Sources, settle: Callable[[int], Awaitable[None]]
    ) -> None:
        self._db = db
        self._sources = sources
        self._settle = settle
        # By journal: when its wait for a sync ends.
        self._deadlines: dict[int, float] = {}
        # The journals that are due: those known to have dropped something, and the others.
        self._drops, self._moves = _Line(), _Line()
        self._due_count = trio.Semaphore(0)
        self._settling: set[int] = set()

    async def run_forever(self) -> None:
        async with trio.open_nursery() as nursery:
            # One task prefers drops and the other moves, so that neither kind holds up the other.
            nursery.start_soon(self._settle_forever, self._drops, self._moves)
            nursery.start_soon(self._settle_forever, self._moves, self._drops)
            while True:
                if not (self._deadlines or self._sources.unsettled_journals):
                    await self._sources.has_unsettled.wait()
                await trio.sleep(INTERVAL)
                self._line_up(await self._load_pending())

    async def _settle_forever(self, first: _Line, second: _Line) -> None:
        while True:
            await self._due_count.acquire()
            journal_id, _ = (first or second).popitem(last=False)
            self._settling.add(journal_id)
            with logging_failures():
                await self._settle(journal_id)
            self._settling.remove(journal_id)

    async def _load_pending(self) -> dict[int, Pending]:
        journal_ids = (self._sources.unsettled_journals - self._settling).union(self._deadlines)
        self._sources.unsettled_journals -= journal_ids
        try:
            return await self._db.run(ref_changes.summarise_pending, journal_ids)
        except StoreFailure:  # settling reports it
            return dict.fromkeys(journal_ids, Pending(0, has_drop=False, is_sync_queued=False))

    def _line_up(self, journals: dict[int, Pending]) -> None:
        others = sum(pending.may_wait for pending in journals.values()) - 1
        for_sources = min(LONGEST_FOR_SOURCES, WAIT_PER_SOURCE * others)
        now, earlier, self._deadlines = trio.current_time(), self._deadlines, {}
        for journal_id, pending in journals.items():
            wait = max(for_sources, min(LONGEST_FOR_MOVES, WAIT_PER_MOVE * pending.count))
            deadline = earlier.get(journal_id, now - INTERVAL + wait)
            if journal_id in self._settling:
                self._sources.note_unsettled([journal_id])  # its task may have read too early
            elif journal_id in self._moves and pending.has_drop:
                self._drops[journal_id] = self._moves.pop(journal_id)
            elif journal_id in self._moves or journal_id in self._drops:
                continue
            elif pending.may_wait and now < deadline:
                self._deadlines[journal_id] = deadline
            else:
                (self._drops if pending.has_drop else self._moves)[journal_id] = None
                self._due_count.release()
