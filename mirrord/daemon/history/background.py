"""Runs the reviews that no sync or command asks for, so that keeping depends on no target."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from itertools import chain

import trio

from mirrord.daemon.logs import logging_failures
from mirrord.daemon.wakeups import Wakeup

# Reviews wait this many seconds, so that a burst of pushes gets one review and its syncs go first.
_DELAY = 0.5
_WORKERS = 2


class DueReviews:
    """The sources whose history is due for a review, by path."""

    def __init__(self) -> None:
        # Each is used as an ordered set.
        self._changed = OrderedDict[bytes, None]()
        self._to_recheck = OrderedDict[bytes, None]()
        self._has_due = Wakeup()
        self._is_urgent = Wakeup()

    def note_change(self, path: bytes) -> None:
        """The source's journal may have new changes."""
        self._changed[path] = None
        self._has_due.set()

    def note_recheck(self, path: bytes) -> None:
        """The source's targets may have gained or lost prerequisites."""
        self._to_recheck[path] = None
        self._has_due.set()

    def hurry(self, path: bytes) -> None:
        """If the source has changed since its last review, do not wait for further changes."""
        if path in self._changed:
            self._is_urgent.set()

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
                with trio.move_on_after(_DELAY):
                    await self._is_urgent.wait()
                await workers.acquire()
                # New changes go first, since a prune of the source could lose what they dropped.
                while path := next(
                    (p for p in chain(self._changed, self._to_recheck) if p not in running), None
                ):
                    running.add(path)
                    nursery.start_soon(work, path, path in self._to_recheck)
                    self._changed.pop(path, None)
                    self._to_recheck.pop(path, None)
                    await workers.acquire()
                workers.release()
                await self._has_due.wait()
