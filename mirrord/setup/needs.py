"""Lists the files that the daemon must read on a server. No symbolic link is followed."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from mirrord import tally
from mirrord.errors import Failure
from mirrord.model.mirror import Repository
from mirrord.model.refs import directories_above
from mirrord.model.source_files import NOT_IN_SNAPSHOTS
from mirrord.repo.acl import ACCESS_ACL
from mirrord.repo.config import gitea
from mirrord.repo.config.files import ConfigFiles
from mirrord.repo.locate import find_moved
from mirrord.repo.servers import gitolite
from mirrord.setup.modes import ENTER, READ, Need
from mirrord.setup.server import Server
from mirrord.users import home_of

# What a plain mirror reads in a git directory. It does not need the other hooks or the logs, which
# may contain secrets.
_TREES = (b"HEAD", b"packed-refs", b"refs", b"reftable", b"objects", b"lfs", b"shallow")
_FILES = (
    b"config",
    b"config.worktree",
    b"hooks/post-receive.d/gitea",
    b"hooks/post-receive.d/forgejo",
)
_IN_HOME = (b".gitconfig", b".config/git/config")


def for_snapshots(server: Server) -> list[bytes]:
    """What an encrypted mirror reads besides that. It too needs no logs."""
    home = bytes(server.hook_path.resolve())
    in_home = gitolite.own_files(home)[0] if server.kind == "gitolite" else []
    return [os.path.join(home, name) for name in in_home] + [
        repo + b"/" + name
        for repo in server.repos
        for name in _names_in(repo)
        if name not in _TREES and not NOT_IN_SNAPSHOTS.fullmatch(name)
    ]


def survey(server: Server, further: Iterable[bytes]) -> list[Need]:
    """List what the daemon needs. `further` adds files, or directories with all that is in them."""
    rights: dict[bytes, int] = {}

    def want(path: bytes, right: int) -> None:
        """Even for a missing file, the daemon must be able to enter the directories above."""
        for directory in directories_above(path):
            rights[directory] = rights.get(directory, 0) | ENTER
        rights[path] = rights.get(path, 0) | right

    for directory in (*server.directories, *server.repos):
        want(directory, READ)
    for home in _homes(server):
        for name in _IN_HOME:
            want(os.path.join(home, name), READ)
    trees = list(further)
    for repo in server.repos:
        trees += [repo + b"/" + name for name in _TREES]
        for name in _FILES:
            want(repo + b"/" + name, READ)
    for tree in trees:
        want(tree, READ)
    found = [
        need
        for path, right in tally.each(sorted(rights.items()), "paths checked")
        if (need := _look_at(path, right)) and os.path.normpath(path) == path
    ]
    behind_links = {path for _, path in find_moved(need.path for need in found)}
    found = [need for need in found if need.path not in behind_links]
    tops = set(trees)
    searched = tally.each([need for need in found if need.path in tops], "trees searched")
    below = (inner for need in searched for inner in _below(need))
    return found + [inner for inner in below if inner.path not in rights]


def _homes(server: Server) -> Iterator[bytes]:
    """The homes whose git config can hide refs."""
    if home := home_of(server.uid):
        # Links may be followed here, because root chose this path in the user database.
        yield os.path.realpath(home)
    if server.kind in ("gitea", "forgejo") and server.repos:
        # The daemon reports a home that cannot be found.
        with suppress(Failure):
            files = ConfigFiles(Repository(0, server.repos[0], server.uid, 0))
            yield from filter(None, [gitea.find_home(files)])


def _below(top: Need) -> Iterator[Need]:
    waiting = [top]
    while waiting:
        directory = waiting.pop()
        for name in _names_in(directory.path) if stat.S_ISDIR(directory.mode) else ():
            if need := _look_at(directory.path + b"/" + name, READ):
                waiting.append(need)
                yield need


def _names_in(directory: bytes) -> list[bytes]:
    """Empty if this user cannot list it. If the daemon cannot either, the daemon reports that."""
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def _look_at(path: bytes, rights: int) -> Need | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):
        rights |= ENTER
    elif not (stat.S_ISREG(status.st_mode) and rights == READ):
        return None
    acl = b""
    with suppress(OSError):
        acl = os.getxattr(path, ACCESS_ACL, follow_symlinks=False)
    return Need(path, rights, status.st_mode, status.st_uid, status.st_gid, acl)
