"""Nameless files in state_dir, for packs that are too large for memory."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

import trio

from mirrord.errors import Failure
from mirrord.model.body import Body
from mirrord.model.codes import Code
from mirrord.repo.git.process import CHUNK

# They share a disk with the database, which must never be the one to run out.
DISK_RESERVE = 2**30


def open_spool(folder: Path) -> IO[bytes] | None:
    """None if there is no room."""
    try:
        if _free_bytes(folder) < 2 * DISK_RESERVE:
            return None
        return tempfile.TemporaryFile(dir=folder, buffering=0)
    except OSError:
        return None


def append(spool: IO[bytes], piece: bytes) -> None:
    try:
        if _free_bytes(spool.fileno()) < DISK_RESERVE or spool.write(piece) < len(piece):
            raise OSError(0, "the disk is nearly full")
    except OSError as error:
        raise _failed(str(error.strerror)) from None


@asynccontextmanager
async def finished(body: Body, folder: Path) -> AsyncIterator[Body]:
    """The same bytes, with their length known, and no pause between them."""
    spool = await trio.to_thread.run_sync(open_spool, folder)
    if spool is None:
        raise _failed("it has under 2 GiB free")
    with spool:
        piece = body.start
        while piece:
            await trio.to_thread.run_sync(append, spool, piece)
            piece = await body.more() if body.more else b""
        yield body_of(spool.fileno(), spool.tell())


def body_of(file: int, length: int) -> Body:
    at = 0

    async def more() -> bytes:
        nonlocal at
        try:
            piece = await trio.to_thread.run_sync(
                os.pread, file, min(CHUNK, length - at), at, abandon_on_cancel=True
            )
            if not piece and at < length:
                raise OSError(0, "it has shrunk")
        except OSError as error:
            cause = f"a file cannot be read while it is sent: {error.strerror}"
            raise Failure(Code.SOURCE_UNREADABLE, cause) from None
        at += len(piece)
        return piece

    return Body(b"", more, length)


def _free_bytes(place: Path | int) -> int:
    status = os.statvfs(place)
    return status.f_bavail * status.f_frsize


def _failed(cause: str) -> Failure:
    return Failure(
        Code.SPOOL_FAILED, f"cannot keep a pack in state_dir: {cause}", "Make room there."
    )
