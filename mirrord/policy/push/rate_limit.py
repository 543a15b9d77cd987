"""Keeps pushes to one repository under a host's rate, and delays none that need not be."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

WINDOW = 60.0


def rate_for(host: str, rates: Sequence[tuple[str, int]]) -> int:
    """Pushes a minute, by the first pattern that matches; 0 for no limit."""
    return next((rate for pattern, rate in rates if fnmatchcase(host, pattern)), 0)


class RateLimit(Struct):
    rate: int
    # When the last ones went out, oldest first.
    pushes: list[float] = []

    def delay(self, now: float) -> float:
        """Seconds until one more push fits."""
        return max(0, self.pushes[0] + WINDOW - now) if 0 < self.rate == len(self.pushes) else 0

    def count_push(self, now: float) -> None:
        if self.rate:
            self.pushes = [*self.pushes, now][-self.rate :]
