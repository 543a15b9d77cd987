"""Reads a source's git config: which refs it hides, and the formats that it uses.

The files are the system's, the repository's, and those in each home that git is served from: the
owner's, and that of Gitea or Forgejo. mirrord reads them all before git does, because git skips a
global file that it may not read, and waits for ever on a pipe. If none of them mentions hidden
refs, includes or format extensions, no git is started. Otherwise git gives the answer, since only
git knows which conditional includes apply.
"""

import os
import re
from collections.abc import Mapping
from functools import partial

import trio
from msgspec import Struct

from mirrord.errors import CHECK_SOURCE, Failure
from mirrord.model.codes import Code
from mirrord.model.mirror import Repository
from mirrord.model.refs import Hash
from mirrord.repo import blocking, stat_cache
from mirrord.repo.config import gitea
from mirrord.repo.config.files import ConfigFiles, PermissionDenied, unreadable_config
from mirrord.repo.git.process import start_git
from mirrord.repo.locate import is_trusted
from mirrord.text import quote, readable, size

_Entries = list[tuple[bytes, bytes]]

_TIMEOUT = 20.0
_TRIES = 3
_MAX_INCLUDES = 100
_MAX_OUTPUT = 2**20

# A file without these words hides no refs, includes no file and does not change the format.
_OF_INTEREST = re.compile(rb"hiderefs|include|extensions|formatversion\s*=\s*[^0\s]", re.IGNORECASE)
_FILE_KEYS = r"^(include(if\..*)?\.path|extensions\.(objectformat|refstorage))$"
_MERGED_KEYS = r"^((transfer|uploadpack)\.hiderefs|core\.repositoryformatversion)$"
_TOO_NEW = re.compile(
    rb"unknown repository extension|Expected git repo version|invalid value for 'extensions\."
)


class GitConfig(Struct, frozen=True):
    """What mirrord needs from a source's git config."""

    # The state of each file that was looked at, including those that were missing.
    states: stat_cache.FileStates
    hide_rules: tuple[bytes, ...] = ()
    hash: Hash = "sha1"
    reftable: bool = False
    # The repository's real path, if the config has an includeIf. `gitdir` follows that path, which
    # can change while no file does. So such a config is not cached.
    real_path: bytes | None = None
    # The paths that includes name, whether or not they apply.
    included: frozenset[bytes] = frozenset()

    def to_stamp(self, repo: Repository) -> stat_cache.FileStates:
        """The files that the source's stamp must cover, besides those that every stamp does.

        Missing files inside the repository are left out, because checking them would double the
        sweep's work. The stamp covers their directories, whose ctime changes when such a file
        appears.
        """
        inside = repo.path + b"/"
        return {
            path: state
            for path, state in self.states.items()
            if path != inside + b"config"
            and (state or path in self.included or not path.startswith(inside))
        }


def read_plain_config(repo: Repository) -> GitConfig | None:
    """Read the config without starting git. Blocks. None if `read_config` is needed."""
    files = ConfigFiles(repo)
    if files.may_contain(_OF_INTEREST, _homes(files)):
        return None
    # While an editor replaces the file, it may be found and then read as missing or as empty.
    own = repo.path + b"/config"
    return GitConfig(files.states) if stat_cache.are_current({own: files.states[own]}) else None


async def read_config(repo: Repository, disk: blocking.DiskCalls) -> GitConfig:
    """Read the config with the help of git."""
    with trio.move_on_after(_TIMEOUT):
        for _ in range(_TRIES):
            config = await _GitReader(repo, disk).read()
            # If a file changed meanwhile, git may have skipped it as unreadable. Try again then.
            if await disk.run(partial(stat_cache.are_current, config.states)):
                return config
        cause = "it, or another config file, keeps changing"
        raise unreadable_config(repo.path + b"/config", cause, hint="")
    raise blocking.Stalled


def _homes(files: ConfigFiles) -> list[bytes]:
    """The homes whose git config applies, in order. A later rule wins."""
    home = gitea.home_of_user(files.repo.owner) or b"/nonexistent"
    return list(filter(None, (home, gitea.find_home(files))))


class _GitReader:
    """Reads a config once, with the help of git."""

    def __init__(self, repo: Repository, disk: blocking.DiskCalls) -> None:
        self._repo = repo
        self._disk = disk
        self._files = ConfigFiles(repo)
        self._extensions: dict[bytes, bytes] = {}
        self._included: list[bytes] = []
        self._real_path: bytes | None = None
        # Unreadable files that an includeIf names. They matter only if it applies, and then git
        # fails.
        self._denied: list[PermissionDenied] = []

    async def read(self) -> GitConfig:
        rules: list[bytes] = []
        for home in await self._disk.run(partial(_homes, self._files)):
            env = {"HOME": os.fsdecode(home)}
            for path in self._files.top_files(home):
                await self._visit(path, env, conditional=False)
            entries = await self._ask_about_repo(env, "config", "-z", "--get-regexp", _MERGED_KEYS)
            # Where git cannot open the repository it quietly reads the global files alone, and
            # the refs that this one hides would be published.
            if b"core.repositoryformatversion" not in dict(entries):
                await self._ask_about_repo(env, "rev-parse", "--git-dir")
            rules += [value for key, value in entries if key.endswith(b".hiderefs")]
        hash_name = self._extensions.get(b"extensions.objectformat", b"sha1")
        storage = self._extensions.get(b"extensions.refstorage", b"files")
        if unknown := {hash_name, storage} - {b"sha1", b"sha256", b"files", b"reftable"}:
            kind = quote(b" and ".join(sorted(unknown)))
            raise Failure(Code.SOURCE_UNSUPPORTED, f"mirrord cannot read {kind} repositories")
        return GitConfig(
            self._files.states,
            # Each home repeats the repository's rules. Only a rule's last occurrence counts.
            tuple(dict.fromkeys(reversed(rules)))[::-1],
            "sha256" if hash_name == b"sha256" else "sha1",
            storage == b"reftable",
            self._real_path,
            frozenset(self._included),
        )

    async def _visit(self, path: bytes, env: Mapping[str, str], *, conditional: bool) -> None:
        """Read a file and all that it includes, so that git opens no file that was not checked."""
        try:
            content = await self._disk.run(partial(self._files.read_if, _OF_INTEREST, path))
        except PermissionDenied as denied:
            if not conditional:
                raise
            self._denied.append(denied)
            return
        for key, value in await _parse(path, content, env) if content else ():
            if key.startswith(b"include"):
                self._included.append(included := os.path.join(os.path.dirname(path), value))
                if len(self._included) > _MAX_INCLUDES:
                    cause = f"its includes form a loop, or exceed {_MAX_INCLUDES}"
                    raise unreadable_config(path, cause)
                only_if = key.startswith(b"includeif")
                if only_if and not self._real_path:
                    await self._disk.run(self._record_conditions)
                await self._visit(included, env, conditional=conditional or only_if)
            elif path == self._repo.path + b"/config":
                self._extensions[key] = value

    def _record_conditions(self) -> None:
        """Record what an includeIf depends on: the real path, and HEAD, even if edited in place."""
        self._real_path = os.path.realpath(self._repo.path)
        self._files.depend_on(self._repo.path + b"/HEAD")

    async def _ask_about_repo(self, env: Mapping[str, str], *args: str) -> _Entries:
        shown = readable(self._repo.path)
        try:
            return await _ask_git([f"--git-dir={os.fsdecode(self._repo.path)}", *args], env)
        except _GitError as error:
            stderr = error.stderr
        if self._denied and b"Permission denied" in stderr:
            named = (c for c in self._denied if b"'%s'" % c.path in stderr)
            raise next(named, self._denied[0])
        if _TOO_NEW.search(stderr):
            raise Failure(
                Code.SOURCE_UNSUPPORTED,
                f"{shown} is too new for the installed git: {quote(stderr)}",
                "Put the git that the server uses first in the daemon's PATH. "
                "Reftables need git 2.45.",
            )
        # git's error quotes a value that it rejects, which may come from another user's file.
        hide_stderr = self._included and not is_trusted(self._repo.owner)
        raise Failure(
            Code.SOURCE_UNREADABLE,
            f"git cannot read {shown}" + ("" if hide_stderr else f": {quote(stderr)}"),
            CHECK_SOURCE,
        )


async def _parse(path: bytes, content: bytes, env: Mapping[str, str]) -> _Entries:
    """Parse the includes and extensions of one file. git gets it on stdin, and opens no file."""
    args = ["config", "--file=-", "--no-includes", "--type=path", "-z", "--get-regexp", _FILE_KEYS]
    alone = {**env, "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    try:
        return await _ask_git(args, alone, content)
    except _GitError as error:
        line = re.search(rb"bad config line (\d+)", error.stderr)
        cause = f"line {int(line[1])} is not valid" if line else "git rejects its includes"
        raise unreadable_config(path, cause) from None


class _GitError(Exception):
    def __init__(self, stderr: bytes) -> None:
        self.stderr = stderr


async def _ask_git(args: list[str], env: Mapping[str, str], stdin: bytes = b"") -> _Entries:
    """Run git, and parse its output as the (key, value) pairs of `git config -z`."""
    output = b""
    async with start_git(args, env, timeout=_TIMEOUT, stdin=stdin) as git:
        while piece := await git.read():
            output += piece
            if len(output) > _MAX_OUTPUT:
                raise _GitError(b"the entries of its config exceed " + size(_MAX_OUTPUT).encode())
        status = await git.status()
    # `git config` exits 1, in silence, when no key matches.
    if status != 0 and (status != 1 or git.stderr):
        raise _GitError(git.stderr or b"git was killed")
    entries = (entry.partition(b"\n") for entry in output.split(b"\0") if entry)
    return [(key, value) for key, _, value in entries]
