"""The changes that let the daemon read a server's repositories, now and after later pushes."""

import grp
import os
import pwd
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from mirrord import tally, users
from mirrord.control.messages import DaemonView
from mirrord.errors import Failure
from mirrord.files import opened, read_small_file
from mirrord.model.codes import Code
from mirrord.model.refs import directories_above
from mirrord.repo.servers import gitolite
from mirrord.setup import modes
from mirrord.setup.change import Change, run, shown
from mirrord.setup.modes import Need
from mirrord.setup.server import Server
from mirrord.text import count, readable, shell_word

_MAX_CONFIG = 2**20
_UMASK = re.compile(rb"(?m)^[ \t]*UMASK\s*=>\s*(0[0-7]{2,3})\b")
_GROUP_READS = 0o050
_MAX_COMMANDS_SHOWN = 5


def changes(server: Server, daemon: DaemonView, plan: modes.Plan) -> list[Change]:
    """The changes to offer. The umask comes first, so that later pushes create readable files."""
    found = []
    if daemon.uid not in (0, server.uid) and server.uid and server.gid:
        found.append(
            _gitolite_umask(server)
            if server.kind == "gitolite"
            else _shared_repository(server, plan)
        )
    if plan.to_chmod:
        why = f"The daemon cannot read {count(len(plan.to_chmod), 'path')} that it needs."
        lines = [f"chmod g+{modes.letters(n.rights)} {shell_word(n.path)}" for n in plan.to_chmod]
        found.append(Change(why, lines, lambda: add_group_rights(plan.to_chmod)))
    others = _other_members(server, daemon)
    return [replace(change, also_admits=others) for change in found if change]


def left_to_a_person(needs: Sequence[Need], daemon: DaemonView) -> Failure:
    commands = [
        f"chmod u+{modes.letters(need.rights)} {shell_word(need.path)}"
        if need.uid == daemon.uid
        else f"setfacl -P -m u:{daemon.uid}:{modes.letters(need.rights)} {shell_word(need.path)}"
        for need in needs[:_MAX_COMMANDS_SHOWN]
    ]
    return Failure(
        Code.SOURCE_UNREADABLE,
        f"the daemon cannot read {count(len(needs), 'path')}, such as {readable(needs[0].path)}; "
        "setup changes only the group's mode on files of the server's own user and group",
        f"Give them to that user and group, or start with `{'; '.join(commands)}`. "
        "Then run the command again.",
    )


def add_group_rights(needs: Sequence[Need]) -> None:
    for need in tally.each(needs, "modes changed"):
        # git removes files all the time.
        with suppress(FileNotFoundError), _pinned(need.path, need.uid) as (handle, status):
            if status.st_gid != need.gid:
                raise _replaced(need.path)
            handle.chmod(stat.S_IMODE(status.st_mode) | need.rights << 3)


def group_name(gid: int) -> str | None:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:  # a container's group
        return None


@contextmanager
def _pinned(path: bytes, owner: int) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield a path that refers to this same file, whatever its owner renames meanwhile.

    Raises a Failure if `path` leads through a symbolic link, or if `owner` does not own the file.
    """
    with opened(path, os.O_PATH | os.O_NOFOLLOW) as descriptor:
        handle, status = Path(f"/proc/self/fd/{descriptor}"), os.fstat(descriptor)
        is_here = os.readlink(bytes(handle)).removesuffix(b" (deleted)") == path
        if not is_here or stat.S_ISLNK(status.st_mode) or status.st_uid != owner:
            raise _replaced(path)
        yield handle, status


def _replaced(path: bytes) -> Failure:
    cause = f"{readable(path)} is behind a symbolic link, or has another owner than expected"
    return Failure(Code.SETUP_FAILED, cause, "Make that change by hand, and run the command again.")


def _gitolite_rc(server: Server) -> tuple[bytes, int]:
    """The file to edit, and the owner that it must have."""
    home = bytes(server.hook_path.resolve())
    path = gitolite.rc_file(home)
    is_roots = path != os.path.join(home, gitolite.RC) and not os.lstat(path).st_uid
    return path, 0 if is_roots else server.uid


def _gitolite_umask(server: Server) -> Change | None:
    path, owner = _gitolite_rc(server)
    text = read_small_file(path, _MAX_CONFIG)
    # If a Perl hash has a key twice, the last value counts.
    match = next(reversed(list(_UMASK.finditer(text))), None)
    if not match or not int(match[1], 8) & _GROUP_READS:
        return None
    new = b"%0*o" % (len(match[1]), int(match[1], 8) & ~_GROUP_READS)

    def make() -> None:
        with _pinned(path, owner) as (handle, _), open(handle, "r+b") as file:
            if file.read(_MAX_CONFIG) != text:
                cause = f"{readable(path)} has changed meanwhile"
                raise Failure(Code.SETUP_FAILED, cause, "Run the command again.")
            file.seek(match.start(1))
            file.write(new)

    edit = f"in {readable(path)}: UMASK => {match[1].decode()} becomes UMASK => {new.decode()}"
    why = f"gitolite creates files that mirrord cannot read: its UMASK is {match[1].decode()}."
    return Change(why, [edit], make)


def _shared_repository(server: Server, plan: modes.Plan) -> Change | None:
    """Set core.sharedRepository, which overrides the umask, where refs are unreadable."""
    above_unreadable = {above for need in plan.to_chmod for above in directories_above(need.path)}
    git = ["git", "-C", "/", "config", "--file"]
    if os.geteuid() == 0:
        git = ["env", "-i", *users.run_as(server.uid, server.gid), *git]
    commands: list[list[str | bytes]] = []
    for repo in server.repos:
        if repo + b"/refs" in above_unreadable:
            with suppress(OSError):
                config = read_small_file(repo + b"/config", _MAX_CONFIG, flags=os.O_NOFOLLOW)
                if b"sharedrepository" not in config.lower():
                    commands.append([*git, repo + b"/config", "core.sharedRepository", "0640"])

    def make() -> None:
        for command in tally.each(commands, "repositories configured"):
            run(command)

    why = "The server creates files that mirrord cannot read, because of its umask."
    return Change(why, list(map(shown, commands)), make) if commands else None


def _other_members(server: Server, daemon: DaemonView) -> list[str]:
    try:
        listed = grp.getgrgid(server.gid).gr_mem
    except KeyError:
        listed = []
    return [
        readable(user.pw_name)
        for user in pwd.getpwall()
        if user.pw_uid not in (0, server.uid, daemon.uid)
        and (user.pw_gid == server.gid or user.pw_name in listed)
    ]
