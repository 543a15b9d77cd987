"""Runs long computations in a thread, and jobs side by side."""

from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Up to this many refs, the work costs the event loop less than handing it to a thread would.
_FEW_REFS = 200


async def compute(refs: int, work: Callable[[*Args], T], *args: *Args) -> T:
    """Run work whose cost grows with the number of `refs`, in a thread if they are many."""
    return work(*args) if refs <= _FEW_REFS else await trio.to_thread.run_sync(work, *args)


async def together(*jobs: Callable[[], Awaitable[None]]) -> None:
    """Run the jobs concurrently. The first error cancels the others, and is raised unwrapped."""
    try:
        async with trio.open_nursery() as nursery:
            for job in jobs:
                nursery.start_soon(job)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


class FewAtOnce:
    """Lets a few tasks work at once. One that takes over `slow` seconds no longer counts, and none
    waits for over `longest_wait`.
    """

    def __init__(self, number: int, *, slow: float, longest_wait: float) -> None:
        self._turns = trio.Semaphore(number)
        self._slow = slow
        self._longest_wait = longest_wait
        self._waiting: dict[Hashable, trio.CancelScope] = {}

    async def run(self, key: Hashable, job: Callable[[], Awaitable[T]]) -> T:
        """Run the job in its turn. No two jobs may wait under one `key`."""
        try:
            with trio.move_on_after(self._longest_wait) as self._waiting[key]:
                await self._turns.acquire()
        finally:
            waiting = self._waiting.pop(key)
        if waiting.cancelled_caught:
            return await job()
        turn = trio.move_on_after(self._slow)

        async def keep_turn() -> None:
            try:
                with turn:
                    await trio.sleep_forever()
            finally:
                self._turns.release()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_turn)
            result = await job()
            turn.cancel()
        return result

    def end_wait(self, key: Hashable) -> None:
        """If a job waits under this key, let it run now."""
        if key in self._waiting:
            self._waiting[key].cancel()
