"""Searches a tree of folders for repositories."""

import os
import stat
import time
from collections.abc import Callable, Mapping

from msgspec import Struct

from mirrord.errors import raise_if_out_of_files
from mirrord.repo.locate import find_git_dir, is_git_dir
from mirrord.repo.stat_cache import FileState, file_states, is_settled

# A search lists at least this many known repositories again, since on some file systems a folder's
# stat does not show a new entry.
_LISTED_AGAIN = 10_000


class Listing(Struct, frozen=True):
    """A folder that holds known repositories and nothing else."""

    # By the monotonic clock.
    made_at: float
    state: FileState
    repos: dict[bytes, int]


class Search(Struct):
    """What `find_repositories` found under a root."""

    # Git directories, each with the inode number of its entry.
    repos: dict[bytes, int] = {}
    # Why each of these folders cannot be searched.
    closed: dict[bytes, str] = {}
    # Links to folders, and work trees whose git directory is elsewhere.
    links: list[bytes] = []
    # The folders that were listed.
    folders: list[bytes] = []
    # By folder: those that the next search may use.
    listings: dict[bytes, Listing] = {}

    def add(self, other: "Search") -> None:
        self.repos |= other.repos
        self.closed |= other.closed
        self.links += other.links
        self.folders += other.folders
        self.listings |= other.listings


def find_repositories(
    root: bytes,
    *,
    deep: bool = True,
    enters: Callable[[bytes], bool] = lambda hidden: False,
    is_known: Callable[[bytes], bool] | None = None,
    earlier: Mapping[bytes, Listing] | None = None,
) -> Search:
    """Search `root` for repositories. Without `deep`, only check that it can be listed.

    The search follows no link, and does not look inside a repository. It enters a hidden folder
    only if `enters` says so. A repository with a hidden name is found all the same. A folder that
    `is_known` as a git directory is not examined, and an `earlier` listing of such folders is used
    again while stat shows no change.
    """
    found, folders, began = Search(), [root], time.time_ns()
    while folders:
        folder = folders.pop()
        [state] = file_states([folder])
        listing = earlier.get(folder) if earlier else None
        if listing and is_known and listing.state == state and all(map(is_known, listing.repos)):
            found.add(Search(listing.repos, folders=[folder], listings={folder: listing}))
            continue
        try:
            with os.scandir(folder) as entries:
                inner = [e for e in entries if deep and e.name != b"lost+found"]
        except OSError as error:
            raise_if_out_of_files()
            if folder != root and folder.endswith(b".git"):
                found.repos[folder] = 0  # its mirror will say what is wrong
            elif folder == root or not isinstance(error, FileNotFoundError):
                found.closed[folder] = str(error.strerror)
            continue
        found.folders.append(folder)
        known = {}
        for entry in filter(_is_folder, inner):
            path = entry.path
            if is_known and is_known(path) and not entry.is_symlink():
                known[path] = entry.inode()
                continue
            is_searched = not entry.name.startswith(b".") or enters(path)
            if entry.is_symlink():
                if is_searched or find_git_dir(path):
                    found.links.append(path)
            elif not _add_if_repository(found, path, entry.inode()) and is_searched:
                folders.append(path)
        found.repos |= known
        # Any other entry could become a repository, or lead to one, with no change to this folder.
        if state and 0 < len(known) == len(inner) and is_settled([state], began):
            found.listings[folder] = Listing(time.monotonic(), state, known)
    _drop_oldest(found.listings)
    return found


def _drop_oldest(listings: dict[bytes, Listing]) -> None:
    dropped = 0
    for folder in sorted(listings, key=lambda folder: listings[folder].made_at):
        if dropped < _LISTED_AGAIN:
            dropped += len(listings.pop(folder).repos)


def find_repositories_at(
    root: bytes, path: bytes, *, enters: Callable[[bytes], bool] = lambda hidden: False
) -> Search:
    """What `find_repositories` would find at or below `path`, or the repository that it is in."""
    folder = root
    for name in filter(None, path.removeprefix(root).split(b"/")):
        folder = os.path.join(folder, name)
        found = Search()
        try:
            status = os.lstat(folder)
        except OSError:
            return found
        if not stat.S_ISDIR(status.st_mode) or name == b"lost+found":
            return found
        is_searched = not name.startswith(b".") or enters(folder)
        if _add_if_repository(found, folder, status.st_ino) or not is_searched:
            return found
    return find_repositories(folder, enters=enters)


def _add_if_repository(found: Search, path: bytes, inode: int) -> bool:
    inside = path + b"/.git"
    if is_git_dir(path) or _is_damaged_git_dir(path):
        found.repos[path] = inode
    elif is_git_dir(inside) and not os.path.islink(inside):
        found.repos[inside] = inode
    elif os.path.lexists(inside) and find_git_dir(path):
        found.links.append(path)
    else:
        return False
    return True


def _is_folder(entry: os.DirEntry[bytes]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return True  # a link that we may not follow, or a loop


def _is_damaged_git_dir(folder: bytes) -> bool:
    """Whether the folder looks like a bare repository that has lost HEAD or objects."""
    parts = (os.path.lexists(folder + part) for part in (b"/HEAD", b"/objects"))
    return folder.endswith(b".git") and os.path.isdir(folder + b"/refs") and any(parts)
