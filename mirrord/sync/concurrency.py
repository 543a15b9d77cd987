"""Runs work where it costs least."""

from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Up to here, the work takes less of the event loop's time than handing it to a thread would.
_FEW_REFS = 200


async def compute(refs: int, work: Callable[[*Args], T], *args: *Args) -> T:
    return work(*args) if refs <= _FEW_REFS else await trio.to_thread.run_sync(work, *args)


async def together(*jobs: Callable[[], Awaitable[None]]) -> None:
    """The first to fail ends the others, and its error is raised as it is."""
    try:
        async with trio.open_nursery() as nursery:
            for job in jobs:
                nursery.start_soon(job)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
