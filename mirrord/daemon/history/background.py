"""Runs the reviews that no sync or command asks for, so that keeping depends on no target."""

import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Set

import trio

from mirrord.daemon.logs import logging_failures
from mirrord.daemon.wakeups import Wakeup

# Each review waits this many seconds, so that a burst of pushes gets one review. Its syncs also go
# first, and one that finds a fast-forward spares the review from reading the source's objects.
_DELAY = 0.5
_WORKERS = 2


class DueReviews:
    """The sources whose history is due for a review, by path."""

    def __init__(self) -> None:
        # Each has the trio time at which a review may begin, earliest first.
        self._changed = OrderedDict[bytes, float]()
        self._to_recheck = OrderedDict[bytes, float]()
        self._has_due = Wakeup()

    def note_change(self, path: bytes) -> None:
        """The source's journal may have new changes."""
        self._changed.setdefault(path, trio.current_time() + _DELAY)
        self._has_due.set()

    def note_recheck(self, path: bytes) -> None:
        """The source's targets may have gained or lost prerequisites."""
        self._to_recheck.setdefault(path, trio.current_time() + _DELAY)
        self._has_due.set()

    def hurry(self, path: bytes) -> None:
        """If the source has changed since its last review, do not wait for further changes."""
        if path in self._changed:
            self._changed[path] = -math.inf
            self._changed.move_to_end(path, last=False)
            self._has_due.set()

    async def run_forever(self, review: Callable[[bytes, bool], Awaitable[None]]) -> None:
        """Call `review` with each due path, and with whether it is due for a recheck."""
        running, workers = set[bytes](), trio.Semaphore(_WORKERS)

        async def work(path: bytes, recheck: bool) -> None:
            with logging_failures():
                await review(path, recheck)
            running.remove(path)
            workers.release()
            self._has_due.set()

        async with trio.open_nursery() as nursery:
            while True:
                await workers.acquire()
                running.add(path := await self._wait_for_next(running))
                nursery.start_soon(work, path, path in self._to_recheck)
                self._changed.pop(path, None)
                self._to_recheck.pop(path, None)

    async def _wait_for_next(self, running: Set[bytes]) -> bytes:
        while True:
            next_at = math.inf
            # New changes go first, since a prune of the source could lose what they dropped.
            for waiting in (self._changed, self._to_recheck):
                if path := next((p for p in waiting if p not in running), None):
                    if waiting[path] <= trio.current_time():
                        return path
                    next_at = min(next_at, waiting[path])
            with trio.move_on_at(next_at):
                await self._has_due.wait()
