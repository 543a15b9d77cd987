"""Nothing is sent while a file that decides which refs are hidden cannot be read."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from mirrord.errors import Failure
from mirrord.model.mirror import Repository
from mirrord.repo import stat_cache
from mirrord.repo.config import reader as config_reader
from mirrord.repo.source import Source
from tests.conftest import require
from tests.support.daemon import bound_by_file_modes, code
from tests.support.repos import Repo, owned_by

OWNER, STRANGER = 4001, 4002
HIDE = "[uploadpack]\nhideRefs = refs/secret\n"
HIDDEN = (b"refs/secret",)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def with_secret(path):
    repo = Repo(path)
    repo.commit()
    repo.commit("refs/secret/plan")
    return repo


def served_by_gitea(repo, app_ini, server="gitea"):
    line = f'/usr/local/bin/{server} hook --config="{app_ini}" post-receive'
    write(repo.path / "hooks/post-receive.d" / server, f"#!/usr/bin/env bash\n{line}\n")
    return repo


def reader(repo):
    status = os.stat(repo)
    return Source(Repository(1, os.fsencode(repo), status.st_uid, status.st_ino))


async def rules_of(source):
    return (await source.read()).snapshot.hide_rules


async def problem_of(repo):
    with pytest.raises(Failure) as failure:
        await reader(repo).read()
    assert failure.value.problem.code == "source_unreadable"
    return failure.value.problem


@pytest.fixture
def home(folder, monkeypatch):
    """Of the user who runs the tests."""
    monkeypatch.setenv("HOME", str(folder / "home"))
    (folder / "home").mkdir()
    return folder / "home"


class Machine:
    """A Gitea whose user is OWNER, and a daemon that is another user and has an /etc of its own."""

    def __init__(self, folder, new_daemon):
        self.folder = folder
        etc = folder / "etc"
        write(etc / "passwd", f"root:x:0:0::/:\ngit:x:{OWNER}:{OWNER}::{folder}/home:\n")
        write(etc / "gitconfig", "")
        shutil.copy("/etc/ld.so.cache", etc)
        shutil.copytree("/etc/ssl/certs", etc / "ssl/certs", symlinks=True)  # pygit2 needs them
        mount = f'mount --bind {etc} /etc && exec "$@"'
        self.inside = ["unshare", "--mount", "sh", "-c", mount, "-"]
        self.source = with_secret(folder / "gitea/data/gitea-repositories/acme/app.git")
        served_by_gitea(self.source, write(folder / "gitea/custom/conf/app.ini", ""))
        write(folder / "gitea/data/home/.gitconfig", "")
        write(folder / "home/.config/git/config", "[include]\npath = ~/included\n")
        write(folder / "home/included", "")
        write(folder / "home/.gitconfig", "")
        self.daemon = new_daemon(prefix=[*self.inside, *bound_by_file_modes()])

    def start(self):
        for name in ("gitea", "home", "etc/gitconfig"):
            owned_by(OWNER, self.folder / name)
        return self.daemon.start()

    def commit(self):
        commit = self.source.commit()
        owned_by(OWNER, self.source)
        return commit


@pytest.fixture
def machine(folder, new_daemon, root):
    require(shutil.which("setfacl"), "acl")
    return Machine(folder, new_daemon)


REPO = "gitea/data/gitea-repositories/acme/app.git"


@pytest.mark.parametrize(
    ("hiding", "closed"),
    [
        ("etc/gitconfig", "etc/gitconfig"),
        ("home/.gitconfig", "home/.gitconfig"),
        ("home/.gitconfig", "home"),
        ("home/.config/git/config", "home/.config"),
        ("home/included", "home/included"),
        (f"{REPO}/config", f"{REPO}/config"),
        ("gitea/data/home/.gitconfig", "gitea/data/home/.gitconfig"),
        ("gitea/data/home/.gitconfig", "gitea/data/home"),
        ("gitea/data/home/.gitconfig", f"{REPO}/hooks"),
    ],
)
def test_a_closed_file_stops_the_mirror_until_the_hint_is_followed(
    machine, https, folder, hiding, closed
):
    with open(folder / hiding, "a") as file:
        file.write(HIDE)
    mirror = machine.start().add(machine.source, https, "--no-hook")
    mirror.until("synced")
    before, commit = mirror.target.refs(), machine.commit()
    (folder / closed).chmod(0o700 if (folder / closed).is_dir() else 0o600)

    error = mirror.sync()["error"]
    assert (error["code"], mirror.target.refs()) == ("source_unreadable", before)
    assert f"/{closed}" in error["message"]
    [command] = re.findall("`(.*?)`", error["hint"])
    subprocess.run([*machine.inside, "sh", "-c", command], check=True)
    assert (folder / closed).stat().st_mode & 0o077 == (
        0o10 if (folder / closed).is_dir() else 0o40
    )
    assert mirror.sync()["state"] == "synced"
    assert mirror.target.refs() == {"refs/heads/main": commit}


@pytest.mark.parametrize(
    ("uid", "gid", "mode", "command"),
    [(OWNER, 0, 0o600, "chmod g+r"), (0, OWNER, 0o040, "chmod u+r")],
)
def test_the_hint_uses_the_files_mode_where_that_is_enough(
    machine, https, folder, uid, gid, mode, command
):
    mirror = machine.start().add(machine.source, https, "--no-hook")
    file = (folder / "home/.gitconfig").rename(folder / "home/it's linked")
    (folder / "home/.gitconfig").symlink_to(file)
    os.chown(file, uid, gid)
    file.chmod(mode)
    [printed] = re.findall("`(.*?)`", mirror.sync()["error"]["hint"])
    assert printed.startswith(command)
    subprocess.run(printed, shell=True, check=True)
    assert mirror.sync()["state"] == "synced"


def test_a_closed_conditional_include_matters_only_where_it_applies(machine, https, folder):
    write(folder / "home/.gitconfig", '[includeIf "onbranch:work"]\npath = work\n')
    write(folder / "home/work", HIDE).chmod(0o600)
    mirror = machine.start().add(machine.source, https, "--no-hook")
    assert mirror.sync()["state"] == "synced"
    (machine.source.path / "HEAD").write_text("ref: refs/heads/work\n")
    view = mirror.sync()
    assert code(view) == "source_unreadable"
    assert f":r {folder}/home/work`" in view["error"]["hint"]


@pytest.mark.parametrize("name", ["private", "closed/file"])
def test_no_hint_offers_to_open_a_strangers_file(machine, https, folder, name):
    mirror = machine.start().add(machine.source, https, "--no-hook")
    write(folder / "stranger" / name, HIDE)
    (owned_by(STRANGER, folder / "stranger") / Path(name).parts[0]).chmod(0o700)
    write(folder / "home/included", f"[include]\npath = {folder}/stranger/{name}\n")
    error = mirror.sync()["error"]
    assert error["code"] == "source_unreadable"
    assert "`" not in error["hint"]


@pytest.mark.parametrize(
    ("content", "mode"),
    [
        ("[include]\npath = /dev/zero/../hunter2\n[git]\nHOME_PATH = /hunter2\n", 0o600),
        ("[core]\nbare = hunter2\n[include\nhunter2", 0o644),
    ],
)
@pytest.mark.parametrize("named_by", ["include", "hook"])
async def test_no_error_shows_what_a_strangers_file_holds(folder, root, content, mode, named_by):
    theirs = owned_by(STRANGER, write(folder / "theirs", content))
    theirs.chmod(mode)
    repo = with_secret(folder / "a/b/c/app.git")
    if named_by == "hook":
        served_by_gitea(repo, theirs)
    else:
        write(repo.path / "config", f"[include]\npath = {theirs}\n")
    assert "hunter2" not in repr(await problem_of(owned_by(OWNER, repo)))


@pytest.mark.parametrize("name", [".gitconfig", "included", "app.ini"])
@pytest.mark.parametrize(
    "make",
    [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero"), lambda p: p.symlink_to(p)],
    ids=["pipe", "folder", "device", "loop"],
)
async def test_what_is_no_file_is_named_and_not_waited_for(folder, home, name, make):
    repo = with_secret(folder / "app.git")
    repo.git("config", "include.path", "~/included")
    if name == "app.ini":
        served_by_gitea(repo, home / name)
    make(home / name)
    assert f"cannot read {home / name}," in (await problem_of(repo)).message


async def test_a_loop_of_includes_and_a_broken_line_are_named(folder, home):
    repo = with_secret(folder / "app.git")
    write(home / ".gitconfig", "[include]\n" + "path = .gitconfig\n" * 50)
    assert "form a loop" in (await problem_of(repo)).message
    write(home / ".gitconfig", HIDE + "[broken\n")
    assert re.search(r"\.gitconfig, .*line 3", (await problem_of(repo)).message)


# Where the repositories, app.ini and the home are here; app.ini as the hook names it; its text.
LAYOUTS = {
    "default": ("g/data/gitea-repositories", "g/custom/conf/app.ini", "g/data/home", None, ""),
    "package": (
        *("repos", "etc/app.ini", "work/state/home", None),
        "WORK_PATH = {here}/work\r\n[server]\r\n;APP_DATA_PATH = no\r\nAPP_DATA_PATH = state ; x",
    ),
    "own home": (
        *("repos", "etc/app.ini", "git #1", None),
        '[server]\nHOME_PATH = no\n[git]\n  HOME_PATH = "{here}/git #1"\n',
    ),
    "image": (
        *("v/git/repositories", "v/gitea/conf/app.ini", "v/gitea/h", "/absent/gitea/conf/app.ini"),
        "[repository]\nROOT = /absent/git/repositories\n"
        "[server]\nAPP_DATA_PATH = /absent/gitea\n[git]\nHOME_PATH = h\n",
    ),
    "rootless image": ("v/git/repositories", "config/app.ini", "v/home", "/absent/app.ini", ""),
}


@pytest.mark.parametrize("server", ["gitea", "forgejo"])
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_the_config_in_the_servers_home_is_heeded(folder, home, layout, server):
    repositories, app_ini, servers_home, named, text = LAYOUTS[layout]
    write(folder / app_ini, text.format(here=folder))
    repo = with_secret(folder / repositories / "acme/app.git")
    served_by_gitea(repo, named or folder / app_ini, server)
    write(home / ".gitconfig", "[transfer]\nhideRefs = refs/owners\n")
    write(folder / servers_home / ".gitconfig", "[include]\npath = ~/more\n")
    write(folder / servers_home / "more", HIDE)
    assert await rules_of(reader(repo)) == (b"refs/owners", *HIDDEN)


async def test_a_servers_home_that_is_not_found_can_be_linked(folder, home):
    app_ini = write(folder / "g/custom/conf/app.ini", "[git]\nHOME_PATH = ../away\n")
    repo = served_by_gitea(with_secret(folder / "v/repos/acme/app.git"), app_ini)
    [place] = re.findall(r"Make (\S+) a link", (await problem_of(repo)).hint)
    os.symlink(write(folder / "elsewhere/.gitconfig", HIDE).parent, place)
    assert await rules_of(reader(repo)) == HIDDEN


async def test_a_forgejo_with_central_hooks_is_known_by_its_home(folder, home):
    repo = with_secret(folder / "data/forgejo-repositories/acme/app.git")
    write(folder / "data/home/hooks/post-receive.d/gitea", "")
    write(folder / "data/home/.gitconfig", HIDE)
    snapshot = (await reader(repo).read()).snapshot
    assert (snapshot.hide_rules, snapshot.mark) == (HIDDEN, "private")


@pytest.fixture
def gits(monkeypatch):
    """The gits that were started. Files count as settled at once, so that readings are cached."""
    started, start_git = [], config_reader.start_git

    def counted(args, *rest, **options):
        started.append(args)
        return start_git(args, *rest, **options)

    monkeypatch.setattr(config_reader, "start_git", counted)
    monkeypatch.setattr(config_reader, "_SYSTEM_GIT", True)
    monkeypatch.setattr(config_reader, "_SYSTEM_FILE", os.fsencode(os.devnull))
    monkeypatch.setattr(stat_cache, "_SETTLING_NS", -(10**10))
    return started


async def test_plain_config_starts_no_git(folder, home, gits):
    repo = with_secret(folder / "g/data/gitea-repositories/acme/app.git")
    served_by_gitea(repo, write(folder / "g/custom/conf/app.ini", ""))
    write(folder / "g/data/home/.gitconfig", "[user]\nname = Gitea\n")
    (home / ".gitconfig").symlink_to(os.devnull)
    assert (await rules_of(reader(repo)), gits) == ((), [])


@pytest.mark.parametrize("name", ["home/.gitconfig", "home/included", "g/data/home/.gitconfig"])
async def test_the_cache_and_the_sweep_notice_a_file_that_appears_changes_or_goes(
    folder, home, gits, name
):
    repo = with_secret(folder / "g/data/gitea-repositories/acme/app.git")
    served_by_gitea(repo, write(folder / "g/custom/conf/app.ini", ""))
    (folder / "g/data/home").mkdir()
    repo.git("config", "include.path", str(home / "included"))
    source, file = reader(repo), folder / name
    await source.read()
    for change, rules in [
        (lambda: write(file, HIDE), HIDDEN),
        (lambda: write(file, HIDE.replace("secret", "x")), (b"refs/x",)),
        (file.unlink, ()),
    ]:
        gits.clear()
        vouched = (await source.read()).stamp
        assert (stat_cache.is_unchanged(source.repo.path, vouched), gits) == (True, [])
        change()
        assert not stat_cache.is_unchanged(source.repo.path, vouched)
        assert await rules_of(source) == rules


def test_the_sweep_notices_a_folder_that_closes_where_no_file_was(machine, https, folder):
    shutil.rmtree(folder / "home/.config/git")
    machine.source.git("config", "transfer.hideRefs", "refs/secret")
    machine.daemon.configure(sweep_interval="50ms")
    daemon = machine.start()
    mirror = daemon.add(machine.source, https, "--no-hook")
    mirror.until("synced")
    daemon.wait(lambda: daemon.sql("SELECT stamp FROM repository") != [(None,)])
    (folder / "home/.config").chmod(0o700)
    assert code(mirror.until("retrying")) == "source_unreadable"
    (folder / "home/.config").chmod(0o755)
    mirror.until("synced")


def test_app_ini_may_stay_closed_while_the_servers_home_is_in_its_usual_place(
    machine, https, folder
):
    write(folder / "gitea/data/home/.gitconfig", HIDE)
    (folder / "gitea/custom/conf/app.ini").chmod(0o600)
    mirror = machine.start().add(machine.source, https, "--no-hook")
    assert mirror.until("synced")["refs"]["left_out"] == 1
    (folder / "gitea/data/home").rename(folder / "gitea/elsewhere")
    assert "app.ini" in mirror.sync()["error"]["message"]
