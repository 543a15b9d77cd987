"""A restore of many repositories reuses its connections to a server."""

import shutil

import pytest

from mirrord.control import messages
from mirrord.gitwire import gitolite
from tests.support.repos import Repo, Source
from tests.support.servers import TOKEN, USERNAME, OpenSsh


@pytest.mark.parametrize("server", ["nginx", "openssh"], indirect=True)
def test_one_connection_serves_them_all_and_a_dead_one_is_replaced(
    new_daemon, server, new_relay, directory
):
    daemon, relay = new_daemon().start(), new_relay(server.port)
    login = {} if server.is_ssh else {"username": USERNAME, "token": TOKEN}
    view = daemon.ask(messages.SetCredential("shared", messages.MirrorChanges(**login)))
    if server.is_ssh:
        server.authorize(view["public_key"])
    sources = [Source(directory / f"sources/{number}.git") for number in range(4)]
    for source in sources:
        source.commit()
        url = server.url(server.new_repo(), relay.port)
        daemon.ctl("add", source, url, "--credential", "shared")
    daemon.ctl("sync", "--all", "--wait")
    daemon.wait(lambda: all(each["state"] == "synced" for each in daemon.ask(messages.Status())))

    for copies in (directory / "first", directory / "second"):
        relay.cut()
        before = relay.connections
        daemon.ctl("restore", "--all", "--jobs", 1, "--to", copies)
        assert [Repo(copies / s.path.name).refs() for s in sources] == [s.refs() for s in sources]
        assert 0 < relay.connections - before < len(sources)


def test_the_sync_after_a_restore_uses_its_connection(new_daemon, source, new_server, new_relay):
    daemon, server = new_daemon().start(), new_server(OpenSsh)
    relay, target = new_relay(server.port), server.new_repo()
    mirror = daemon.add(source, server, target=target, url=server.url(target, relay.port))
    mirror.sync()
    daemon.stop()
    shutil.rmtree(source)
    before = relay.connections
    daemon.start().ctl("restore", "--all")
    assert (mirror.sync()["state"], relay.connections - before) == ("synced", 1)


def test_a_restores_connection_does_not_outlast_a_change_of_its_mirror(
    new_daemon, source, new_server, new_relay, directory
):
    daemon, server = new_daemon().start(), new_server(OpenSsh)
    relay, target = new_relay(server.port), server.new_repo()
    mirror = daemon.add(source, server, target=target, url=server.url(target, relay.port))
    mirror.sync()
    mirror.ctl("restore", "--to", directory / "first")
    mirror.ctl("disable")
    before = relay.connections
    mirror.ctl("restore", "--to", directory / "second")
    assert relay.connections > before


@pytest.mark.parametrize(
    ("stdout", "stderr", "is_other"),
    [
        (b"", b"fatal: unrecognized command 'info app'\n", True),
        (b"", b"bash: line 1: info: command not found\n", True),
        (b"hello ann, this is git@host running gitolite3 3.6.12 on git 2.39.5\n", b"", False),
        (b"", b"FATAL: errors found but logfile could not be created\n", False),
        (b"", b"bash: fork: retry: Resource temporarily unavailable\n", False),
        (b"", b"", False),
    ],
)
def test_only_another_programs_answer_ends_the_questions_to_gitolite(stdout, stderr, is_other):
    assert gitolite.is_other_program(stdout, stderr) == is_other
