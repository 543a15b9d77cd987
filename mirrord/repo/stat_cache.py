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

# A file's ctime in nanoseconds, its inode number and its size.
FileState = tuple[int, int, int]
# By path. None stands for a missing file.
FileStates = dict[bytes, FileState | None]


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    """The state of a repository's files at a reading. `is_unchanged` compares it with the disk."""

    # The folders that contain refs, relative to the repository.
    folders: tuple[bytes, ...]
    # A hash of the states of all the files and folders.
    digest: bytes
    # Whole paths of the further files that decide which refs are hidden.
    config_files: tuple[bytes, ...] = ()


def take_stamp(
    repo: bytes, folders: Sequence[bytes], read_began_ns: int, config: FileStates | None = None
) -> Stamp | None:
    """Stamp a repository just after a reading.

    Returns None if a file changed during the reading or shortly before it. A further change in the
    same clock tick would not show, so the repository must be read again.
    """
    states = file_states(_paths(repo, folders))
    # To keep the sweep cheap, files that are missing from the repository's folder are left out.
    further = {
        path: state
        for path, state in (config or {}).items()
        if not path.startswith(repo + b"/") or (state and path != repo + b"/config")
    }
    everything = [*states, *further.values()]
    if not is_settled(everything, read_began_ns) or None in states[len(_FILES) :]:
        return None
    return Stamp(tuple(folders), _digest(everything), tuple(further))


def is_unchanged(repo: bytes, stamp: Stamp | None) -> bool:
    if stamp is None:
        return False
    return _digest(file_states([*_paths(repo, stamp.folders), *stamp.config_files])) == stamp.digest


def are_current(states: FileStates) -> bool:
    """Whether each file is still in the state that was recorded."""
    return file_states(states) == list(states.values())


def state_of(status: os.stat_result) -> FileState:
    return status.st_ctime_ns, status.st_ino, status.st_size


def file_states(paths: Iterable[bytes]) -> list[FileState | None]:
    states: list[FileState | None] = []
    for path in paths:
        try:
            states.append(state_of(os.stat(path)))
        except (FileNotFoundError, NotADirectoryError):
            states.append(None)
        except OSError as error:
            # A file behind a closed folder must not look like a missing one.
            states.append((0, 0, error.errno or 0))
    return states


def is_settled(states: Iterable[FileState | None], since_ns: int) -> bool:
    """Whether every file last changed long enough before `since_ns` for a new change to show."""
    return all(state is None or state[0] < since_ns - _SETTLING_NS for state in states)


def _paths(repo: bytes, folders: Sequence[bytes]) -> list[bytes]:
    return [repo + b"/" + part for part in (*_FILES, *folders)]


def _digest(states: object) -> bytes:
    return hashlib.blake2b(repr(states).encode(), digest_size=16).digest()
