"""Fetches a target's refs into a scratch repository. git checks every object that arrives.

One missing or bad object fails a whole fetch. The refs are then fetched in smaller and smaller
groups, so that only those that need the object are left out.
"""

import errno
import math
import os
import re
import socket
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec import Struct

from mirrord.control import messages as m
from mirrord.errors import ConnectionLost, Failure
from mirrord.gitwire import deepening, pktline, symrefs
from mirrord.gitwire.fetch import relay_error_in
from mirrord.gitwire.reader import Reader
from mirrord.model.codes import Code
from mirrord.model.journal import HEAD
from mirrord.model.refs import BRANCHES, Hash, Refs
from mirrord.repo.refs.files import is_full_name
from mirrord.restore.context import Daemon
from mirrord.restore.git import PARTIAL_PACKS, Args, GitFailed, Repo, running
from mirrord.restore.relay import Relay
from mirrord.text import quote

_INCOMING = b"refs/mirrord/incoming/"
# git-fsck's messages about mere formatting, such as a strange time zone. Many old repositories
# have some, `git clone` accepts them, and none can make a checkout write or run anything.
_ABOUT_FORM = (
    *("badDate", "badDateOverflow", "badEmail", "badName", "badTimezone", "badFilemode"),
    *("missingEmail", "missingNameBeforeEmail", "missingSpaceBeforeDate"),
    *("missingSpaceBeforeEmail", "missingTaggerEntry", "multipleAuthors", "nullSha1"),
    *("nulInCommit", "treeNotSorted", "zeroPaddedDate", "zeroPaddedFilemode"),
)
_FSCK_MESSAGE = re.compile(rb"error: object [0-9a-f]+: (\w+): .*")
# After these, a fetch of fewer refs would only fail in the same way.
_ENDS_FETCHING = (Code.TIMEOUT, Code.RATE_LIMITED)
# `fetch_older_part` looks this many commits deep.
_DEEPEST = 2**17
_DISK_IS_FULL = tuple(os.strerror(number).encode() for number in (errno.ENOSPC, errno.EDQUOT))


class Fetched(Struct, frozen=True):
    # The target's refs, with the broken ones.
    refs: Refs
    # Why the objects of each of these refs could not be fetched.
    broken: dict[bytes, str] = {}


class Fetcher:
    """Fetches from one target. Raises a Failure if the target cannot be read at all."""

    def __init__(
        self,
        daemon: Daemon,
        mirror: int | m.RuleTarget,
        fsck_ignore: Iterable[str] = (),
        *,
        fsck: bool = True,
        most_broken: float = math.inf,
    ) -> None:
        """Without `fsck`, git still checks each object's hash, and that none is missing.

        Once `most_broken` refs have failed, the remaining ones count as broken without a try.
        """
        # The target's hash function, and its default branch, once they have been seen.
        self.hash: Hash | None = None
        self.head: bytes | None = None
        # The id of the fsck message that has made `clone` fail, if one has.
        self.fsck_message: str | None = None
        self._daemon = daemon
        self._mirror = mirror
        self._fsck = fsck
        self._most_broken = most_broken
        self._ignored = (*_ABOUT_FORM, *fsck_ignore)
        self._clone_failed = False

    def list_refs(self) -> Refs:
        refs = {}
        for line in self._run(None, ["ls-remote", "--symref"], []).splitlines():
            value, _, name = line.partition(b"\t")
            if not value.startswith(b"ref: "):
                refs[name] = value
            elif name == HEAD and is_full_name(head := value.removeprefix(b"ref: ")):
                self.head = head
        return {name: value for name, value in refs.items() if is_full_name(name)}

    def list_below(self, prefix: bytes) -> Refs:
        """`git ls-remote` cannot ask for a prefix, and a shared target has many other refs."""
        greeting = symrefs.PrefixGreeting(listing := symrefs.PrefixReader(prefix))
        with self._daemon.open_stream(m.Fetch(self._mirror)) as target:
            _read_answer(target, greeting)
            if greeting.lists_refs:
                target.sendall(symrefs.encode_request([prefix], greeting.object_format))
                _read_answer(target, listing)
            with suppress(ConnectionError):
                target.sendall(pktline.FLUSH)
        return listing.found

    def clone(self, path: bytes) -> Repo | None:
        """Make a repository of the target's refs, which is the fastest way to get them.

        Returns None if that fails; `fetch` can then find the refs that are sound.
        """
        cloning = ["clone", "--quiet", "--mirror", "--template=", "--reject-shallow"]
        try:
            self._run(None, cloning, [path])
        except GitFailed as failure:
            self._clone_failed = True
            if match := _FSCK_MESSAGE.search(failure.stderr):
                self.fsck_message = match[1].decode()
            return None
        self.head = Repo(path).head_in_file()
        return Repo(path)

    def fetch(self, repo: Repo, of_interest: Callable[[Refs], Refs] = dict) -> Fetched:
        """Give the repository the target's objects.

        If some refs are broken, only those that `of_interest` picks from the listing are fetched.
        """
        prefix = b"%s%s/" % (_INCOMING, os.urandom(4).hex().encode())

        def arrived() -> Refs:
            return {b"refs/" + n.removeprefix(prefix): v for n, v in repo.refs(prefix).items()}

        if not self._clone_failed and self._try_fetch(repo, prefix, [b"refs/*"]) is None:
            return Fetched(arrived())
        listed = of_interest(self.list_refs())
        reasons = self._fetch_in_groups(repo, prefix, listed)
        sound = arrived()
        # git skips a ref with a shallow history, and may still report success.
        lacking = listed.keys() - sound.keys()
        broken = {name: reasons.get(name, "its history is incomplete there") for name in lacking}
        return Fetched(listed | sound, broken)

    def fetch_branches(self, repo: Repo, listed: Refs) -> dict[bytes, str]:
        """Fetch only these refs, under their own names. Returns why each one that failed has.

        `repo` must have the target's hash function, which the length of a listed value shows.
        """
        if (reason := self._try_fetch(repo, b"refs/", listed) if listed else None) is None:
            return {}
        if len(listed) == 1:
            return dict.fromkeys(listed, reason)
        return self._fetch_in_groups(repo, b"refs/", listed)

    def fetch_older_part(self, repo: Repo, tip: bytes) -> bytes | None:
        """Fetch what is below the oldest commit that the target cannot serve, on a linear branch.

        Returns the newest commit that has arrived, if any. It takes about 40 requests.
        """
        arrived: list[bytes] = []

        def ask(
            depth: int, shallow: bytes | None, write: Callable[[bytes], object]
        ) -> bytes | None:
            greeting, answer = symrefs.VersionReader(), deepening.DeepeningReader(write)
            with self._daemon.open_stream(m.Fetch(self._mirror)) as target:
                _read_answer(target, greeting)
                target.sendall(deepening.encode_request(greeting, tip, depth, shallow, arrived))
                _read_answer(target, answer)
            return answer.at_depth

        def is_sound_below(depth: int) -> bool:
            with suppress(Failure, ConnectionError), tempfile.TemporaryFile(dir=repo.path) as pack:
                if (commit := ask(depth + 1, None, len)) is None:
                    return True
                ask(deepening.ALL, ask(depth, None, len), pack.write)
                pack.seek(0)
                repo.git("index-pack", "--stdin", stdin=pack)
                if repo.is_connected([commit]):
                    arrived[:] = [commit]
                    return True
            repo.delete_files(PARTIAL_PACKS)
            return False

        bisect_left(range(1, _DEEPEST), True, key=is_sound_below)
        return arrived[0] if arrived else None

    def _fetch_in_groups(self, repo: Repo, prefix: bytes, listed: Refs) -> dict[bytes, str]:
        """Halve a group that fails, and double the next after one that succeeds.

        The default branch goes first and alone, since the other refs share most of its objects.
        Returns the cause for each ref that could not be fetched.
        """
        names = sorted(listed, key=lambda name: (name != self.head, not name.startswith(BRANCHES)))
        failed_values: dict[bytes, str] = {}
        start, size = 0, 1
        while group := names[start : start + size]:
            if len(failed_values) >= self._most_broken:
                failed_values = {
                    listed[n]: "it was not tried" for n in names[start:]
                } | failed_values
                break
            untried = [name for name in group if listed[name] not in failed_values]
            reason = self._try_fetch(repo, prefix, untried) if untried else None
            if reason and len(group) > 1:
                size = len(group) // 2
                continue
            if reason:
                failed_values[listed[group[0]]] = reason
            elif untried:
                size = len(names) if start == 0 else 2 * size
            start += len(group)
        return {name: failed_values[v] for name, v in listed.items() if v in failed_values}

    def _try_fetch(self, repo: Repo, prefix: bytes, names: Iterable[bytes]) -> str | None:
        """Returns why the fetch has failed, or None."""
        fetching = ["fetch", "--no-tags", "--no-write-fetch-head", "--stdin", "--quiet"]
        refspecs = b"".join(b"+%s:%s%s\n" % (n, prefix, n.removeprefix(b"refs/")) for n in names)
        try:
            self._run(repo.path, fetching, [], refspecs)
        except GitFailed as failure:
            repo.delete_files(PARTIAL_PACKS)
            return _reason_for(failure)
        return None

    def _run(
        self, git_dir: bytes | None, before_url: Args, after_url: Args, stdin: bytes = b""
    ) -> bytes:
        """Raises GitFailed if a fetch of fewer refs may succeed, and otherwise a plain Failure."""
        config = [f"transfer.fsckObjects={self._fsck}", "fetch.unpackLimit=1"]
        config += [f"fetch.fsck.{message}=ignore" for message in self._ignored]
        with Relay(self._daemon.open_stream(m.Fetch(self._mirror))) as relay:
            connection = relay.for_git.fileno()
            args = [*before_url, f"fd::{connection}", *after_url]
            try:
                with running(git_dir, args, stdin, config=config, connection=connection) as output:
                    relay.start()
                    return output.read()
            except GitFailed as failure:
                problem = relay_error_in(failure.stderr)
                if problem and problem.code in _ENDS_FETCHING:
                    raise Failure(problem.code, problem.message, "Run the command again.") from None
                if any(words in failure.stderr for words in _DISK_IS_FULL):
                    raise Failure(failure.problem.code, failure.problem.message) from None
                raise
            finally:
                self.hash = "sha256" if b"object-format=sha256" in relay.greeting else "sha1"


def _read_answer(target: socket.socket, reader: Reader) -> None:
    while not reader.done:
        if not (data := target.recv(2**16)):
            raise ConnectionLost("it closed before the end of its answer")
        reader.feed(data)


def _reason_for(failure: GitFailed) -> str:
    if match := _FSCK_MESSAGE.search(failure.stderr):
        return (
            f"an object fails git's checks: {quote(match[0])}. "
            f"To accept it anyway, add --fsck-ignore {match[1].decode()}."
        )
    return (relay_error_in(failure.stderr) or failure.problem).message
