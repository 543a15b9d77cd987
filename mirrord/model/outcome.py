"""How an attempt is going, and how it ended."""

from typing import Literal

from msgspec import Struct

from mirrord.model.codes import Code

Result = Literal["synced", "partial", "held", "error"]


class Problem(Struct, frozen=True):
    code: Code
    message: str
    hint: str = ""


class Progress(Struct):
    """Of the push under way."""

    phase: Literal["comparing", "pacing", "packing", "sending", "lfs"] = "comparing"
    objects: int = 0
    objects_sent: int = 0
    bytes_sent: int = 0
    bytes_per_second: int = 0


class Behind(Struct, frozen=True):
    ref: str
    reason: str


class Change(Struct, frozen=True):
    ref: str
    old: str | None
    new: str | None


class Coverage(Struct, frozen=True):
    """How much of the source a finished comparison found on the target."""

    mirrored: int = 0
    left_out: int = 0
    # Mirrored once, out of scope now, and still on the target.
    stranded: int = 0
    behind: int = 0
    rescued: int = 0


class Outcome(Struct, frozen=True):
    result: Result
    problem: Problem | None = None
    behind: tuple[Behind, ...] = ()
    changes: tuple[Change, ...] = ()
    # None when the attempt ended before it could compare.
    coverage: Coverage | None = None
    bytes_sent: int = 0
    retry_after: float = 0
    credential_refused: bool = False
    # Seconds until a retry that is due for its own reasons. This attempt then counts as none.
    retest_in: float | None = None
    # Part of a large transfer arrived, and need not be sent again.
    progressed: bool = False
    # Rises with each rescue, as text: the time of the newest, and how many have that time.
    rescue_mark: str | None = None
    # Seconds until the target is to be read again, since the fate of a push is open.
    reread_in: float | None = None
    # Such a rereading has changed nothing, so the outcome before it stands.
    nothing_new: bool = False
