"""Tells by stat alone that a repository's refs, and which of them it hides, cannot have changed.

git replaces a ref by renaming, which changes its folder's ctime, and nobody can set a ctime back.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence

from msgspec import Struct

# A write in the same clock tick as our stat leaves no trace. The coarsest file systems tick in 2 s.
_SETTLING_NS = 2 * 10**9
_FILES = (b"", b"packed-refs", b"config")

Mark = tuple[int, int, int]
# By path. None stands for a missing file.
Marks = dict[bytes, Mark | None]


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    folders: tuple[bytes, ...]
    digest: bytes
    # Whole paths of the further files that decide which refs are hidden.
    config_files: tuple[bytes, ...] = ()


def take_stamp(
    repo: bytes, folders: Sequence[bytes], read_began_ns: int, config: Marks | None = None
) -> Stamp | None:
    """Taken after a reading. None if something changed too near it to vouch for what was read."""
    marks = file_marks(_paths(repo, folders))
    # To keep the sweep cheap, files that are missing from the repository's folder are left out.
    further = {
        path: mark
        for path, mark in (config or {}).items()
        if not path.startswith(repo + b"/") or (mark and path != repo + b"/config")
    }
    everything = [*marks, *further.values()]
    if not is_settled(everything, read_began_ns) or None in marks[len(_FILES) :]:
        return None
    return Stamp(tuple(folders), _digest(everything), tuple(further))


def is_unchanged(repo: bytes, stamp: Stamp | None) -> bool:
    if stamp is None:
        return False
    return _digest(file_marks([*_paths(repo, stamp.folders), *stamp.config_files])) == stamp.digest


def are_current(marks: Marks) -> bool:
    return file_marks(marks) == list(marks.values())


def mark_of(status: os.stat_result) -> Mark:
    return status.st_ctime_ns, status.st_ino, status.st_size


def file_marks(paths: Iterable[bytes]) -> list[Mark | None]:
    marks: list[Mark | None] = []
    for path in paths:
        try:
            marks.append(mark_of(os.stat(path)))
        except (FileNotFoundError, NotADirectoryError):
            marks.append(None)
        except OSError as error:
            # A file behind a closed folder must not look like a missing one.
            marks.append((0, 0, error.errno or 0))
    return marks


def is_settled(marks: Iterable[Mark | None], since_ns: int) -> bool:
    return all(mark is None or mark[0] < since_ns - _SETTLING_NS for mark in marks)


def _paths(repo: bytes, folders: Sequence[bytes]) -> list[bytes]:
    return [repo + b"/" + part for part in (*_FILES, *folders)]


def _digest(marks: object) -> bytes:
    return hashlib.blake2b(repr(marks).encode(), digest_size=16).digest()
