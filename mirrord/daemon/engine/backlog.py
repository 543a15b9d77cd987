"""Where mirrors wait for a task when thousands have work at once. A task costs 9 KiB of memory.

There are two lines for each host: one for everyday pushes, and one for the rest. So neither a host
that hangs nor a crowd of first syncs delays a mirror that the concurrency limits would let run.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Hashable

import trio

from mirrord.daemon.engine.environment import CurrentSettings
from mirrord.errors import StoreFailure
from mirrord.store import queue
from mirrord.store.database import Database


class Backlog:
    def __init__(
        self,
        db: Database,
        settings: CurrentSettings,
        nursery: trio.Nursery,
        give_turn: Callable[[int], Awaitable[None]],
    ) -> None:
        """Each line has up to concurrency_per_host calls of `give_turn` under way."""
        self._db = db
        self._settings = settings
        self._nursery = nursery
        self._give_turn = give_turn
        self._unsorted: list[int] = []
        self._lines = defaultdict[Hashable, OrderedDict[int, None]](OrderedDict)
        self._workers = Counter[Hashable]()

    def add(self, mirror_id: int) -> None:
        if not self._unsorted:
            self._nursery.start_soon(self._sort_into_lines)
        self._unsorted.append(mirror_id)

    async def _sort_into_lines(self) -> None:
        mirror_ids, self._unsorted = self._unsorted, []
        try:
            kinds = await self._db.run(queue.kinds_of_work, mirror_ids)
        except StoreFailure:
            kinds = {}  # they share one line, and each mirror's task reports the failure
        for mirror_id in mirror_ids:
            kind = kinds.get(mirror_id)
            self._lines[kind][mirror_id] = None
            if self._workers[kind] < self._settings().concurrency_per_host:
                self._workers[kind] += 1
                self._nursery.start_soon(self._work_off, kind)

    async def _work_off(self, kind: Hashable) -> None:
        while line := self._lines.get(kind):
            await self._give_turn(line.popitem(last=False)[0])
        self._lines.pop(kind, None)
        self._workers[kind] -= 1
