"""Runs git on one repository, with no hook, no config but the repository's own, and no network."""

import glob
import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import IO, Self

from mirrord import users
from mirrord.errors import Failure
from mirrord.gitwire.reader import MAX_OUTPUT_BYTES
from mirrord.model.codes import Code
from mirrord.model.refs import Hash, Refs, Update
from mirrord.text import quote

_GIT = shutil.which("git") or "git"
_ENV = {
    "PATH": os.environ.get("PATH", os.defpath),
    "LC_ALL": "C",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    # A target is reached only through a connection to the daemon that git inherits.
    "GIT_ALLOW_PROTOCOL": "fd",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    # New repositories get the format that their config will name, whatever git's default is.
    "GIT_DEFAULT_REF_FORMAT": "files",
}
_CONFIG = (
    *(f"core.hooksPath={os.devnull}", "gc.auto=0", "maintenance.auto=false"),
    # These caches can be damaged themselves, and can hide that an object is missing.
    *("core.commitGraph=false", "core.multiPackIndex=false", "pack.useBitmaps=false"),
)
# The end of a new repository's config, after the start of its section `core`.
_FORMATS = {
    "sha1": b"\trepositoryformatversion = 0\n",
    "sha256": b"\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n",
}

# The files that a failed or interrupted fetch leaves behind.
PARTIAL_PACKS = b"objects/pack/tmp_*"
Args = Sequence[str | bytes]


class GitFailed(Failure):
    def __init__(self, command: str, stderr: bytes) -> None:
        super().__init__(Code.RESTORE_FAILED, f"git {command} failed: {quote(stderr)}")
        self.stderr = stderr


@contextmanager
def running(
    git_dir: bytes | None,
    args: Args,
    stdin: bytes | IO[bytes] = b"",
    *,
    config: Sequence[str] = (),
    connection: int | None = None,
) -> Iterator[IO[bytes]]:
    """Yield git's output, which the block must read to its end. Raises GitFailed afterwards."""
    options: list[str | bytes] = [b"--git-dir=" + git_dir] if git_dir else []
    options += [word for setting in (*_CONFIG, *config) for word in ("-c", setting)]
    with _as_file(b"") as stderr, ExitStack() as closing:
        if stdin and isinstance(stdin, bytes):
            stdin = closing.enter_context(_as_file(stdin))
        with users.for_child():
            git = subprocess.Popen(
                [_GIT, *options, *args],
                stdin=subprocess.DEVNULL if isinstance(stdin, bytes) else stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=_ENV,
                cwd="/",
                pass_fds=() if connection is None else (connection,),
            )
        with git:
            assert git.stdout
            try:
                yield git.stdout
            except BaseException:
                git.terminate()
                raise
        if git.returncode:
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES))
            raise GitFailed(str(args[0]), stderr.read())


def run(git_dir: bytes | None, args: Args, stdin: bytes | IO[bytes] = b"") -> bytes:
    """Return all of git's output. Raises GitFailed."""
    with running(git_dir, args, stdin) as output:
        return output.read()


def matching(directory: bytes, *patterns: bytes) -> list[bytes]:
    """The paths that match these glob patterns, which are relative to the directory."""
    top = glob.escape(directory) + b"/"
    return [path for pattern in patterns for path in glob.glob(top + pattern, recursive=True)]


def _as_file(content: bytes) -> IO[bytes]:
    """A temporary file. With a pipe, git and this process could wait for each other."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    file.write(content)
    file.seek(0)
    return file


def revisions(wants: Iterable[bytes], haves: Iterable[bytes] = ()) -> bytes:
    return b"".join([*(want + b"\n" for want in wants), *(b"^%s\n" % have for have in haves)])


def hash_of(ids: Iterable[bytes]) -> Hash:
    return "sha256" if 64 in map(len, ids) else "sha1"


class Repo:
    def __init__(self, path: bytes) -> None:
        self.path = path

    @classmethod
    def create(
        cls,
        path: bytes,
        hash_name: Hash,
        borrows_from: Sequence["Repo"] = (),
        *,
        trusts_refs: bool = False,
    ) -> Self:
        """Make an empty repository, which can read the objects of others.

        With `trusts_refs`, a fetch leaves out what the others' refs reach, so they must be whole.
        """
        # What `git init --bare` makes (gitrepository-layout). `objects` comes last, since a later
        # restore takes a directory that has it for a repository.
        for directory in (b"/refs/heads", b"/refs/tags"):
            os.makedirs(path + directory, exist_ok=True)
        with open(path + b"/HEAD", "wb") as head, open(path + b"/config", "wb") as config:
            head.write(b"ref: refs/heads/master\n")
            config.write(b"[core]\n\tbare = true\n" + _FORMATS[hash_name])
        for directory in (b"/objects/pack", b"/objects/info"):
            os.makedirs(path + directory, exist_ok=True)
        if borrows_from:
            with open(path + b"/objects/info/alternates", "wb") as alternates:
                alternates.writelines(other.path + b"/objects\n" for other in borrows_from)
        if borrows_from and not trusts_refs:
            with open(path + b"/config", "ab") as config:
                config.write(b"[core]\n\talternateRefsPrefixes = refs/mirrord/none/\n")
        return cls(path)

    def git(self, *args: str | bytes, stdin: bytes | IO[bytes] = b"") -> bytes:
        return run(self.path, args, stdin)

    def succeeds(self, *args: str | bytes, stdin: bytes = b"") -> bool:
        try:
            self.git(*args, stdin=stdin)
        except GitFailed:
            return False
        return True

    def refs(self, prefix: bytes = b"refs/") -> Refs:
        listing = self.git("for-each-ref", "--format=%(refname) %(objectname)", prefix)
        return dict(line.partition(b" ")[::2] for line in listing.splitlines())

    def hash(self) -> Hash:
        is_sha256 = self.git("rev-parse", "--show-object-format").strip() == b"sha256"
        return "sha256" if is_sha256 else "sha1"

    def delete_files(self, pattern: bytes) -> None:
        for path in matching(self.path, pattern):
            os.unlink(path)

    def head(self) -> bytes | None:
        """The branch that HEAD names, if it names one."""
        try:
            return self.git("symbolic-ref", "HEAD").rstrip(b"\n")
        except GitFailed:
            return None

    def head_in_file(self) -> bytes | None:
        """As `head`, for a repository that a restore has made, whose refs are known to be files."""
        with open(self.path + b"/HEAD", "rb") as file:
            content = file.read().rstrip(b"\n")
        return content.removeprefix(b"ref: ") if content.startswith(b"ref: ") else None

    def checked_out(self) -> dict[bytes, bytes]:
        """The work tree of each branch that has one. Moving the branch would not update it."""
        found, work_tree = {}, b""
        for line in self.git("worktree", "list", "--porcelain").splitlines():
            key, _, value = line.partition(b" ")
            if key == b"worktree":
                work_tree = value
            elif key == b"branch":
                found[value] = work_tree
        return found

    def update(self, updates: Sequence[Update]) -> None:
        """Make all these changes, or none if any ref no longer has its old value."""
        lines = (
            b"update %s\0%s\0%s\0" % (u.name, u.new, u.old or b"0" * len(u.new))
            if u.new
            else b"delete %s\0%s\0" % (u.name, u.old or b"")
            for u in updates
        )
        if updates:
            self.git("update-ref", "--no-deref", "--stdin", "-z", stdin=b"".join(lines))

    def present(self, ids: Iterable[bytes]) -> set[bytes]:
        listing = self.git("cat-file", "--batch-check=%(objectname)", stdin=revisions(ids))
        return {line for line in listing.splitlines() if line.isalnum()}

    def is_connected(self, wants: Collection[bytes], haves: Collection[bytes] = ()) -> bool:
        """Whether it has every object that `wants` reach and `haves` do not."""
        walk = ("rev-list", "--objects", "--quiet", "--stdin")
        return self.succeeds(*walk, stdin=revisions(wants, haves))

    def incomplete(self, wants: Set[bytes], haves: Set[bytes] = frozenset()) -> set[bytes]:
        """Those of `wants` that reach a missing object."""
        present = self.present(wants)
        found, groups = set(wants - present), [sorted(present)]
        while groups:
            if not (group := groups.pop()) or self.is_connected(group, haves):
                continue
            if len(group) == 1:
                found.update(group)
            else:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return found

    def reachable(self, wants: Set[bytes], haves: Set[bytes] = frozenset()) -> set[bytes]:
        """The objects that `wants` reach and `haves` do not, apart from missing ones."""
        walk = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any", "--stdin")
        return set(self.git(*walk, stdin=revisions(self.present(wants), haves)).split())

    def drop_unreachable(self) -> None:
        """Remove the objects that no ref needs. Anyone who knows their ids could fetch them."""
        self.delete_files(b"objects/pack/*.keep")
        self.git("repack", "-a", "-d", "-q", "-n", "--no-write-bitmap-index")

    def count_commits(self, wants: Collection[bytes], haves: Collection[bytes] = ()) -> int:
        counting = ("rev-list", "--count", "--ignore-missing", "--stdin")
        return int(self.git(*counting, stdin=revisions(wants, haves))) if wants else 0

    def descends(self, ancestor: bytes, descendant: bytes) -> bool:
        return self.succeeds("merge-base", "--is-ancestor", ancestor, descendant)

    def copy_objects_to(self, other: "Repo", wants: Set[bytes], haves: Set[bytes]) -> None:
        packing = ("pack-objects", "--revs", "--stdout", "--quiet", "--delta-base-offset")
        if wants - haves:
            with running(self.path, packing, revisions(wants, haves)) as pack:
                other.git("index-pack", "--stdin", stdin=pack)
