"""One suite for both transports, run against each server in SERVERS and OTHER_SERVERS."""

import os
import random
import re

import pytest

from tests.conftest import OTHER_SERVERS, SERVERS
from tests.support.daemon import behind, code
from tests.support.repos import Repo, until_exists


def only_on(*names):
    return pytest.mark.parametrize("any_implementation", names, indirect=True)


def except_on(*names):
    return only_on(*(name for name in SERVERS | OTHER_SERVERS if name not in names))


with_hooks = except_on("jgit")
# JGit and dulwich sit behind an sshd and an HTTPS server that these tests already cover.
for_each_listener = except_on("jgit", "dulwich")


@pytest.fixture
def server(any_implementation):
    return any_implementation


@pytest.fixture
def mirror(daemon, source, server):
    return daemon.add(source, server).until_synced()


def test_pushes_reach_the_target_through_the_hook(mirror, source):
    source.push_commit()
    source.push_commit("topic")
    mirror.until_synced()
    source.developer.git("tag", "-a", "-m", "release", "v1", "main")
    source.developer.amend("main")
    source.push("refs/tags/v1", "main", ":topic")
    mirror.until_synced()
    assert mirror.target.refs() == source.refs()
    assert set(source.refs()) == {"refs/heads/main", "refs/tags/v1"}
    mirror.target.fsck()
    mirror.daemon.wait(lambda: mirror.view()["hook"] == "heard")


def test_every_kind_of_ref_and_object_arrives(daemon, source, server):
    blob = source.git("hash-object", "-w", "--stdin", stdin=b"a signing key")
    source.git("tag", "-a", "-m", "inner", "inner", "main")
    source.git("tag", "-a", "-m", "outer", "outer", "inner")
    source.git("notes", "add", "-m", "note", "main")
    source.set({"refs/tags/blob": blob, "refs/trees/top": source.git("rev-parse", "main^{tree}")})
    mirror = daemon.add(source, server).until_synced()
    assert len(mirror.target.refs()) == 6
    mirror.target.fsck()


def test_a_pack_too_large_for_one_piece_is_streamed(mirror, source):
    source.push_commit(files={"noise": random.Random(1).randbytes(6 * 2**20)})
    mirror.until_synced().target.fsck()
    assert max(attempt["bytes_sent"] for attempt in mirror.attempts()) > 6 * 2**20


def test_an_empty_source_is_in_sync_with_an_empty_target(daemon, directory, server):
    mirror = daemon.add(Repo(directory / "empty.git"), server)
    assert mirror.sync()["state"] == "synced"
    assert mirror.target.refs() == {}


def test_the_targets_default_branch_is_found_among_many_refs(mirror, source):
    target, tip = mirror.target, source.tip()
    others = "".join(f"{tip} refs/pull/{n:0200}/head\n" for n in range(1000))
    (target.path / "packed-refs").write_text(others)
    target.set({"stable": tip})
    target.git("symbolic-ref", "HEAD", "refs/heads/stable")
    source.set({"stable": tip})
    assert "checks out stable" in mirror.sync()["default_branch_note"]


@with_hooks
def test_the_default_branch_goes_first_and_alone(daemon, source, server):
    source.commit("aaa")
    source.commit("trunk")
    source.git("symbolic-ref", "HEAD", "refs/heads/trunk")
    target = server.new_repo()
    target.hook("pre-receive", "echo $(cut -d' ' -f3) >> pushes")
    daemon.add(source, server, target=target).until_synced()
    pushes = (target.path / "pushes").read_text().splitlines()
    assert pushes == ["refs/heads/trunk", "refs/heads/aaa refs/heads/main"]


@with_hooks
def test_a_rejection_is_never_success_and_its_reason_is_shown(daemon, source, server):
    target = server.new_repo()
    hook = target.hook("pre-receive", "echo 'closed for stocktaking' >&2; exit 1")
    mirror = daemon.add(source, server, target=target)
    assert "closed for stocktaking" in mirror.ctl("sync", "--wait", status=3).stderr
    view = mirror.until("retrying")
    assert (code(view), view["last_success_at"]) == ("ref_rejected", None)
    assert "pre-receive hook declined" in behind(view)["refs/heads/main"]
    hook.unlink()
    mirror.ctl("sync", "--wait")
    assert target.refs() == source.refs()


@with_hooks
def test_each_refs_result_is_checked(mirror, source):
    mirror.target.hook("update", '[ "$1" != refs/heads/bad ] || { echo not that one >&2; exit 1; }')
    source.commit("bad")
    good = source.commit("good")
    view = mirror.sync()
    assert view["state"] == "partial"
    assert list(behind(view)) == ["refs/heads/bad"]
    assert "not that one" in behind(view)["refs/heads/bad"]
    assert mirror.target.tip("good") == good


def test_servers_own_refs_are_neither_sent_nor_deleted(daemon, source, server):
    target = server.new_repo()
    source.copy_to(target)
    target.git("config", "receive.hideRefs", "refs/pull")
    theirs = {name: target.commit(name) for name in ("refs/pull/1/head", "refs/keep-around/x")}
    source.commit("refs/pull/2/head")
    source.commit("refs/mirrord/rescued/x")
    view = daemon.add(source, server, target=target).sync()
    assert (view["state"], view["refs"]["left_out"]) == ("synced", 2)
    assert target.refs() == theirs | {"refs/heads/main": source.tip()}


@with_hooks
def test_a_push_during_a_slow_attempt_arrives_too(mirror, source):
    target = mirror.target
    target.hook("pre-receive", "touch entered; " + until_exists("go"))
    source.push_commit()
    mirror.daemon.wait((target.path / "entered").exists)
    assert mirror.view()["state"] == "running"
    second = source.push_commit()
    (target.path / "go").touch()
    assert mirror.until_synced().target.tip() == second


@except_on("jgit")
def test_a_name_that_is_not_utf8_is_mirrored_and_printed(mirror, source):
    name = os.fsdecode(b"caf\xe9")
    commit = source.push_commit(name)
    assert mirror.until_synced().target.tip(name) == commit
    assert "refs/heads/caf\\xe9" in mirror.ctl("log").stdout
    assert "synced" in mirror.ctl("status").stdout


@only_on("jgit")
def test_a_name_that_the_target_changes_is_never_synced_and_holds_up_no_other(mirror, source):
    """JGit reads a name that is not UTF-8 as Latin-1, and stores it as UTF-8."""
    source.commit(os.fsdecode(b"caf\xe9"))
    commit = source.commit()
    assert mirror.sync()["state"] != "synced"
    assert mirror.target.tip() == commit
    commit = source.commit()
    assert mirror.sync()["state"] != "synced"
    assert mirror.target.tip() == commit


def test_a_missing_target_is_named(daemon, source, server):
    target = server.new_repo()
    url = server.url(target).replace(".git", "-typo.git")
    assert code(daemon.add(source, server, target=target, url=url).sync()) == "target_not_found"


@for_each_listener
def test_the_connection_is_kept_and_renewed_quietly(daemon, source, server, new_relay):
    relay, target = new_relay(server.port), server.new_repo()
    mirror = daemon.add(
        source, server, target=target, url=server.url(target, relay.port)
    ).until_synced()
    connections, attempts = relay.connections, len(mirror.attempts())
    source.push_commit()
    mirror.until_synced()
    assert relay.connections == connections
    relay.cut()
    source.push_commit()
    mirror.until_synced()
    assert relay.connections == connections + 1
    assert {attempt["result"] for attempt in mirror.attempts()[:-attempts]} == {"synced"}
    mirror.ctl("enable")
    mirror.until_synced()
    assert relay.connections == connections + 2


@for_each_listener
def test_a_silent_target_times_out_while_others_go_on(new_daemon, source, server, new_relay):
    daemon = new_daemon(stall_timeout="4s").start()
    mute = server.new_repo()
    hung = daemon.add(source, server, target=mute, url=server.url(mute, new_relay().port))
    stalling = daemon.add(source, server).until_synced()
    healthy = daemon.add(source, server).until_synced()
    stalling.target.git("config", "receive.keepAlive", "0")
    stalling.target.hook("pre-receive", "while [ -e hooks/pre-receive ]; do sleep 0.05; done")
    source.push_commit()
    healthy.until_synced()
    assert code(hung.until("retrying")) == code(stalling.until("retrying")) == "timeout"
    (stalling.target.path / "hooks/pre-receive").unlink()


@except_on("jgit")  # its command has no limit on a pack's size
def test_an_error_in_the_middle_of_an_upload_is_reported(mirror, source):
    mirror.target.git("config", "receive.maxInputSize", "1024")
    source.commit(files={"noise": random.Random(2).randbytes(8 * 2**20)})
    view = mirror.sync()
    assert view["state"] != "synced"
    assert mirror.target.tip() != source.tip()
    # fcgiwrap gives up when git stops reading, and says so in git's place.
    assert re.search("exceeds maximum (allowed|input) size|HTTP 502", view["error"]["message"])


@except_on("jgit", "dulwich")
def test_a_symref_on_the_target_is_left_alone_with_its_branch(mirror, source):
    target = mirror.target
    source.commit("release")
    mirror.sync()
    target.git("symbolic-ref", "refs/heads/master", "refs/heads/release")
    assert mirror.sync()["state"] == "synced"
    assert target.tip("release") == source.tip("release")
    source.commit("release")
    assert mirror.sync()["state"] == "synced"
    assert target.git("symbolic-ref", "refs/heads/master") == "refs/heads/release"
    assert target.mirrored_refs() == source.refs() | {"refs/heads/master": source.tip("release")}


@only_on("jgit", "dulwich")
def test_a_ref_that_may_be_a_symref_stays_on_a_target_that_cannot_tell(mirror, source):
    target, commit = mirror.target, source.commit("release")
    mirror.sync()
    target.git("symbolic-ref", "refs/heads/master", "refs/heads/release")
    view = mirror.sync()
    assert (view["state"], code(view)) == ("partial", "alias_on_target")
    assert target.tip("release") == target.tip("master") == commit


@only_on("dulwich")
def test_a_deletion_that_is_accepted_and_not_made_is_not_synced(mirror, source):
    """dulwich reports that it has deleted a symref, and keeps it."""
    target, commit = mirror.target, source.commit("release")
    source.set({"master": commit})
    mirror.sync()
    target.git("symbolic-ref", "refs/heads/master", "refs/heads/release")
    source.set({"master": None})
    assert list(behind(mirror.sync())) == ["refs/heads/master"]
    assert target.tip("release") == target.tip("master") == commit


@except_on("dulwich")
def test_deleting_a_branch_that_became_a_symref_spares_the_ref_it_points_to(mirror, source):
    target, commit = mirror.target, source.commit("release")
    source.set({"master": commit})
    mirror.sync()
    target.git("symbolic-ref", "refs/heads/master", "refs/heads/release")
    source.set({"master": None})
    assert mirror.sync()["state"] == "synced"
    assert target.tip("release") == target.tip("master") == commit


@for_each_listener
def test_a_kept_connection_that_has_gone_silent_is_renewed(new_daemon, source, server, new_relay):
    daemon, relay, target = (
        new_daemon(stall_timeout="4s").start(),
        new_relay(server.port),
        server.new_repo(),
    )
    mirror = daemon.add(
        source, server, target=target, url=server.url(target, relay.port)
    ).until_synced()
    relay.swallow()
    source.push_commit()
    mirror.until_synced()


@for_each_listener
def test_a_push_with_a_slow_hook_goes_once_on_a_kept_connection(new_daemon, source, server):
    """A kept connection is given up after half of stall_timeout, and the hook takes longer."""
    mirror = new_daemon(stall_timeout="6s").start().add(source, server).until_synced()
    mirror.target.git("config", "receive.keepAlive", "0")
    mirror.target.hook("pre-receive", "echo push >> pushes; sleep 3.5")
    source.push_commit()
    mirror.until_synced()
    assert (mirror.target.path / "pushes").read_text() == "push\n"
