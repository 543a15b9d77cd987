"""What the queue does after an attempt."""

from typing import Literal

from msgspec import Struct

from mirrord.model import Outcome

JITTER = 0.1
# A target's Retry-After is believed up to here.
MAX_RETRY_AFTER = 3600.0
# From this many refused logins in a row, pushes stop bringing the next one forward at once.
FREE_REFUSED_LOGINS = 3


class Decision(Struct, frozen=True):
    state: Literal["PENDING", "SYNCED", "FAILED"]
    attempts: int
    # Seconds until the next attempt. None on a PENDING row: until something asks for one.
    wait: float | None = None


class RetryPolicy(Struct, frozen=True):
    max_attempts: int
    base: float
    cap: float

    def decide(self, outcome: Outcome, earlier_attempts: int, chance: float) -> Decision:
        """`chance`, from 0 to 1, spreads out mirrors that failed together."""
        if outcome.result == "held":
            return Decision("PENDING", earlier_attempts)
        attempts = earlier_attempts + 1
        if outcome.result == "synced":
            return Decision("SYNCED", attempts)
        if attempts >= self.max_attempts:
            return Decision("FAILED", attempts)
        backoff = min(self.base * 2.0 ** min(earlier_attempts, 64), self.cap) * (
            1 - JITTER * chance
        )
        return Decision(
            "PENDING", attempts, max(backoff, min(outcome.retry_after, MAX_RETRY_AFTER))
        )

    def quiet_time(self, outcome: Outcome, refused_logins: int) -> float:
        """For how long a new push may not cause another attempt."""
        after_logins = self.base if refused_logins >= FREE_REFUSED_LOGINS else 0
        return max(after_logins, min(outcome.retry_after, MAX_RETRY_AFTER))
