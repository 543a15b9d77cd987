"""Brings gitolite back into service, from its saved files and its restored gitolite-admin."""

import os
import pwd
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from mirrord import users
from mirrord.errors import Failure
from mirrord.hooks import servers
from mirrord.model.codes import Code
from mirrord.model.outcome import Behind
from mirrord.model.saved_settings import GitoliteHome
from mirrord.model.source_files import SourceFile, SourceFiles
from mirrord.repo.servers import gitolite
from mirrord.restore.destination import make_directories
from mirrord.restore.report import Report, some_of
from mirrord.restore.unpacking import files
from mirrord.setup import change
from mirrord.text import count, readable, shell_word
from mirrord.users import acting_as

_AGAIN = "and run this command again."
_COPIES = b"mirrord-recorded"
_SEARCH_PATH = b"/usr/local/bin:/usr/bin:/bin"
# Runs in the home, as its owner. $1 is gitolite-admin.
_REBUILD = """
umask 027
mkdir -p .gitolite/logs
test -e .gitolite.rc || gitolite print-default-rc | sed s/0077/0027/ >.gitolite.rc
git --git-dir="$1" --work-tree=.gitolite read-tree --reset -u HEAD
if test -x .gitolite/hooks/common/update && test -x .gitolite/hooks/gitolite-admin/post-update
then
    # `gitolite setup` would also replace the repositories' own hooks with the common ones.
    gitolite compile
    gitolite trigger POST_COMPILE
else
    gitolite setup
fi
"""


def to_rebuild(repos: Iterable[bytes], saved: Sequence[GitoliteHome]) -> list[GitoliteHome]:
    """The gitolite servers among these repositories that do not run from their gitolite-admin."""
    known = {home.admin_repo: home for home in saved}
    homes = []
    for repo in filter(gitolite.is_admin_repo, repos):
        if repo in known:
            homes.append(known[repo])
        elif path := gitolite.default_home(repo):
            homes.append(GitoliteHome(path, 0o750, repo, SourceFiles()))
    return [
        home
        for home in homes
        if not os.path.exists(home.path + b"/.gitolite/conf/gitolite.conf-compiled.pm")
        or not os.path.exists(_index_of(home))
    ]


def describe(home: GitoliteHome) -> str:
    saved = count(sum(entry.kind != "directory" for entry in home.files.entries), "file")
    return (
        f"gitolite in {readable(home.path)}: write {saved}, and run it to let in the users "
        "of gitolite-admin"
    )


def rebuild(home: GitoliteHome, uid: int, gid: int, socket: Path, report: Report) -> None:
    """Raises a Failure or OSError, after which it can be repeated.

    `uid` and `gid` are those in gitolite-admin's snapshot. The disk is not asked for them, since
    that user's files are programs, and a link at the repository's path could lead to root's.
    """
    hook = os.path.realpath(home.admin_repo + b"/hooks/update")
    if not home.files.entries and hook != home.path + b"/.gitolite/hooks/common/update":
        report.result = "unchanged"
        report.notes.append("No gitolite ran here; the repository only has that name.")
        return
    if os.stat(home.admin_repo).st_uid != uid:
        cause = f"{readable(home.admin_repo)} belongs to another user than in its snapshot"
        raise Failure(Code.RESTORE_FAILED, cause, f"Move it aside, {_AGAIN}")
    if not os.path.lexists(home.path):
        above = os.geteuid(), os.getegid(), 0o755
        make_directories(home.path, {home.path: (uid, gid, home.mode)}, above)
    with acting_as(uid, gid):
        _write_files(home, uid, report)
    try:
        _run_gitolite(home, uid, gid, report)
    except BaseException:
        with acting_as(uid, gid), suppress(FileNotFoundError):
            os.unlink(_index_of(home))
        raise
    # The owner's programs have run, and may have replaced the home with a link.
    with acting_as(uid, gid):
        failures = servers.change_server("gitolite", Path(os.fsdecode(home.path)), socket).failures
    report.missing += (Behind("mirrord's hook", each.problem.message) for each in failures)
    report.notes.append("gitolite has its access rules and its users' keys again.")
    report.new = True
    report.conclude()


def _index_of(home: GitoliteHome) -> bytes:
    """gitolite's checkouts write this file, and no snapshot has it."""
    return home.admin_repo + b"/index"


def _write_files(home: GitoliteHome, owner: int, report: Report) -> None:
    """A file that is here already stays."""

    def write(directory: bytes, entries: Iterable[SourceFile]) -> None:
        absent = [e for e in entries if not os.path.lexists(os.path.join(directory, e.path))]
        given = (files.Entry(e.path, e.kind, e.mode, [e.content]) for e in absent)
        files.write(directory, given, report.missing)

    report.missing += (Behind(readable(each.path), each.reason) for each in home.files.left_out)
    if not home.files.entries:
        why = "they were not saved at that time, so gitolite's defaults stand in for absent ones"
        report.missing.append(Behind(".gitolite.rc and the common hooks", why))
    present = gitolite.read_home(home.admin_repo, owner)
    here = {entry.path: entry.content for entry in present.files.entries} if present else {}
    write(home.path, home.files.entries)
    if differing := [e for e in home.files.entries if here.get(e.path, e.content) != e.content]:
        # A new directory each time, since an earlier run may have restored another snapshot.
        os.makedirs(top := os.path.join(home.path, _COPIES), 0o700, exist_ok=True)
        write(copies := tempfile.mkdtemp(prefix=b"", dir=top), differing)
        why = f"this machine's version stays. Replace it with the one in {readable(copies)}"
        report.missing.append(Behind(some_of(entry.path for entry in differing), why))


def _run_gitolite(home: GitoliteHome, uid: int, gid: int, report: Report) -> None:
    search_path = home.path + b"/bin:" + _SEARCH_PATH
    if not shutil.which("gitolite", path=os.fsdecode(search_path)):
        hint = f"Install it, without an administrator's key or `gitolite setup`, {_AGAIN}"
        raise Failure(Code.RESTORE_FAILED, "gitolite is not installed", hint)
    environment = [b"HOME=" + home.path, b"PATH=" + search_path]
    with suppress(KeyError):
        user = pwd.getpwuid(uid)
        environment.append(b"USER=" + os.fsencode(user.pw_name))
        if os.path.realpath(os.fsencode(user.pw_dir)) != home.path:
            command = f"usermod --home {shell_word(home.path)} -- {shell_word(user.pw_name)}"
            report.missing.append(Behind("logins", f"its user has another home. Run `{command}`"))
    # In a session of its own, the owner's code cannot type into root's terminal. Root's environment
    # is cleared first, since the owner can read that of any process of theirs.
    prefix = ["setsid", "--wait", "env", "-i"]
    if os.geteuid() == 0:
        prefix += users.run_as(uid, gid)
    script = ("sh", "-ec", _REBUILD, "sh", home.admin_repo)
    try:
        change.run([*prefix, "env", "-C", home.path, *environment, *script], "gitolite")
    except Failure as failure:
        # A failed report shows only its error, and these are the likely causes.
        causes = "".join(f"{each.ref}: {each.reason}.\n" for each in report.missing)
        hint = f"{causes}Correct that in {readable(home.path)}, {_AGAIN}"
        raise Failure(Code.RESTORE_FAILED, failure.problem.message, hint) from None
