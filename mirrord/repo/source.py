"""A source repository's refs, and the settings of its own that bear on them."""

import hashlib
import os
import pwd
import re
import shutil
import time
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from mirrord.errors import Failure
from mirrord.model import Hash, Repository, Snapshot
from mirrord.repo import disk, stamp
from mirrord.repo.identity import folder_id
from mirrord.repo.locate import is_git_dir, is_trusted
from mirrord.repo.process import start_git
from mirrord.repo.public_mark import read_mark
from mirrord.repo.refs import Memory, RefFiles, read_file
from mirrord.repo.reftable import Reftables
from mirrord.text import quote, readable

T = TypeVar("T")

MISSING = "source_missing"
OWNER_CHANGED = "source_owner_changed"
_UNSUPPORTED = "source_unsupported"
_TOO_NEW = re.compile(
    rb"unknown repository extension|Expected git repo version|invalid value for 'extensions\."
)
_CONFIG_PATIENCE = 20.0
_MAX_PLAIN_CONFIG = 64 * 1024
# A git from elsewhere has its system-wide config elsewhere too.
_SYSTEM_GIT = os.path.realpath(shutil.which("git") or "") == "/usr/bin/git"
_KEYS = (
    r"^((transfer|uploadpack)\.hiderefs|extensions\.(objectformat|refstorage)"
    r"|core\.repositoryformatversion|include(if)?\..*)$"
)


class Reading(Struct, frozen=True):
    snapshot: Snapshot
    # Equal for equal snapshots, however the refs are stored.
    digest: bytes
    stamp: stamp.Stamp | None


class _Config(Struct, frozen=True):
    hide_rules: tuple[bytes, ...] = ()
    hash: Hash = "sha1"
    reftable: bool = False


_PLAIN = _Config()


class Source:
    """Keeps what the repository's config files say for as long as they stand still."""

    __slots__ = ("_calls", "_config", "_config_marks", "memory", "repo")

    def __init__(self, repo: Repository) -> None:
        self.repo = repo
        # Anyone may set this to None, to free it.
        self.memory: Memory | None = None
        self._config = _PLAIN
        self._config_marks: int | None = None
        # When each call that has not returned began.
        self._calls: list[float] = []

    @property
    def stalled(self) -> bool:
        return any(time.monotonic() - began > disk.PATIENCE for began in self._calls)

    async def read(self, *, thorough: bool = False) -> Reading:
        """`thorough` reads every file, and so sees a write in place, which stat can miss."""
        if thorough:
            self.memory = None
        began = time.time_ns()
        if reading := await self._on_disk(lambda: self._read_if_known(began)):
            return reading
        await self._read_config(began)
        return await self._on_disk(lambda: self._read_refs(began))

    async def _on_disk(self, work: Callable[[], T]) -> T:
        """While one call hangs, no further thread is sent after it."""

        def call() -> T:
            self._calls.append(began)
            try:
                return work()
            finally:
                self._calls.remove(began)

        if self.stalled:
            raise disk.stalled()
        began = time.monotonic()
        return await disk.on_own_thread(call)

    def _read_if_known(self, began: int) -> Reading | None:
        if self._config_marks == hash(tuple(self._mark_config())):
            return self._read_refs(began)
        os.close(self._open())
        if _SYSTEM_GIT and all(map(_is_plain_config, self._config_files())):
            self._config, self._config_marks = _PLAIN, None
            return self._read_refs(began)
        return None

    def _read_refs(self, began: int) -> Reading:
        git_dir = self._open()
        try:
            config, trusted = self._config, is_trusted(self.repo.owner)
            files = (
                Reftables(git_dir, self.memory, follow_links=trusted)
                if config.reftable
                else RefFiles(git_dir, self.memory, config.hash, follow_links=trusted)
            )
            snapshot = replace(
                files.read(config.hide_rules),
                hash=config.hash,
                folder=folder_id(git_dir),
                mark=read_mark(self.repo.path),
            )
            self.memory = None if files.memory == Memory() else files.memory
        finally:
            os.close(git_dir)
        vouched = (
            None if snapshot.damage else stamp.take_stamp(self.repo.path, files.folders, began)
        )
        return Reading(snapshot, _digest(snapshot), vouched)

    def _open(self) -> int:
        shown = readable(self.repo.path)
        try:
            git_dir = os.open(self.repo.path, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            raise _missing(shown) from None
        except OSError as error:
            raise _unreadable(shown, str(error.strerror)) from None
        try:
            if {"HEAD", "objects", "refs"}.isdisjoint(os.listdir(git_dir)):
                raise _missing(shown)  # an empty mount point, or what a deletion left
            if os.fstat(git_dir).st_uid != self.repo.owner:
                raise Failure(
                    OWNER_CHANGED,
                    f"{shown} has another owner than when the mirror was added",
                    "If it is still the same repository, an administrator confirms that with "
                    "`mirrorctl enable <id>`.",
                )
            if not is_git_dir(self.repo.path):
                raise _unreadable(shown, "its HEAD or objects cannot be found")
        except BaseException:
            os.close(git_dir)
            raise
        return git_dir

    async def _read_config(self, began: int) -> None:
        """git reads it, since only git knows every way that one file includes another."""
        marks, home = await self._on_disk(lambda: (self._mark_config(), self._home()))
        output = await self._ask_git(home, "config", "-z", "--get-regexp", _KEYS)
        entries = [entry.partition(b"\n")[::2] for entry in output.split(b"\0")]
        values = dict(entries)
        hash_name = values.get(b"extensions.objectformat", b"sha1")
        storage = values.get(b"extensions.refstorage", b"files")
        if unknown := {hash_name, storage} - {b"sha1", b"sha256", b"files", b"reftable"}:
            kind = readable(b" and ".join(sorted(unknown)))
            raise Failure(_UNSUPPORTED, f"mirrord cannot read {kind} repositories")
        # Where git cannot open the repository it quietly reads the global files alone, and the
        # refs that this one hides would be published.
        if b"core.repositoryformatversion" not in values:
            await self._ask_git(home, "rev-parse", "--git-dir")
        self._config = _Config(
            tuple(value for key, value in entries if key.endswith(b".hiderefs")),
            "sha256" if hash_name == b"sha256" else "sha1",
            storage == b"reftable",
        )
        includes = any(key.startswith(b"include") for key in values)
        lasting = not includes and stamp.is_settled(marks, began)
        self._config_marks = hash(tuple(marks)) if lasting else None

    async def _ask_git(self, home: str, *args: str) -> bytes:
        command = [f"--git-dir={os.fsdecode(self.repo.path)}", *args]
        async with start_git(command, {"HOME": home}, patience=_CONFIG_PATIENCE) as git:
            output, status = await git.read_all(), await git.status()
        if status != 0 and _TOO_NEW.search(git.complaints):
            raise Failure(
                _UNSUPPORTED,
                f"{readable(self.repo.path)} is too new for the installed git: "
                + quote(git.complaints),
                "Put the git that the server uses first in the daemon's PATH. "
                "Reftables need git 2.45.",
            )
        # `git config` exits 1, in silence, when no key matches.
        if status != 0 and (status != 1 or git.complaints):
            raise _unreadable(readable(self.repo.path), quote(git.complaints) or "git was killed")
        return output

    def _mark_config(self) -> list[stamp.Mark | None]:
        return stamp.file_marks(self._config_files())

    def _config_files(self) -> list[bytes]:
        home = os.fsencode(self._home())
        shared = (b"/etc/gitconfig", home + b"/.gitconfig", home + b"/.config/git/config")
        return [self.repo.path + b"/config", *shared]

    def _home(self) -> str:
        """The owner's, since clones are served under the owner's global config."""
        if self.repo.owner == os.geteuid():
            return os.path.expanduser("~")
        try:
            return pwd.getpwuid(self.repo.owner).pw_dir
        except KeyError:
            return "/nonexistent"


def _is_plain_config(path: bytes) -> bool:
    """Whether the file surely says nothing that we would start git to hear."""
    try:
        content = read_file(None, path, _MAX_PLAIN_CONFIG, 0)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return not re.search(
        rb"hiderefs|include|extensions|formatversion\s*=\s*[^0\s]", content, re.IGNORECASE
    )


def _digest(snapshot: Snapshot) -> bytes:
    refs = snapshot.refs
    names = sorted(refs)
    digest = hashlib.sha256(b"\0".join(names))
    digest.update(b"".join(map(refs.__getitem__, names)))
    rest = sorted(snapshot.symbolic), snapshot.hide_rules, sorted(snapshot.damage)
    digest.update(repr((*rest, snapshot.folder, snapshot.mark)).encode())
    return digest.digest()


def _missing(shown: str) -> Failure:
    return Failure(
        MISSING,
        f"the repository {shown} is missing",
        "Mirroring resumes by itself when it is back. If it stays away for missing_grace, its "
        "mirrors are removed; their targets are never touched.",
    )


def _unreadable(shown: str, cause: str) -> Failure:
    return Failure(
        "source_unreadable",
        f"the daemon cannot read {shown}: {cause}",
        "Check that the daemon's user may read it, and that `git fsck` passes there.",
    )
