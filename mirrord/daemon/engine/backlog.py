"""Where mirrors wait when thousands have work at once: a task costs 9 KiB, and a place here little.

There is a line for each host, and its everyday pushes have their own. So a host that hangs, or a
crowd of first syncs, holds up nothing that it would not hold up at the gate.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Hashable

import trio

from mirrord.errors import StoreFailure
from mirrord.store import queue
from mirrord.store.database import Database


class Backlog:
    def __init__(
        self,
        db: Database,
        nursery: trio.Nursery,
        width: int,
        serve: Callable[[int], Awaitable[None]],
    ) -> None:
        """Each line has up to `width` calls of `serve` under way."""
        self._db = db
        self._nursery = nursery
        self.width = width
        self._serve = serve
        self._unsorted: list[int] = []
        self._lines = defaultdict[Hashable, OrderedDict[int, None]](OrderedDict)
        self._workers = Counter[Hashable]()

    def add(self, mirror_id: int) -> None:
        if not self._unsorted:
            self._nursery.start_soon(self._sort)
        self._unsorted.append(mirror_id)

    async def _sort(self) -> None:
        mirror_ids, self._unsorted = self._unsorted, []
        try:
            kinds = await self._db.run(queue.kinds_of_work, mirror_ids)
        except StoreFailure:
            kinds = {}  # they share one line, and each lane reports the failure
        for mirror_id in mirror_ids:
            kind = kinds.get(mirror_id)
            self._lines[kind][mirror_id] = None
            if self._workers[kind] < self.width:
                self._workers[kind] += 1
                self._nursery.start_soon(self._work, kind)

    async def _work(self, kind: Hashable) -> None:
        while line := self._lines.get(kind):
            await self._serve(line.popitem(last=False)[0])
        self._lines.pop(kind, None)
        self._workers[kind] -= 1
