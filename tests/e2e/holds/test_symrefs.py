"""What a target's hooks see of a deletion, and targets that do not name their symbolic refs."""

import pytest

from tests.support.daemon import code
from tests.support.servers import OpenSsh

MAIN = "refs/heads/main"


def watch_hooks(target):
    """Returns a function that gives the refs that the target's hooks have seen."""
    (log := target.path / "seen").touch()
    target.hook("pre-receive", f"cut -d' ' -f3 >> {log}")
    return lambda: log.read_text().split()


@pytest.fixture
def silent_server(new_server):
    """A server that does not name its symrefs: it has no protocol v2, and claims to be JGit."""

    class Silent(OpenSsh):
        def authorize(self, public_key):
            line = 'GIT_USER_AGENT=JGit/4.11 sh -c \\"$SSH_ORIGINAL_COMMAND\\"'
            super().authorize(f'command="{line}" {public_key}')

    return new_server(Silent)


@pytest.mark.parametrize("doomed", ["refs/heads/merged", "refs/tags/v1"])
def test_the_targets_hooks_see_only_the_deleted_ref(new_daemon, source, server, doomed):
    source.set(dict.fromkeys(["merged", "refs/tags/v1", "refs/tags/v1.0"], source.tip()))
    mirror = new_daemon().start().add(source, server).until_synced()
    mirror.daemon.restart()
    seen = watch_hooks(mirror.target)
    source.set({doomed: None})
    assert (mirror.sync()["state"], seen()) == ("synced", [doomed])


def test_a_ref_that_was_already_on_the_target_is_checked_for_being_a_symref(
    daemon, source, shared_server
):
    server = shared_server("openssh")
    target = server.new_repo()
    source.copy_to(target)
    target.git("symbolic-ref", "refs/heads/master", MAIN)
    source.set({"master": source.tip()})
    mirror = daemon.add(source, server, target=target).until_synced()
    target.hook("reference-transaction", f'[ "$1" != committed ] || cat >> {target.path}/changed')
    source.set({"master": None})
    assert mirror.sync()["state"] == "synced"
    assert not (target.path / "changed").exists()


def test_a_symref_costs_no_branch_that_only_the_target_has(daemon, source, shared_server):
    commit = source.commit("old")
    mirror = daemon.add(source, shared_server("openssh"), "--divergent", "keep").until_synced()
    mirror.target.set({"theirs": commit})
    mirror.target.git("symbolic-ref", "refs/heads/old", "refs/heads/theirs")
    source.set({"old": None})
    mirror.sync()
    assert mirror.target.tip("theirs") == commit


def test_a_symref_costs_no_ref_that_the_target_hides_from_pushes(mirror):
    target, hidden = mirror.target, "refs/pull/1/head"
    target.git("config", "receive.hideRefs", "refs/pull")
    theirs = target.commit(hidden)
    target.git("symbolic-ref", "refs/heads/review", hidden)
    for _ in range(2):
        assert (mirror.sync()["state"], target.tip(hidden)) == ("synced", theirs)


def test_a_deleted_branch_that_has_become_a_symref_costs_no_hidden_ref(mirror, source):
    commit, hidden = source.commit("old"), "refs/pull/1/head"
    target = mirror.until_synced().target
    target.git("config", "receive.hideRefs", "refs/pull")
    target.set({hidden: commit})
    target.git("symbolic-ref", "refs/heads/old", hidden)
    source.set({"old": None})
    assert (mirror.sync()["state"], target.tip(hidden)) == ("synced", commit)


def test_a_symref_that_the_target_does_not_name_is_left_alone(daemon, source, silent_server):
    mirror = daemon.add(source, silent_server).until_synced()
    mirror.target.git("symbolic-ref", "refs/heads/master", MAIN)
    seen = watch_hooks(mirror.target)
    # Until it has followed its branch, it cannot be told from a branch that should be deleted.
    assert (code(mirror.sync()), seen()) == ("alias_on_target", [])
    for change in (source.commit, source.amend):
        change()
        assert mirror.sync()["state"] == "synced"
    assert (seen(), mirror.target.tip("master")) == ([MAIN, MAIN], source.tip())


@pytest.mark.parametrize("advancing", ["main", "master"])
def test_a_branch_that_becomes_an_unnamed_symref_is_remembered_after_a_restart(
    new_daemon, source, silent_server, advancing
):
    source.set({"master": source.tip()})
    mirror = new_daemon().start().add(source, silent_server).until_synced()
    mirror.target.git("symbolic-ref", "refs/heads/master", MAIN)
    source.commit(advancing)
    assert (code(mirror.sync()), mirror.target.tip()) == ("alias_on_target", source.tip())
    mirror.daemon.restart()
    seen = watch_hooks(mirror.target)
    assert (code(mirror.sync()), seen(), mirror.target.rescued()) == ("alias_on_target", [], [])


@pytest.mark.parametrize("way_out", ["commit", "exclude"])
def test_an_extra_branch_that_may_be_a_symref_is_not_called_synced(
    daemon, source, silent_server, way_out
):
    mirror = daemon.add(source, silent_server).until_synced()
    mirror.target.set({"extra": source.tip()})
    assert (code(mirror.sync()), mirror.target.tip("extra")) == ("alias_on_target", source.tip())
    if way_out == "commit":
        source.commit()
    else:
        mirror.ctl("set", "--exclude", "refs/heads/extra")
    assert mirror.sync()["state"] == "synced"
    assert bool(mirror.target.tip("extra")) == (way_out == "exclude")


def test_a_possible_symref_is_deleted_once_it_has_not_followed_its_branch(
    daemon, source, silent_server
):
    target, commit = silent_server.new_repo(), source.tip()
    source.set({"merged": commit})
    source.copy_to(target)
    mirror = daemon.add(source, silent_server, target=target).until_synced()
    source.set({"merged": None})
    assert (code(mirror.sync()), target.tip("merged")) == ("alias_on_target", commit)
    source.commit()
    assert (mirror.sync()["state"], target.refs()) == ("synced", source.refs())
