"""Lets long work say how far it has got, for the progress line of the command that waits for it.

The work counts its items, and does not know who listens. In `mirrorctl` the listener draws the
line. In the daemon it passes the counts over the socket, to the listener in `mirrorctl`.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from msgspec import Struct

T = TypeVar("T")

# In seconds. A listener needs a new count only this often.
INTERVAL = 0.5


class Tally(Struct, frozen=True):
    # What has been done to the items, such as "mirrors compared".
    what: str
    done: int
    total: int
    # Since the counting began.
    seconds: float
    # The work stops after so many seconds, however far it has got.
    time_limit: float = math.inf


# It gets None when the counted work has ended. It may be called from any thread.
Listener = Callable[[Tally | None], object]
listener: ContextVar[Listener | None] = ContextVar("tally_listener", default=None)


@contextmanager
def listening(new: Listener | None) -> Iterator[None]:
    """Set the listener for the block, and for the tasks and trio threads that it starts."""
    previous = listener.set(new)
    try:
        yield
    finally:
        listener.reset(previous)


@contextmanager
def counting(
    total: int, what: str, time_limit: float = math.inf
) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of items that are done so far."""
    began, tell = time.monotonic(), listener.get() or (lambda _: None)
    tell(Tally(what, 0, total, 0, time_limit))
    try:
        yield lambda done: tell(Tally(what, done, total, time.monotonic() - began, time_limit))
    finally:
        tell(None)


def each(items: Collection[T], what: str) -> Iterator[T]:
    """Yield the items. One counts as done when the next is asked for."""
    with counting(len(items), what) as note_done:
        for done, item in enumerate(items, 1):
            yield item
            note_done(done)
