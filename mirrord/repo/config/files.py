"""Reads the files that decide which refs a source hides, and says how to get access to them.

A file that is missing hides nothing. Any other error stops the source's mirrors, because the file
might hide refs. The repository's owner chooses most of these paths, through links, includes and
hooks. So mirrord reads no file that the owner may not read, and no hint offers access to it.
"""

import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mirrord.errors import Failure
from mirrord.files import read_small_file
from mirrord.model.codes import Code
from mirrord.model.mirror import Repository
from mirrord.repo.locate import is_trusted
from mirrord.repo.stat_cache import FileState, FileStates, file_states
from mirrord.text import readable
from mirrord.users import groups_of

_MAX_BYTES = 4 * 2**20
_REPAIR_HINT = "Repair or remove that file, or the line that names it."

_GIT = os.fsencode(os.path.realpath(shutil.which("git") or "/usr/bin/git"))
_PREFIX = os.path.dirname(os.path.dirname(_GIT))
# For a git outside /usr, the path of the system-wide config is only a guess. So such a git is
# always asked for the config.
_SYSTEM_GIT = _PREFIX == b"/usr"
_SYSTEM_FILE = (b"" if _SYSTEM_GIT else _PREFIX) + b"/etc/gitconfig"


class ConfigFiles:
    """One reading of a repository's config files. Its methods block."""

    def __init__(self, repo: Repository) -> None:
        self.repo = repo
        # The state of each path, taken just before its first use.
        self.states: FileStates = {}

    @classmethod
    def at(cls, git_dir: bytes) -> "ConfigFiles":
        """Start a reading of the repository at this path. Raises OSError if it is missing."""
        status = os.stat(git_dir)
        return cls(Repository(0, git_dir, status.st_uid, status.st_ino))

    def top_files(self, home: bytes) -> list[bytes]:
        """The files that git reads without being told to."""
        own = (self.repo.path + b"/config", self.repo.path + b"/config.worktree")
        return [_SYSTEM_FILE, home + b"/.gitconfig", home + b"/.config/git/config", *own]

    def may_contain(self, words: re.Pattern[bytes], homes: Iterable[bytes]) -> bool:
        """Whether git must be asked about these words. They must cover `include` too."""
        paths = dict.fromkeys(path for home in homes for path in self.top_files(home))
        return not _SYSTEM_GIT or any(self.read_if(words, path) for path in paths)

    def read_if(self, words: re.Pattern[bytes], path: bytes) -> bytes | None:
        """The file's content, if it has one of the words."""
        system = path == _SYSTEM_FILE
        content = self.read(path, system=system)
        if not (content and words.search(content)):
            return None
        # git asks access(2) first, which ignores a capability that let the daemon read the file.
        if not os.access(path, os.R_OK):
            raise self.permission_denied(path, system=system)
        return content

    def read(self, path: bytes, limit: int = _MAX_BYTES, *, system: bool = False) -> bytes | None:
        """Read a file, or return None if it is missing. Other errors raise a Failure.

        `system` marks a path that the owner cannot choose, and so need not be allowed to read.
        """
        if not self.exists(path, system=system):
            return None
        try:
            if not (system or self._owner_may(os.stat(path), stat.S_IROTH)):
                raise unreadable_config(path, "the repository's owner may not read it")
            return read_small_file(path, limit)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._failure(path, error, system) from None

    def exists(self, path: bytes, *, system: bool = False) -> bool:
        """Whether the file exists. Raises a Failure if that cannot be determined."""
        if self.depend_on(path) is None:
            return False
        try:
            os.stat(path)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise self._failure(path, error, system) from None
        return True

    def depend_on(self, path: bytes) -> FileState | None:
        """Record that the reading depends on this path, and return its state."""
        [state] = file_states([path])
        self.states.setdefault(path, state)
        return state

    def permission_denied(self, path: bytes, *, system: bool = False) -> "PermissionDenied":
        """The failure for a file that the daemon may not read, naming the first obstacle."""
        real = Path(os.path.realpath(os.fsdecode(path)))
        directories = (*reversed(Path(os.fsdecode(path)).parents), *reversed(real.parents))
        directory = next((parent for parent in directories if not os.access(parent, os.X_OK)), None)
        cause, hint = "Permission denied", _REPAIR_HINT
        if directory:
            cause = f"the daemon may not enter {readable(str(directory))}"
        with suppress(OSError):
            obstacle = os.path.realpath(directory or real)
            status = os.stat(obstacle)
            if system or self._owner_may(status, stat.S_IXOTH if directory else stat.S_IROTH):
                hint = _hint_to_grant(obstacle, status, "x" if directory else "r")
        return PermissionDenied(path, cause, hint)

    def _failure(self, path: bytes, error: OSError, system: bool) -> Failure:
        if isinstance(error, PermissionError):
            return self.permission_denied(path, system=system)
        return unreadable_config(path, str(error.strerror))

    def _owner_may(self, status: os.stat_result, others_bit: int) -> bool:
        """Whether the repository's owner has this permission for the file: S_IROTH or S_IXOTH."""
        owner = self.repo.owner
        if is_trusted(owner) or status.st_uid == owner or status.st_mode & others_bit:
            return True
        groups = groups_of(owner) or [os.stat(self.repo.path).st_gid]
        return status.st_gid in groups and bool(status.st_mode & others_bit << 3)


class PermissionDenied(Failure):
    """The daemon lacks the permission to read a file, or to enter a directory above it."""

    def __init__(self, path: bytes, cause: str, hint: str) -> None:
        super().__init__(Code.SOURCE_UNREADABLE, _message(path, cause), hint)
        self.path = path


def unreadable_config(path: bytes, cause: str, hint: str = _REPAIR_HINT) -> Failure:
    """The failure for a config file that cannot be read, so that the hidden refs are unknown."""
    return Failure(Code.SOURCE_UNREADABLE, _message(path, cause), hint)


def _message(path: bytes, cause: str) -> str:
    return f"the daemon cannot read {readable(path)}, which decides what refs are hidden: {cause}"


def _hint_to_grant(path: str, status: os.stat_result, right: str) -> str:
    """A hint with a command that gives this permission to the daemon, and not to all users."""
    quoted = shlex.quote(readable(path))
    if status.st_uid == os.geteuid():
        return f"Run `chmod u+{right} {quoted}`."
    if status.st_gid in (os.getegid(), *os.getgroups()):
        return f"As root, run `chmod g+{right} {quoted}`."
    return f"As root, run `setfacl -m u:{os.geteuid()}:{right} {quoted}` (from the package acl)."
