"""A shortcut: a push that is planned from the target's cached refs, with no reading first.

These tests count requests; bench/ measures the time.
"""

import pytest

from tests.support import lfs
from tests.support.daemon import code

PUSH, READ = ("POST", "git-receive-pack"), ("GET", "refs?service=git-receive-pack")
# The privacy test, or the question what HEAD is.
ASK = ("GET", "refs?service=git-upload-pack")


def requests_since(https):
    seen = [(method, path.rpartition("/")[2]) for method, path, _ in https.requests]
    https.requests.clear()
    return seen


def test_an_everyday_push_goes_out_first_and_is_confirmed_after(mirror, source, https):
    requests_since(https)
    source.push_commit()
    mirror.until_synced()
    assert requests_since(https) == [PUSH, READ]


@pytest.mark.unwatched("only the command may send the commit")
def test_a_sync_that_is_asked_for_also_asks_about_privacy_and_head(mirror, source, https):
    source.commit()
    requests_since(https)
    assert mirror.sync()["state"] == "synced"
    assert requests_since(https) == [PUSH, READ, ASK, ASK]


def test_the_log_says_which_way_a_sync_took(mirror, source):
    base, daemon = source.tip(), mirror.daemon
    earlier = len(daemon.log())
    source.push_commit()
    daemon.wait(lambda: "way=cached_reading" in daemon.log()[earlier:])
    source.set({"main": base})
    reason = "way='read first: a ref would be deleted or rewound'"
    daemon.wait(lambda: reason in daemon.log()[earlier:])


def test_the_first_push_after_a_restart_uses_the_cached_refs(new_daemon, source, https):
    mirror = new_daemon().start().add(source, https).until_synced()
    mirror.daemon.restart()
    requests_since(https)
    source.push_commit()
    mirror.until_synced()
    assert requests_since(https) == [PUSH, READ]


def test_a_push_from_the_cache_never_goes_through_a_symref(new_daemon, source, https):
    target = https.new_repo()
    before = source.tip()
    source.git("push", "-q", target, "main:trunk")
    target.git("symbolic-ref", "refs/heads/main", "refs/heads/trunk")
    mirror = new_daemon().start().add(source, https, "--only", "refs/heads/main", target=target)
    mirror.until("synced")
    mirror.daemon.restart()
    source.push_commit()
    mirror.daemon.wait(lambda: mirror.view()["error"])
    assert (code(mirror.view()), target.tip("trunk")) == ("alias_on_target", before)


@pytest.mark.unwatched("the deletion and the commit must be one change")
def test_a_deletion_is_never_planned_from_the_cache(mirror, source, https):
    source.commit("old")
    mirror.sync()
    requests_since(https)
    source.set({"old": None})
    source.commit()
    mirror.daemon.notify(source.path)
    mirror.until_synced()
    seen = requests_since(https)
    assert seen.index(READ) < seen.index(PUSH)


def test_stale_cached_refs_cost_only_another_round(mirror, source, https):
    base = source.commit("base")
    mirror.sync()
    mirror.target.set({"base": None})
    mirror.target.git("prune", "--expire=now")
    requests_since(https)
    source.commit("next", parents=[base])
    mirror.daemon.notify(source.path)
    assert mirror.until_synced().target.refs() == source.refs()
    assert requests_since(https) == [PUSH, READ, PUSH, READ]
    mirror.target.fsck()


def test_retry_after_on_a_push_from_the_cache_ends_the_attempt(mirror, source, https):
    https.fault = lambda request: request.answer(408, headers={"Retry-After": "600"})
    requests_since(https)
    source.push_commit()
    mirror.until("retrying")
    assert requests_since(https) == [PUSH]


def test_lfs_objects_go_only_after_a_reading(mirror, source, https):
    lfs.BatchApi(https)
    requests_since(https)
    lfs.commit_objects(source, b"private")
    mirror.daemon.notify(source.path)
    mirror.until_synced()
    assert requests_since(https)[0] == READ
