"""What the daemon lays down for one attempt."""

from collections.abc import Callable

from msgspec import Struct


class AttemptParams(Struct, frozen=True):
    # When the attempt began, by `clock`.
    now: float
    clock: Callable[[], float]
    # A refusal is not tested again until it is this many seconds old.
    retest_after: float
    max_push_size: int
    stall_timeout: float
    outage_probe: float
    first_try: bool
    # A person asked for this attempt, so even what is costly to test is tested again.
    asked: bool
    # Its only purpose is to see whether an earlier push has landed.
    rereading: bool
    # When the mirror was last queued by the audit.
    audited_at: float
