"""Keeps pushes to one repository under a host's rate, and delays none that need not be."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

WINDOW = 60.0


def rate_for(host: str, rates: Sequence[tuple[str, int]]) -> int:
    """Pushes a minute, by the first pattern that matches; 0 for no limit."""
    return next((rate for pattern, rate in rates if fnmatchcase(host, pattern)), 0)


def delay(earlier: Sequence[float], rate: int, now: float) -> float:
    """Seconds until one more push fits. `earlier` are the times of the last ones, oldest first."""
    return max(0, earlier[-rate] + WINDOW - now) if 0 < rate <= len(earlier) else 0
