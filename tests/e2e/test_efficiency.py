"""The work that a sync does, counted. How long it takes is for the benchmarks."""

import os
import pty
import subprocess
import threading

import pytest
import trio

from mirrord.cli.client import Client
from mirrord.config import load_settings
from mirrord.daemon.app import open_daemon
from mirrord.policy.push import rate_limit
from mirrord.repo.git import object_commands
from mirrord.repo.objects import in_process, spool
from mirrord.repo.refs import files
from tests.support.daemon import BIN, code
from tests.support.repos import Source, noise
from tests.support.spies import counting

PUSH, READ = ("POST", "git-receive-pack"), ("GET", "refs?service=git-receive-pack")


def requests_since(https):
    seen = [(method, path.rpartition("/")[2]) for method, path, _ in https.requests]
    https.requests.clear()
    return seen


def test_an_everyday_push_goes_out_first_and_is_confirmed_after(mirror, source, https):
    requests_since(https)
    source.push_commit()
    mirror.settled()
    assert requests_since(https) == [PUSH, READ]


def test_so_does_the_first_push_after_a_restart(new_daemon, source, https):
    mirror = new_daemon().start().add(source, https).settled()
    mirror.daemon.restart()
    requests_since(https)
    source.push_commit()
    mirror.settled()
    assert requests_since(https) == [PUSH, READ]


def test_a_push_from_memory_never_goes_through_an_alias(new_daemon, source, https):
    target = https.new_repo()
    before = source.tip()
    source.git("push", "-q", target, "main:trunk")
    target.git("symbolic-ref", "refs/heads/main", "refs/heads/trunk")
    mirror = new_daemon().start().add(source, https, "--only", "refs/heads/main", target=target)
    mirror.until("synced")
    mirror.daemon.restart()
    source.commit()
    assert (code(mirror.sync()), target.tip("trunk")) == ("alias_on_target", before)


def test_a_drop_is_never_sent_from_memory(mirror, source, https):
    source.commit("old")
    mirror.sync()
    source.set({"old": None})
    source.commit()
    requests_since(https)
    mirror.sync()
    seen = requests_since(https)
    assert seen.index(READ) < seen.index(PUSH)


def test_a_stale_memory_costs_only_another_round(mirror, source):
    base = source.commit("base")
    mirror.sync()
    mirror.target.set({"base": None})
    mirror.target.git("prune", "--expire=now")
    source.commit("next", parents=[base])
    assert (mirror.sync()["state"], mirror.target.refs()) == ("synced", source.refs())
    mirror.target.fsck()


def test_an_edit_to_a_large_file_is_sent_as_a_delta(mirror, source):
    content = noise(2)["noise"]
    source.commit(files={"large": content})
    mirror.sync()
    source.commit(files={"large": content + b"one more line"})
    mirror.sync()
    assert 0 < mirror.history()[0]["bytes_sent"] < 2000


@pytest.mark.parametrize("size", ["small", "large", "large, with no room to share"])
async def test_mirrors_of_one_source_share_the_reading_and_the_pack(
    new_daemon, source, https, monkeypatch, size
):
    daemon = new_daemon()
    if "no room" in size:
        monkeypatch.setattr(spool, "DISK_RESERVE", 2**60)

    def scenario():
        mirrors = [daemon.add(source, https, "--no-hook").settled() for _ in range(6)]
        source.commit(files=None if size == "small" else noise(3))
        readings = counting(monkeypatch, files.RefFiles, "read")
        packed = counting(monkeypatch, in_process.InProcessReader, "pack")
        gits = counting(monkeypatch, object_commands, "start_git")
        # No upload ends before all have begun, as when they go over a real network.
        all_begun = threading.Barrier(len(mirrors))
        https.fault = lambda request: request.command == "POST" and all_begun.wait(30) is None
        Client(load_settings(env=daemon.env)).notify(bytes(source.path))
        for mirror in mirrors:
            mirror.settled()
        by_git = [call for call in gits if call[0][0] == "pack-objects"]
        return len(readings), len(packed), len(by_git)

    async with open_daemon(load_settings(env=daemon.env), "key"):
        counts = await trio.to_thread.run_sync(scenario)
    assert counts == {"small": (1, 1, 0), "large": (1, 1, 1)}.get(size, (1, 6, 6))


def test_a_stuck_mirror_does_not_hold_up_a_pack_that_it_shares(daemon, source, https):
    stuck, free = (daemon.add(source, https).settled() for _ in range(2))
    https.fault = lambda request: (
        request.command == "POST"
        and stuck.target.path.name in request.path
        and not daemon.wait(lambda: not https.fault)
    )
    source.push_commit(files=noise(20))
    free.settled()
    https.fault = None
    stuck.settled()


def test_connections_to_a_host_are_bounded_kept_ones_included(new_daemon, source, https, new_relay):
    daemon, relay = new_daemon(concurrency_per_host=3).start(), new_relay(https.port)
    for _ in range(8):
        target = https.new_repo()
        daemon.add(source, https, target=target, url=https.url(target, relay.port))
    source.commit()
    daemon.ctl("sync", source, "--wait")
    daemon.wait(lambda: relay.open_connections == 3)


def test_large_pushes_leave_a_seat_for_a_small_one(new_daemon, source, https, folder):
    daemon = new_daemon(concurrency=2).start()
    large = [daemon.add(source, https).settled() for _ in range(3)]
    small = daemon.add(Source(folder / "small.git"), https).settled()
    for mirror in large:
        mirror.target.hook(
            "pre-receive", f"touch entered; until [ -e {folder}/go ]; do sleep 0.02; done"
        )
    source.push_commit(files=noise(2))
    daemon.wait(lambda: any((mirror.target.path / "entered").exists() for mirror in large))
    small.source.push_commit()
    small.settled()
    assert sorted(mirror.view()["state"] for mirror in large) == ["pending", "pending", "running"]
    (folder / "go").touch()
    for mirror in large:
        assert {attempt["result"] for attempt in mirror.settled().history()} == {"synced"}


async def test_a_paced_attempt_gives_up_its_seat_and_then_sends_the_source_as_it_is(
    new_daemon, source, https, folder, monkeypatch
):
    daemon, minute_passed = new_daemon(pushes_per_minute="127.*=1", concurrency=1), trio.Event()
    sleep = trio.sleep

    async def virtual_minute(seconds):
        if not 30 < seconds <= rate_limit.WINDOW:
            return await sleep(seconds)
        await minute_passed.wait()
        return monkeypatch.setattr(rate_limit, "WINDOW", 0)

    def scenario():
        source.commit("secret")
        paced = daemon.add(source, https)
        daemon.wait(lambda: "pushes_per_minute" in paced.ctl("status").stdout)
        assert list(paced.target.refs()) == ["refs/heads/main"]
        other = Source(folder / "other.git")
        other.commit()
        daemon.add(other, https).settled()
        source.git("config", "transfer.hideRefs", "refs/heads/secret")
        commit = source.commit()
        trio.from_thread.run_sync(minute_passed.set)
        paced.until("synced")
        assert paced.target.refs() == {"refs/heads/main": commit}

    monkeypatch.setattr(trio, "sleep", virtual_minute)
    async with open_daemon(load_settings(env=daemon.env), "key"):
        await trio.to_thread.run_sync(scenario)


def test_retry_after_on_a_push_from_memory_ends_the_attempt(mirror, source, https):
    https.fault = lambda request: request.answer(408, headers={"Retry-After": "600"})
    requests_since(https)
    source.push_commit()
    mirror.until("retrying")
    assert requests_since(https) == [PUSH]


def test_a_long_sync_shows_its_progress(mirror, source, folder):
    mirror.target.hook("pre-receive", f"until [ -e {folder}/go ]; do sleep 0.02; done")
    source.commit(files=noise(3))
    ours, theirs = pty.openpty()
    command = [BIN / "mirrorctl", "sync", str(mirror.id), "--wait"]
    with subprocess.Popen(command, env=mirror.daemon.env, stdout=theirs, stderr=theirs) as waiting:
        try:
            os.close(theirs)
            screen = b""
            while b"sending 3/3 objects, 3.0 MiB, " not in screen:
                screen += os.read(ours, 1000)
            assert "3/3 objects, 3.0 MiB" in mirror.ctl("status").stdout
        finally:
            (folder / "go").touch()
    os.close(ours)
    assert (waiting.returncode, mirror.view()["progress"]) == (0, None)
