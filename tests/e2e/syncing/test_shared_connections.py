"""Mirrors with one host and credential take over each other's idle connections."""

import pytest

from mirrord.control import messages
from tests.e2e.syncing.test_preparing import push_in_its_checks
from tests.support.daemon import Mirror, code
from tests.support.repos import Source, until_exists
from tests.support.servers import TOKEN, USERNAME, OpenSsh, PythonHttps


class Host:
    """A server behind a relay, and mirrors to it that each have a source of their own."""

    def __init__(self, daemon, server, relay, directory):
        self.daemon, self.server, self.relay, self._directory = daemon, server, relay, directory
        self.credential("shared")

    def credential(self, name, token=TOKEN):
        login = {} if self.server.is_ssh else {"username": USERNAME, "token": token}
        view = self.daemon.ask(messages.SetCredential(name, messages.MirrorChanges(**login)))
        return view["public_key"]

    def add(self, credential="shared", **changes):
        target = self.server.new_repo()
        source = Source(self._directory / f"of-{target.path.name}")
        source.commit()
        url = self.server.url(target, self.relay.port)
        changes = messages.MirrorChanges(url, credential=credential, **changes)
        view = self.daemon.ask(messages.Add(bytes(source.path), changes))
        return Mirror(self.daemon, view["id"], source, target)

    def change(self, mirror):
        mirror.source.commit()
        self.daemon.notify(mirror.source.path)
        return mirror

    def restart(self, **settings):
        self.daemon.restart(**settings)
        self.relay.connections = 0


@pytest.fixture(params=[PythonHttps, OpenSsh])
def host(request, new_daemon, new_server, new_relay, directory, authority):
    daemon = new_daemon().start()
    server = new_server(request.param, *([] if request.param.is_ssh else [authority]))
    made = Host(daemon, server, new_relay(server.port), directory)
    if server.is_ssh:
        server.authorize(daemon.ask(messages.ListCredentials())[0]["public_key"])
    return made


def test_one_connection_serves_each_mirror_in_turn(host):
    mirrors = [host.add().until_synced() for _ in range(3)]
    host.restart()
    for mirror in mirrors * 2:
        assert mirror.sync()["state"] == "synced"
    assert host.relay.connections == 1


def test_the_comparisons_of_one_command_share_a_login_but_use_no_earlier_one(host):
    mirrors = [host.add().until_synced() for _ in range(3)]
    host.restart(concurrency_per_host=2)  # one comparison at a time
    for mirror in mirrors:
        mirror.sync()
    for _ in range(2):
        connections = host.relay.connections
        host.daemon.ctl("verify", "--all")
        assert host.relay.connections == connections + 1


def test_at_the_limit_a_connection_that_waits_for_a_push_is_taken_over_too(host):
    mirrors = [host.add().until_synced() for _ in range(3)]
    host.restart(concurrency_per_host=1)
    for mirror in mirrors * 2:
        host.change(mirror).until_synced()
    assert host.relay.connections == 1


def test_a_connection_never_serves_another_credential(host):
    allowed = host.add().until_synced()
    host.credential("other", token="unknown-to-the-server")
    other = host.add("other")
    host.restart()
    allowed.sync()
    refused = "deploy_key_pending" if host.server.is_ssh else "auth_failed"
    assert (code(other.sync()), other.target.refs()) == (refused, {})
    connections = host.relay.connections
    assert (allowed.sync()["state"], host.relay.connections) == ("synced", connections)


@pytest.mark.parametrize("host", [OpenSsh], indirect=True)
def test_a_mirror_pins_the_host_key_of_a_shared_connection_and_checks_its_own_pin(host):
    first = host.add().until_synced()
    first.sync()
    connections = host.relay.connections
    second = host.add().until_synced()
    assert host.relay.connections == connections
    assert second.view()["host_key"] == first.view()["host_key"] is not None
    second.sync()
    pinned_elsewhere = host.add(host_key=host.credential("other"))
    assert code(pinned_elsewhere.sync()) == "host_key_mismatch"


def test_a_mirror_that_hangs_on_a_shared_connection_blocks_no_other(host, directory):
    healthy, hung = host.add().until_synced(), host.add().until_synced()
    host.restart()
    healthy.sync()
    hung.target.hook("pre-receive", "touch entered; " + until_exists(directory / "go"))
    host.change(hung)
    host.daemon.wait((hung.target.path / "entered").exists)
    assert host.relay.connections == 1
    host.change(healthy).until_synced()
    (directory / "go").touch()
    hung.until_synced()


def test_a_dead_connection_costs_the_mirror_that_takes_it_no_attempt(host):
    first, second = host.add().until_synced(), host.add().until_synced()
    host.restart(stall_timeout="4s")
    first.sync()
    host.relay.swallow()
    host.change(second)
    assert {attempt["result"] for attempt in second.until_synced().attempts()} == {"synced"}


@pytest.mark.parametrize("host", [OpenSsh], indirect=True)
def test_once_a_key_is_refused_its_older_connections_are_not_used_again(host, directory):
    busy, other = host.add().until_synced(), host.add().until_synced()
    host.restart()
    busy.target.hook("pre-receive", "touch entered; " + until_exists(directory / "go"))
    host.change(busy)
    host.daemon.wait((busy.target.path / "entered").exists)
    (host.server.directory / "authorized_keys").write_text("")
    assert code(other.sync()) == "auth_failed"
    (directory / "go").touch()
    assert code(busy.until_synced().sync()) == "auth_failed"


@pytest.mark.parametrize("host", [OpenSsh], indirect=True)
def test_mirrors_that_find_their_connections_dead_take_turns_to_log_in(host, directory):
    host.restart(stall_timeout="8s")
    mirrors = [host.add().until_synced() for _ in range(5)]
    # Pushes that overlap leave each mirror a connection of its own.
    for mirror in mirrors:
        mirror.target.hook("pre-receive", "touch entered; " + until_exists(directory / "go"))
        host.change(mirror)
    host.daemon.wait(lambda: all((each.target.path / "entered").exists() for each in mirrors))
    (directory / "go").touch()
    for mirror in mirrors:
        mirror.until_synced()
    host.daemon.run("sync", "--all", "--wait")
    (host.server.directory / "authorized_keys").write_text("")
    host.relay.swallow()
    host.daemon.run("sync", "--all", "--wait")
    assert {code(mirror.view()) for mirror in mirrors} == {"auth_failed", "credential_paused"}


@pytest.mark.parametrize("host", [PythonHttps], indirect=True)
def test_getting_ready_for_a_push_keeps_the_connection_that_it_takes(host, directory):
    first, second = host.add().until_synced(), host.add().until_synced()
    host.restart()
    host.daemon.wait(lambda: second.view()["watched"])
    first.sync()
    with push_in_its_checks(second.source, directory):
        host.daemon.ctl("status")
    second.until_synced()
    assert host.relay.connections == 1


@pytest.mark.parametrize("host", [OpenSsh], indirect=True)
def test_a_mirror_that_has_passed_its_connection_on_does_not_count_against_the_host(host):
    first, second, third = (host.add().until_synced() for _ in range(3))
    host.restart(concurrency_per_host=2)
    first.sync()
    host.change(second).until_synced()
    assert host.relay.connections == 1
    # The second mirror's connection now waits for a push, and the limit has room for another.
    third.sync()
    assert host.relay.connections == 2
