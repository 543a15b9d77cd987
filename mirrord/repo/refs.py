"""Reads git's ref files, and tells "unreadable" from "deleted".

git and libgit2 both skip a ref that they cannot read, or fall back to its stale packed value; a
mirror would then delete or rewind it. Loose refs are read before packed-refs, because
`git pack-refs` writes that file before it removes them. No link below refs/ is followed.
"""

import os
import re
import stat

from mirrord.model import Refs, Snapshot
from mirrord.text import readable

# About three million refs.
MAX_PACKED_REFS_BYTES = 256 * 2**20
_MAX_REF_BYTES = 4200
_MAX_DEPTH = 64
_MAX_NAME = 4096
_EVERYTHING = b"refs/"

_PACKED_LINE = re.compile(rb"^([0-9a-f]{40}) (refs/[^\x00-\x20\x7f]{1,4090})\n", re.MULTILINE)
_LOOSE = re.compile(rb"(?!0{40})([0-9a-fA-F]{40})(?:\s|$)")
_BAD_NAME = re.compile(rb"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|\.$")


class RefFiles:
    """One reading of the repository whose folder is open as `git_dir`."""

    def __init__(self, git_dir: int, *, follow_links: bool) -> None:
        self._git_dir = git_dir
        self._top_flags = 0 if follow_links else os.O_NOFOLLOW
        self._loose: Refs = {}
        self._symbolic: set[bytes] = set()
        self._damage: dict[bytes, str] = {}
        self.folders: list[bytes] = []

    def read(self, hide_rules: tuple[bytes, ...]) -> Snapshot:
        self._read_folder(self._git_dir, "refs", _EVERYTHING, self._top_flags)
        # A packed value under an unreadable loose one may be stale.
        shadowing = set(self._damage)
        packed = self._read_packed()
        refs = packed or {}
        for name in shadowing | self._symbolic:
            refs.pop(name, None)
        if folders := tuple(name for name in shadowing if name.endswith(b"/")):
            refs = {name: value for name, value in refs.items() if not name.startswith(folders)}
        refs.update(self._loose)
        return Snapshot(
            refs=refs,
            symbolic=frozenset(self._symbolic),
            hide_rules=hide_rules,
            default_branch=self._default_branch(),
            damage=self._damage,
            has_packed_refs=packed is not None,
        )

    def _read_folder(self, parent: int, entry_name: str, prefix: bytes, flags: int) -> None:
        try:
            if prefix.count(b"/") > _MAX_DEPTH:
                raise OSError(0, "it is nested too deeply")
            folder = os.open(entry_name, os.O_RDONLY | os.O_DIRECTORY | flags, dir_fd=parent)
            try:
                self.folders.append(prefix)
                with os.scandir(folder) as entries:
                    for entry in entries:
                        self._read_entry(folder, entry, prefix + os.fsencode(entry.name))
            finally:
                os.close(folder)
        except OSError as error:
            # git removes folders as they become empty, but never refs/ itself.
            if not isinstance(error, FileNotFoundError) or prefix == _EVERYTHING:
                self._damaged(prefix, f"the folder {readable(prefix)}", error.strerror)

    def _read_entry(self, folder: int, entry: os.DirEntry[str], name: bytes) -> None:
        if entry.name.startswith(".") or entry.name.endswith(".lock"):
            return
        if entry.is_dir(follow_symlinks=False):
            self._read_folder(folder, entry.name, name + b"/", os.O_NOFOLLOW)
            return
        try:
            if not entry.is_symlink():
                content = read_file(folder, entry.name, _MAX_REF_BYTES, os.O_NOFOLLOW)
            elif os.readlink(entry.name, dir_fd=folder).startswith("refs/"):
                content = b"ref:"  # how core.preferSymlinkRefs writes a symbolic ref
            else:
                self._damaged(name + b"/", readable(name), "it is a link")
                raise OSError(0, "it is a link")
        except FileNotFoundError:
            return
        except OSError as error:
            self._damaged(name, f"the ref file {readable(name)}", error.strerror)
            return
        if _BAD_NAME.search(name) or len(name) > _MAX_NAME:
            self._damaged(name, readable(name), "it is not a valid ref name")
        elif match := _LOOSE.match(content):
            self._loose[name] = match[1].lower()
        elif content.startswith(b"ref:"):
            self._symbolic.add(name)
        else:
            cause = "it holds no object id" if content else "it is empty"
            self._damaged(name, f"the ref file {readable(name)}", cause)

    def _read_packed(self) -> Refs | None:
        try:
            content = read_file(
                self._git_dir, "packed-refs", MAX_PACKED_REFS_BYTES, self._top_flags
            )
        except FileNotFoundError:
            return None
        except OSError as error:
            self._damaged(_EVERYTHING, "packed-refs", error.strerror)
            return {}
        lines = _PACKED_LINE.findall(content)
        # Besides refs there is a header, and a line of 42 bytes for each peeled tag.
        header = content.find(b"\n") + 1 if content.startswith(b"# pack-refs") else 0
        peeled = content.count(b"\n^") * 42
        if not content:
            self._damaged(_EVERYTHING, "packed-refs", "it is empty")
        elif header + peeled + sum(len(name) + 42 for _, name in lines) != len(content):
            self._damaged(_EVERYTHING, "packed-refs", "it has a broken line")
        return {name: value for value, name in lines}

    def _default_branch(self) -> bytes | None:
        try:
            head = read_file(self._git_dir, "HEAD", _MAX_REF_BYTES, os.O_NOFOLLOW)
        except OSError:
            return None
        return head[4:].strip() if head.startswith(b"ref:") else None

    def _damaged(self, key: bytes, what: str, cause: str | None) -> None:
        self._damage[key] = f"{what} in the source cannot be read: {cause}"


def read_file(folder: int, name: str, limit: int, flags: int) -> bytes:
    """Never blocks on a pipe, and never reads more than `limit` bytes."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=folder)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "it is not a regular file")
        if status.st_size > limit:
            raise OSError(0, f"it is over the limit of {limit:,} bytes")
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)
