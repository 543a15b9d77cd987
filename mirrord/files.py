"""Reads a small file whose path someone else chose, and which may turn out to be anything."""

import os
import stat

from mirrord.text import size

_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe"}


def read_small_file(
    path: str | bytes | os.PathLike[str], limit: int, *, dir_fd: int | None = None, flags: int = 0
) -> bytes:
    """The content of a regular file of at most `limit` bytes. /dev/null counts as an empty one.

    Never waits for a pipe or a device. Raises OSError, whose `strerror` is fit for a message.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags, dir_fd=dir_fd)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) and not os.path.samestat(status, os.stat(os.devnull)):
            kind = _KINDS.get(stat.S_IFMT(status.st_mode), "a device")
            raise OSError(0, f"it is {kind}, not a regular file")
        if status.st_size > limit:
            raise OSError(0, f"it is over the limit of {size(limit)}")
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)
