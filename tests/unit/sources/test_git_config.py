"""Finding and reading the git config files that hide a source's refs."""

import os
import re

import pytest

from mirrord.errors import Failure
from mirrord.model.mirror import Repository
from mirrord.repo import stat_cache
from mirrord.repo.config import files as config_files
from mirrord.repo.config import reader as config_reader
from mirrord.repo.source import Source
from tests.support.hidden_refs import HIDE, OWNER, STRANGER, served_by_gitea, with_secret, write
from tests.support.repos import owned_by
from tests.support.waiting import wait_for_next_ctime

HIDDEN = (b"refs/secret",)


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
def home(directory, monkeypatch):
    """An empty home for the user who runs the tests."""
    monkeypatch.setenv("HOME", str(directory / "home"))
    (directory / "home").mkdir()
    return directory / "home"


@pytest.mark.parametrize(
    ("content", "mode"),
    [
        ("[include]\npath = /dev/zero/../hunter2\n[git]\nHOME_PATH = /hunter2\n", 0o600),
        ("[core]\nbare = hunter2\n[include\nhunter2", 0o644),
    ],
)
@pytest.mark.parametrize("named_by", ["include", "hook"])
async def test_no_error_shows_what_a_strangers_file_holds(directory, root, content, mode, named_by):
    theirs = owned_by(STRANGER, write(directory / "theirs", content))
    theirs.chmod(mode)
    repo = with_secret(directory / "a/b/c/app.git")
    if named_by == "hook":
        served_by_gitea(repo, theirs)
    else:
        write(repo.path / "config", f"[include]\npath = {theirs}\n")
    assert "hunter2" not in repr(await problem_of(owned_by(OWNER, repo)))


@pytest.mark.parametrize("name", [".gitconfig", "included", "app.ini"])
@pytest.mark.parametrize(
    "make",
    [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero"), lambda p: p.symlink_to(p)],
    ids=["pipe", "directory", "device", "loop"],
)
async def test_what_is_no_file_is_named_and_not_waited_for(directory, home, name, make):
    repo = with_secret(directory / "app.git")
    repo.git("config", "include.path", "~/included")
    if name == "app.ini":
        served_by_gitea(repo, home / name)
    make(home / name)
    assert f"cannot read {home / name}," in (await problem_of(repo)).message


async def test_a_loop_of_includes_and_a_broken_line_are_named(directory, home):
    repo = with_secret(directory / "app.git")
    write(home / ".gitconfig", "[include]\n" + "path = .gitconfig\n" * 50)
    assert "form a loop" in (await problem_of(repo)).message
    write(home / ".gitconfig", HIDE + "[broken\n")
    assert re.search(r"\.gitconfig, .*line 3", (await problem_of(repo)).message)


# Each layout gives the paths of the repositories, of app.ini and of the server's home. Then come
# the path by which the hook names app.ini, if that differs, and the text of app.ini.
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
async def test_the_config_in_the_servers_home_is_heeded(directory, home, layout, server):
    repositories, app_ini, servers_home, named, text = LAYOUTS[layout]
    write(directory / app_ini, text.format(here=directory))
    repo = with_secret(directory / repositories / "acme/app.git")
    served_by_gitea(repo, named or directory / app_ini, server)
    write(home / ".gitconfig", "[transfer]\nhideRefs = refs/owners\n")
    write(directory / servers_home / ".gitconfig", "[include]\npath = ~/more\n")
    write(directory / servers_home / "more", HIDE)
    assert await rules_of(reader(repo)) == (b"refs/owners", *HIDDEN)


async def test_a_servers_home_that_is_not_found_can_be_linked(directory, home):
    app_ini = write(directory / "g/custom/conf/app.ini", "[git]\nHOME_PATH = ../away\n")
    repo = served_by_gitea(with_secret(directory / "v/repos/acme/app.git"), app_ini)
    [place] = re.findall(r"Make (\S+) a link", (await problem_of(repo)).hint)
    os.symlink(write(directory / "elsewhere/.gitconfig", HIDE).parent, place)
    assert await rules_of(reader(repo)) == HIDDEN


async def test_a_forgejo_with_central_hooks_is_known_by_its_home(directory, home):
    repo = with_secret(directory / "data/forgejo-repositories/acme/app.git")
    write(directory / "data/home/hooks/post-receive.d/gitea", "")
    write(directory / "data/home/.gitconfig", HIDE)
    snapshot = (await reader(repo).read()).snapshot
    assert (snapshot.hide_rules, snapshot.mark) == (HIDDEN, "private")


@pytest.fixture
def gits(monkeypatch):
    """Lists the git processes that start. Even fresh files are cached, so no test waits."""
    started, start_git = [], config_reader.start_git

    def counted(args, *rest, **options):
        started.append(args)
        return start_git(args, *rest, **options)

    monkeypatch.setattr(config_reader, "start_git", counted)
    monkeypatch.setattr(config_files, "_SYSTEM_GIT", True)
    monkeypatch.setattr(config_files, "_SYSTEM_FILE", os.fsencode(os.devnull))
    monkeypatch.setattr(stat_cache, "_STABLE_AFTER_NS", -(10**10))
    return started


async def test_plain_config_starts_no_git(directory, home, gits):
    repo = with_secret(directory / "g/data/gitea-repositories/acme/app.git")
    served_by_gitea(repo, write(directory / "g/custom/conf/app.ini", ""))
    write(directory / "g/data/home/.gitconfig", "[user]\nname = Gitea\n")
    (home / ".gitconfig").symlink_to(os.devnull)
    assert (await rules_of(reader(repo)), gits) == ((), [])


@pytest.mark.parametrize("name", ["home/.gitconfig", "home/included", "g/data/home/.gitconfig"])
async def test_the_cache_and_the_sweep_notice_a_file_that_appears_changes_or_goes(
    directory, home, gits, name
):
    repo = with_secret(directory / "g/data/gitea-repositories/acme/app.git")
    served_by_gitea(repo, write(directory / "g/custom/conf/app.ini", ""))
    (directory / "g/data/home").mkdir()
    repo.git("config", "include.path", str(home / "included"))
    source, file, own = reader(repo), directory / name, repo.path / "config"
    await source.read()
    for change, rules in [
        (lambda: write(file, HIDE), HIDDEN),
        (lambda: write(file, HIDE.replace("secret", "x")), (b"refs/x",)),
        (file.unlink, ()),
        (lambda: write(own, own.read_text() + HIDE), HIDDEN),
    ]:
        gits.clear()
        vouched = (await source.read()).stamp
        assert (stat_cache.is_unchanged(source.repo.path, vouched), gits) == (True, [])
        change()
        assert not stat_cache.is_unchanged(source.repo.path, vouched)
        assert await rules_of(source) == rules


@pytest.mark.parametrize(
    ("section", "name", "content"),
    [
        ("include", "info/later", HIDE),
        ('includeIf "onbranch:work"', "HEAD", "ref: refs/heads/work\n"),
    ],
)
async def test_the_sweep_notices_an_include_that_begins_to_apply(
    directory, home, gits, section, name, content
):
    repo = with_secret(directory / "app.git")
    included = repo.path / "info/later"
    write(home / ".gitconfig", f"[{section}]\npath = {included}\n")
    write(included if name == "HEAD" else included.with_name("other"), HIDE)
    source = reader(repo)
    reading = await source.read()
    assert reading.snapshot.hide_rules == ()
    assert stat_cache.is_unchanged(source.repo.path, reading.stamp)
    (repo.path / name).write_text(content)
    assert not stat_cache.is_unchanged(source.repo.path, reading.stamp)
    assert await rules_of(source) == HIDDEN


@pytest.mark.parametrize("had", [None, "hooks/pre-receive", "hooks/post-receive.d/00-mirrord"])
@pytest.mark.parametrize(
    ("hook", "rules"),
    [
        ("gitea-repositories/acme/app.git/hooks/post-receive.d/gitea", HIDDEN),
        ("gitea-repositories/acme/app.git/hooks/post-receive.d/soft-serve", ()),
        ("home/hooks/post-receive.d/forgejo", HIDDEN),
    ],
)
async def test_the_sweep_notices_a_servers_hook_that_appears_or_goes(
    directory, home, gits, had, hook, rules
):
    data = directory / "g/data"
    repo = with_secret(data / "gitea-repositories/acme/app.git")
    app_ini = write(directory / "g/custom/conf/app.ini", "")
    (data / "home").mkdir()
    if had:
        write(repo.path / had, "")
        write(data / "home" / had, "")
    source = reader(repo)
    for change, expected in [
        (lambda: write(data / hook, f"gitea hook --config={app_ini}\n"), (rules, "private")),
        ((data / hook).unlink, ((), "unmarked")),
    ]:
        stamp = (await source.read()).stamp
        assert stat_cache.is_unchanged(source.repo.path, stamp)
        wait_for_next_ctime(directory)
        change()
        assert not stat_cache.is_unchanged(source.repo.path, stamp)
        # This file alone shows that the server is there, so it comes and goes after the hook.
        (data / "home/.gitconfig").unlink(missing_ok=True)
        if expected[0]:
            write(data / "home/.gitconfig", HIDE)
        snapshot = (await source.read()).snapshot
        assert (snapshot.hide_rules, snapshot.mark) == expected


async def test_the_sweep_notices_an_include_that_applies_at_a_new_real_path(directory, home, gits):
    source = reader(with_secret(directory / "old/app.git"))
    write(home / ".gitconfig", f'[includeIf "gitdir:{directory}/new/"]\npath = hiding\n')
    write(home / "hiding", HIDE)
    reading = await source.read()
    assert reading.snapshot.hide_rules == ()
    assert stat_cache.is_unchanged(source.repo.path, reading.stamp)
    (directory / "old").symlink_to((directory / "old").rename(directory / "new"))
    assert not stat_cache.is_unchanged(source.repo.path, reading.stamp)
    assert await rules_of(source) == HIDDEN
