"""Runs pure work where it costs least."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Up to here, the work takes less of the event loop's time than handing it to a thread would.
_FEW_REFS = 200


async def compute(refs: int, work: Callable[[*Args], T], *args: *Args) -> T:
    return work(*args) if refs <= _FEW_REFS else await trio.to_thread.run_sync(work, *args)
