"""Calls that touch a source's disk, which may hang for ever, as a lost NFS mount does."""

import math
from collections.abc import Callable
from typing import TypeVar

import trio

from mirrord.errors import Failure
from mirrord.model.codes import Code

T = TypeVar("T")

TIMEOUT = 30.0


async def on_own_thread(work: Callable[[], T]) -> T:
    """The thread is outside trio's shared allowance, so one that hangs costs nobody else theirs."""
    with trio.move_on_after(TIMEOUT):
        own = trio.CapacityLimiter(math.inf)
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=own)
    raise stalled()


def stalled() -> Failure:
    return Failure(
        Code.SOURCE_STALLED, "reading the source has stalled", "Check the source's disk."
    )
