"""The daemon keeps within its own limits, and tells the truth about its own troubles."""

import contextlib
import os
import re
import resource
import select
import shutil
import socket
import subprocess
import sys
import threading

import pytest

from mirrord.control import framing, messages
from mirrord.daemon.api.socket_server import MAX_CONNECTIONS_PER_USER
from tests.support.daemon import code
from tests.support.fleet import Fleet
from tests.support.repos import Source


def send(daemon, request):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(str(daemon.socket))
    connection.sendall(framing.frame(request))
    return connection


def with_file_limit(files):
    return ["prlimit", f"--nofile={files}:{files}"]


@pytest.mark.parametrize("prefix", [(), with_file_limit(128)], ids=["usual", "few files"])
def test_waiting_requests_crowd_out_no_hook_or_command(new_daemon, source, https, ssh, prefix):
    daemon, release = new_daemon(prefix=prefix).start(), threading.Event()
    other = Source(source.path.with_name("other.git"))
    other.commit()
    stuck, free = daemon.add(other, https).settled(), daemon.add(source, ssh).settled()
    https.fault = lambda request: release.wait() and None
    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        waiting = [
            stack.enter_context(send(daemon, messages.Sync(stuck.id, wait=True)))
            for _ in range(MAX_CONNECTIONS_PER_USER + 5)
        ]
        refused = daemon.wait(lambda: select.select(waiting, [], [], 0)[0])
        assert b"too_many_connections" in refused[0].recv(1000)
        source.push_commit()
        free.settled()
        release.set()
        assert b"synced" in waiting[0].recv(10_000)


def cut_in_half(daemon, file):
    os.truncate(file, file.stat().st_size // 2)


def emptied(daemon, file):
    os.truncate(file, 0)


def overwrite(file, at, data):
    with open(file, "r+b") as opened:
        opened.seek(at)
        opened.write(data)


def zeroed_header(daemon, file):
    overwrite(file, 0, bytes(100))


def zeroed_index_page(daemon, file):
    query = "SELECT rootpage FROM sqlite_schema WHERE name = 'push_mirror_by_folded_target'"
    [(page,)], [(size,)] = daemon.sql(query), daemon.sql("PRAGMA page_size")
    overwrite(file, (page - 1) * size, bytes(size))


DAMAGE = [cut_in_half, emptied, zeroed_header, zeroed_index_page]


@pytest.fixture
def stored(new_daemon, source, https):
    """A mirror, whose daemon has stopped."""
    mirror = new_daemon().start().add(source, https).settled()
    mirror.daemon.ctl("backup", mirror.daemon.folder / "backup")
    mirror.daemon.stop()
    return mirror


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_database_stops_the_start_and_the_hint_restores_it(stored, damage):
    daemon, file = stored.daemon, stored.daemon.folder / "state/mirrord.db"
    damage(daemon, file)
    before = file.read_bytes()
    said = daemon.ctl("run", program="mirrord", status=1, timeout=30).stderr
    assert ("is damaged" in said, "resumes by itself" in said) == (True, False)
    subprocess.run(re.search(r"`(mv .*?)`", said)[1], shell=True, check=True)
    assert [kept.read_bytes() for kept in file.parent.glob("damaged.*/mirrord.db")] == [before]
    shutil.copy(daemon.folder / "backup", file)
    daemon.start()
    assert stored.sync()["state"] == "synced"


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("first", ["doctor", "backup"])
def test_damage_under_a_running_daemon_is_named_and_left_alone(stored, damage, first):
    daemon, file = stored.daemon.start(), stored.daemon.folder / "state/mirrord.db"
    # This does the start-up's checkpoint, which could otherwise come after the damage.
    daemon.ask(messages.SetCredential("passing", messages.MirrorChanges()))
    daemon.ask(messages.RemoveCredential("passing"))
    daemon.wait(lambda: daemon.sql("PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)])
    # So that the log holds a page, which closing the database would copy into the file.
    daemon.sql("INSERT INTO announced_refusal VALUES ('x')")
    damage(daemon, file)
    before, copy = file.read_bytes(), daemon.folder / "copy"
    if first == "doctor":
        assert [found["code"] for found in daemon.json("doctor", status=1)] == ["database_damaged"]
    assert "is damaged" in daemon.ctl("backup", copy, status=1).stderr
    assert "is damaged" in daemon.ctl("health", status=3).stdout
    daemon.stop()
    assert (file.read_bytes() == before, copy.exists()) == (True, False)


@pytest.mark.parametrize("damage", [cut_in_half, emptied, lambda daemon, file: file.unlink()])
def test_health_alone_notices_a_database_that_has_shrunk(stored, damage):
    daemon = stored.daemon.start()
    daemon.ctl("health")
    damage(daemon, daemon.folder / "state/mirrord.db")
    assert daemon.json("health", status=3)["concerns"][0]["code"] == "database_damaged"


def test_a_log_without_its_database_is_no_fresh_start(new_daemon, source, https):
    daemon = new_daemon().start()
    daemon.add(source, https).settled()
    daemon.kill()
    (daemon.folder / "state/mirrord.db").unlink()
    assert "is damaged" in daemon.ctl("run", program="mirrord", status=1, timeout=30).stderr


@pytest.mark.parametrize("written", [0, 4096, 40_000])
def test_a_crash_while_the_database_is_created_is_no_damage(new_daemon, written):
    daemon = new_daemon()
    (state := daemon.folder / "state").mkdir()
    # The kernel kills it with SIGXFSZ at the write that passes this size.
    script = f"""if True:
        import pathlib, resource, signal
        from mirrord.store.database import Database
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, ({written}, {written}))
        Database(pathlib.Path("{state}/mirrord.db"))"""
    assert subprocess.run([sys.executable, "-Bc", script], check=False).returncode < 0
    assert list(state.iterdir())
    daemon.start().ctl("doctor")


def test_150_mirrors_sync_within_128_open_files(new_daemon, https, folder):
    fleet = Fleet(new_daemon(prefix=with_file_limit(128)), https, folder)
    daemon, repos = fleet.daemon, [fleet.repo(f"app{number}") for number in range(150)]
    fleet.start().settled(*repos)
    for repo in repos:
        repo.source.grow(1, 100_000)  # too large to be packed without starting git
    for repo in repos:
        send(daemon, messages.Notify(bytes(repo.source.path))).close()
    fleet.settled(*repos)
    daemon.ctl("verify", "--all")
    assert "concurrency_lowered" in daemon.log()
    assert not re.search("sync_retrying|too_many_open|Too many open", daemon.log())


def test_a_daemon_that_has_run_out_of_files_says_so_and_recovers(new_daemon, source, https):
    daemon = new_daemon(retry_base="50ms", max_attempts=10_000, retry_cap="50ms").start()
    https.fault = lambda request: request.answer(503)
    mirror = daemon.add(source, https)
    mirror.until("retrying")
    usual = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    daemon.wait(lambda: "code=too_many_open_files" in daemon.log())
    with send(daemon, messages.Status()) as unaccepted:
        daemon.wait(lambda: re.search(r"error *\] too_many_open_files", daemon.log()))
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, usual)
        assert b"result" in unaccepted.recv(1000)
    https.fault = None
    assert code(mirror.until("synced")) is None
