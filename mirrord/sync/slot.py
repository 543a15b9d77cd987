"""An attempt's place among the others: its share of the limits, its pace, and its progress."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

import trio

from mirrord.model.body import Body
from mirrord.model.outcome import Progress
from mirrord.policy.push.rate_limit import RateLimit


class NeedsLongSlot(Exception):
    """The attempt takes long, and must queue again for a seat that allows it."""


class Slot:
    def __init__(
        self,
        pace: RateLimit,
        limits: Sequence[trio.Semaphore],
        limits_if_long: Sequence[trio.Semaphore],
        *,
        long: bool,
    ) -> None:
        self.progress = Progress()
        self.bytes_sent = 0
        self._transfer_began = 0.0
        self._pace = pace
        self._limits = limits
        self._limits_if_long = limits_if_long
        self._long = long
        self._taken: list[trio.Semaphore] = []
        self._taken_at = 0.0
        # The limit that it waits for.
        self.awaited: trio.Semaphore | None = None
        self._eviction = trio.CancelScope()

    async def take(self) -> None:
        for limit in [*(self._limits_if_long if self._long else ()), *self._limits]:
            self.awaited = limit
            await limit.acquire()
            self._taken.append(limit)
        self.awaited, self._taken_at = None, trio.current_time()

    def leave(self) -> None:
        while self._taken:
            self._taken.pop().release()

    def run_long(self) -> None:
        if self._long:
            return
        if not all(limit.value for limit in self._limits_if_long):
            raise NeedsLongSlot
        for limit in self._limits_if_long:
            limit.acquire_nowait()
            self._taken.append(limit)
        self._long = True

    @property
    def everyday_seconds(self) -> float:
        """For how long it has had one of the seats that are kept for short attempts."""
        everyday = self._taken and not self._long and not self.awaited
        return trio.current_time() - self._taken_at if everyday else 0

    def make_room(self, wanted: Counter[trio.Semaphore]) -> None:
        """Become a long attempt, or else end for one of the mirrors that `wanted` counts."""
        with suppress(NeedsLongSlot):
            self.run_long()
            return
        if contested := next((limit for limit in self._limits if wanted[limit]), None):
            wanted[contested] -= 1
            self._eviction.cancel()

    @contextmanager
    def evictable(self) -> Iterator[None]:
        """Raises NoRoomToRunLong if `make_room` has cancelled the block."""
        with self._eviction:
            yield
        if self._eviction.cancelled_caught:
            raise NeedsLongSlot

    def begin_transfer(self, phase: Literal["sending", "lfs"]) -> None:
        self.progress.phase, self.progress.bytes_sent = phase, 0
        self._transfer_began = trio.current_time()

    def counted(self, body: Body) -> Body:
        def count(piece: bytes) -> bytes:
            progress, seconds = self.progress, trio.current_time() - self._transfer_began
            self.bytes_sent += len(piece)
            progress.bytes_sent += len(piece)
            progress.bytes_per_second = int(progress.bytes_sent / max(0.5, seconds))
            return piece

        async def more() -> bytes:
            assert body.more
            return count(await body.more())

        return Body(count(body.start), more if body.more else None, body.length)

    @property
    def may_push(self) -> bool:
        return not self._pace.delay(trio.current_time())

    def count_push(self) -> None:
        self._pace.count_push(trio.current_time())

    async def wait_for_pace(self) -> None:
        """Others can have the seat meanwhile."""
        self.leave()
        self.progress.phase = "pacing"
        await trio.sleep(self._pace.delay(trio.current_time()))
        await self.take()
        self.progress.phase = "comparing"
