"""Looks up this machine's users, and lets root work as one of them.

Root works in a repository as its owner, whose links and config could otherwise make root write
anywhere. That changes the ids of the whole process. So the daemon never does it, and restores that
run at the same time each have their own process.
"""

import os
import pwd
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mirrord.text import shell_word


def home_of(uid: int) -> bytes | None:
    """The user's home directory. None if the user has no account here, as a container's may not."""
    try:
        return os.fsencode(pwd.getpwuid(uid).pw_dir)
    except KeyError:
        return None


def own_name() -> str:
    """The name of the user who has started this process. Empty if they have no account here."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return ""


def groups_of(uid: int) -> list[int]:
    """The ids of the user's groups. Empty if the user has no account here."""
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return []
    return os.getgrouplist(user.pw_name, user.pw_gid)


@contextmanager
def acting_as(uid: int, gid: int) -> Iterator[None]:
    """Run the block with this user's permissions, if this process is root."""
    if os.geteuid() != 0:
        yield
        return
    try:
        groups = os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    except KeyError:  # a container's user
        groups = [gid]
    own_gid, own_groups = os.getegid(), os.getgroups()
    os.setgroups(groups)
    try:
        # A user namespace refuses an id that it does not map, and the process has further jobs.
        os.setegid(gid)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)


@contextmanager
def as_invoker() -> Iterator[None]:
    """Inside `acting_as`, run the block as whoever ran the command. The daemon must see them."""
    acting = os.geteuid()
    os.seteuid(os.getuid())
    try:
        yield
    finally:
        os.seteuid(acting)


@contextmanager
def for_child() -> Iterator[None]:
    """Inside `acting_as`, a program that the block starts cannot become root again.

    The block has the acting user's real ids too. Only the saved ids stay root's, and exec replaces
    those. Popen's `user` does the same, but with fork in place of vfork, which costs more than a
    short git command. Outside `acting_as` no id is set, which a restore test may not do.
    """
    groups = os.getgid(), os.getegid(), os.setresgid
    with ExitStack() as undo:
        for real, effective, change in (groups, (os.getuid(), os.geteuid(), os.setresuid)):
            if real != effective:
                change(effective, -1, -1)
                undo.callback(change, real, -1, -1)
        yield


def run_as(uid: int, gid: int) -> list[str]:
    """The start of a command line with which root runs the rest as this user."""
    return ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]


def command_line(*words: str | bytes) -> str:
    """A shell command that does what `words` say as the user who is being acted as."""
    prefix = run_as(os.geteuid(), os.getegid()) if os.geteuid() != os.getuid() else []
    return " ".join(map(shell_word, [*prefix, *words]))
