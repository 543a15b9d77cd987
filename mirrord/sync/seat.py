"""An attempt's place among the others: its pace, its right to run long, and its progress."""

from collections.abc import Callable

import trio
from msgspec import Struct, field

from mirrord.model import Progress
from mirrord.policy import pacing


class NoRoomToRunLong(Exception):
    """The attempt has a large transfer ahead, and must queue again for a seat that allows it."""


class Pace(Struct):
    rate: int
    pushes: list[float] = []

    def delay(self) -> float:
        return pacing.delay(self.pushes, self.rate, trio.current_time())

    def count_push(self) -> None:
        if self.rate:
            self.pushes = [*self.pushes, trio.current_time()][-self.rate :]


class Seat(Struct):
    pace: Pace
    # Raises NoRoomToRunLong.
    run_long: Callable[[], None]
    progress: Progress = field(default_factory=Progress)
