"""Source.push asserts that a push succeeds and prints nothing."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest

from mirrord.config import SYSTEM_SOCKET
from mirrord.hooks import script, servers
from tests.support.repos import OWNER, Repo, owned_by, owned_by_daemon

pytestmark = pytest.mark.unwatched("a push must arrive through the hook")

RECORD = 'cat >> "$GIT_DIR/seen"'


def snapshot(directory):
    return {
        path.relative_to(directory): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in directory.rglob("*")
        if "hooks" in str(path.relative_to(directory))
    }


def test_the_hook_sends_one_msgpack_message_to_the_socket_it_remembers(source, directory):
    path = directory / "it's a $socket"
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        listener.settimeout(30)
        servers.install(os.fsencode(source), path)
        source.push_commit()
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as stream:
            data = stream.read()
    assert int.from_bytes(data[:4]) == len(data) - 4
    assert msgpack.unpackb(data[4:]) == {"v": 1, "op": "notify", "repo": os.fsencode(source)}


def test_a_push_is_unharmed_whether_the_daemon_is_absent_frozen_or_dead(new_daemon, source, https):
    daemon = new_daemon()
    daemon.ctl("hook", "install", source)
    source.push_commit()
    mirror = daemon.start().add(source, https).until_synced()
    daemon.process.send_signal(signal.SIGSTOP)
    source.push_commit()
    assert (
        subprocess.run(source.path / "hooks/post-receive", cwd=source, check=False).returncode == 0
    )
    daemon.process.send_signal(signal.SIGCONT)
    mirror.until_synced()
    daemon.kill()
    source.push_commit()
    daemon.start()
    mirror.until_synced()


def test_the_contributed_hook_is_what_install_writes():
    contributed = Path(__file__).parents[3] / "contrib/hooks/post-receive"
    assert contributed.read_text() == "#!/bin/sh\n" + script.script(str(SYSTEM_SOCKET))


def test_only_the_opening_docstring_is_cut_from_the_hooks_source():
    code = 'import sys\ndef notify():\n    """Tell the daemon."""\n'
    assert script.without_docstring(f'"""The client.\n\nMore.\n"""\n\n{code}') == code


def plain(repo):
    repo.hook("post-receive", RECORD)


def written_by_an_administrator(repo):
    owned_by_daemon(repo.hook("post-receive", RECORD))


def dispatching_on_its_name(repo):
    repo.hook("dispatch", f'[ "$(basename "$0")" = post-receive ] && {RECORD}')
    (repo.path / "hooks/post-receive").symlink_to("dispatch")


def importing_a_neighbour(repo):
    repo.hook("post-receive", "").write_text(f"#!{sys.executable} -B\nimport neighbour\n")
    code = "import sys\nopen('seen', 'a').write(sys.stdin.read())\n"
    (repo.path / "hooks/neighbour.py").write_text(code)


def running_a_directory(repo):
    repo.hook("post-receive", 'for part in "$0".d/*; do "$part"; done')
    (repo.path / "hooks/post-receive.d").mkdir()
    repo.hook("post-receive.d/record", RECORD)


@pytest.mark.parametrize(
    "earlier",
    [
        plain,
        written_by_an_administrator,
        dispatching_on_its_name,
        importing_a_neighbour,
        running_a_directory,
    ],
)
def test_an_earlier_hook_keeps_running_and_is_restored(daemon, source, https, earlier):
    earlier(source)
    before = snapshot(source.path)
    mirror = daemon.add(source, https).until_synced()
    daemon.ctl("hook", "install", source)
    old, new = source.tip(), source.push_commit()
    mirror.until_synced()
    assert (source.path / "seen").read_text() == f"{old} {new} refs/heads/main\n"
    for _ in range(2):
        daemon.ctl("hook", "remove", source)
        assert snapshot(source.path) == before


def test_an_earlier_hook_that_was_switched_off_stays_off(daemon, source):
    source.hook("post-receive", RECORD).chmod(0o644)
    daemon.ctl("hook", "install", source)
    source.push_commit()
    assert not (source.path / "seen").exists()


def test_lines_added_to_our_hook_survive_install_and_remove(daemon, source):
    path = Path(daemon.json("hook", "install", source)["hook"])
    path.write_text(f"{path.read_text()}{RECORD}\n")
    daemon.ctl("hook", "install", source)
    daemon.ctl("hook", "remove", source)
    assert path.read_text() == f"#!/bin/sh\n{RECORD}\n"


def test_a_second_foreign_hook_never_replaces_the_kept_one(daemon, source):
    plain(source)
    daemon.ctl("hook", "install", source)
    source.hook("post-receive", "echo another")
    before = snapshot(source.path)
    assert "hook has been moved" in daemon.ctl("hook", "install", source, status=1).stderr
    assert snapshot(source.path) == before


@pytest.mark.parametrize("place", ["elsewhere", "{directory}/shared"])
def test_core_hookspath_is_honoured(daemon, source, https, directory, place):
    (directory / "shared").mkdir()
    if OWNER:
        owned_by(OWNER, directory / "shared")
    source.git("config", "core.hooksPath", place.format(directory=directory))
    mirror = daemon.add(source, https).until_synced()
    source.push_commit()
    mirror.until_synced()
    assert not (source.path / "hooks").exists()


@pytest.mark.parametrize("file", ["repo.git/config", ".gitconfig", ".config/git/config"])
@pytest.mark.parametrize("text", ["[Core] HOOKSPATH = moved", "[include]\npath = ~/more"])
def test_every_config_file_can_move_the_hooks(directory, monkeypatch, file, text):
    monkeypatch.setenv("HOME", str(directory))
    repo = Repo(directory / "repo.git")
    (directory / "more").write_text("[core]\nhooksPath = moved\n")
    (directory / ".config/git").mkdir(parents=True)
    with open(directory / file, "a") as config:
        print(text, file=config)
    assert servers.install(bytes(repo.path), SYSTEM_SOCKET) == repo.path / "moved/post-receive"


def test_no_hook_installs_none(daemon, source, https):
    daemon.add(source, https, "--no-hook").until_synced()
    assert not (source.path / "hooks").exists()


def test_root_installs_as_the_owner_and_gets_none_of_its_own_power(root, daemon, directory):
    repo, roots_own = Repo(directory / "theirs.git"), directory / "roots"
    roots_own.mkdir()
    subprocess.run(["chown", "-R", "4001:4001", repo], check=True)
    assert os.stat(daemon.json("hook", "install", repo)["hook"]).st_uid == 4001
    repo.git("config", "core.hooksPath", roots_own)
    daemon.ctl("hook", "install", repo, status=1)
    assert list(roots_own.iterdir()) == []


def test_root_installs_without_its_own_groups(root, daemon, directory):
    repo, shared = Repo(directory / "theirs.git"), directory / "shared"
    shared.mkdir()
    os.chown(shared, 0, 4002)
    shared.chmod(0o775)
    repo.git("config", "core.hooksPath", shared)
    subprocess.run(["chown", "-R", "4001:4001", repo], check=True)
    command = f"mirrorctl hook install {repo.path}"
    done = daemon.shell(command, status=1, prefix=["setpriv", "--groups=4002"])
    assert "Permission denied" in done.stderr
    assert list(shared.iterdir()) == []
