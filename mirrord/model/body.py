"""Content that is sent to a target."""

from collections.abc import Awaitable, Callable

from msgspec import Struct


class Body(Struct, frozen=True):
    """Bytes to send, of any size."""

    start: bytes
    # Gives the next piece, and nothing at the end. None when `start` is all.
    more: Callable[[], Awaitable[bytes]] | None = None
    # Of a body with `more`, where that is known beforehand.
    length: int | None = None


class Pointer(Struct, frozen=True):
    """Names a Git LFS object."""

    oid: str
    size: int
