"""The daemon's life: starting, stopping, sweeping, and repositories that come and go."""

import os
import pty
import random
import shutil
import socket
import stat
import subprocess
from pathlib import Path

from tests.support.daemon import BIN, code
from tests.support.repos import Source
from tests.support.servers import TOKEN, USERNAME


def test_a_second_daemon_is_refused_and_the_first_goes_on(new_daemon):
    first = new_daemon().start()
    for shared in ({"state_dir": first.env["MIRRORD_STATE_DIR"]}, {"socket": first.socket}):
        refusal = new_daemon("second", **shared).ctl("run", program="mirrord", status=1)
        assert "already running" in refusal.stderr
    assert first.json("status") == []


def test_a_stale_socket_is_replaced_but_a_file_is_not(new_daemon):
    daemon = new_daemon()
    daemon.socket.write_text("someone's notes")
    daemon.ctl("run", program="mirrord", status=2)
    assert daemon.socket.read_text() == "someone's notes"
    daemon.socket.unlink()
    socket.create_server(str(daemon.socket), family=socket.AF_UNIX).close()
    assert daemon.start().json("status") == []
    daemon.stop()
    assert not daemon.socket.exists()


def test_the_database_is_private_and_has_the_documented_shape(mirror):
    daemon = mirror.daemon
    files = list((daemon.folder / "state").glob("mirrord.db*"))
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600] * 3
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o660
    assert daemon.sql("PRAGMA journal_mode") == [("wal",)]
    assert daemon.sql(
        """SELECT m.id, remote_url, auth_type, username, substr(encrypted_secret, 1, 5), public_key,
                  host_key, enabled, last_attempt_at <= last_success_at, m.last_error,
                  state, attempts, next_attempt_at, s.last_error
           FROM push_mirror m JOIN mirror_sync s ON mirror_id = m.id LIMIT 1"""
    ) == [
        (
            mirror.id,
            mirror.view()["url"],
            "token",
            USERNAME,
            "enc1:",
            None,
            None,
            1,
            1,
            None,
            "SYNCED",
            1,
            None,
            None,
        )
    ]


def test_one_push_reaches_every_enabled_mirror(daemon, source, https, ssh):
    first, second, off = (daemon.add(source, s).settled() for s in (https, ssh, https))
    off.ctl("disable")
    before = source.tip()
    source.push_commit()
    first.settled()
    second.settled()
    assert (off.view()["state"], off.target.tip()) == ("disabled", before)
    assert "disabled" in off.ctl("sync", status=1).stderr
    off.ctl("enable")
    off.settled()


def test_a_state_that_one_mirror_saw_reaches_the_others(daemon, source, https):
    first, second = (daemon.add(source, https, "--no-hook").settled() for _ in range(2))
    source.commit()
    first.sync()
    second.settled()


def test_the_sweep_finds_what_no_hook_reported(new_daemon, source, https):
    source.commit("deep/er/branch")
    daemon = new_daemon(sweep_interval="50ms").start()
    mirror = daemon.add(source, https, "--no-hook").settled()
    daemon.wait(lambda: daemon.sql("SELECT stamp FROM repository") != [(None,)])
    source.commit("deep/er/branch")
    mirror.settled()
    source.set({"deep/er/branch": None})
    mirror.settled()


def test_an_unchanged_source_does_not_revive_a_dead_letter(new_daemon, source, https, folder):
    daemon = new_daemon(sweep_interval="50ms", retry_base="10ms", max_attempts=3).start()
    dead = daemon.add(source, https)
    dead.settled().target.hook("pre-receive", "exit 1")
    source.commit()
    assert dead.until("failed")["attempts"] == 3
    daemon.wait(lambda: "[warning  ] sync_failed" in daemon.log())
    attempts = len(dead.history())

    daemon.restart()
    source.git("pack-refs", "--all")
    subprocess.run(source.path / "hooks/post-receive", cwd=source, check=True)
    witness = daemon.add(Source(folder / "witness.git"), https, "--no-hook")
    for _ in range(3):
        witness.source.commit()
        witness.settled()
    assert (dead.view()["state"], len(dead.history())) == ("failed", attempts)

    (dead.target.path / "hooks/pre-receive").unlink()
    source.push_commit()
    dead.settled()


def test_a_repository_that_is_away_for_a_while_loses_nothing(new_daemon, source, https, folder):
    daemon = new_daemon(sweep_interval="50ms").start()
    mirror = daemon.add(source, https).settled()
    refs = mirror.target.refs()
    source.path.rename(folder / "away")
    assert code(mirror.until("retrying")) == "source_missing"
    assert daemon.json("status", source)[0]["id"] == mirror.id
    source.path.mkdir()
    assert (code(mirror.sync()), mirror.target.refs()) == ("source_missing", refs)
    (folder / "away").rename(source.path)
    mirror.settled()
    assert daemon.sql("SELECT missing_seconds FROM repository") == [(0,)]


def test_a_deleted_repository_loses_its_mirrors_after_the_grace(new_daemon, source, https):
    daemon = new_daemon(sweep_interval="50ms", missing_grace="300ms").start()
    mirror = daemon.add(source, https).settled()
    refs = mirror.target.refs()
    shutil.rmtree(source)
    daemon.wait(lambda: daemon.sql("SELECT count(*) FROM push_mirror") == [(0,)])
    assert daemon.sql("SELECT count(*) FROM mirror_sync") == [(0,)]
    assert mirror.target.refs() == refs


def test_remove_and_sigterm_do_not_wait_for_a_hung_target(new_daemon, source, https, new_relay):
    daemon, relay = new_daemon().start(), new_relay()
    urls = [https.url(https.new_repo(), relay.port) for _ in range(2)]
    removed, kept = (daemon.add(source, https, url=url) for url in urls)
    daemon.wait(lambda: [view["state"] for view in daemon.json("status")] == ["running"] * 2)
    kept.ctl("sync", "--wait", "--timeout", "100ms", status=3)
    removed.ctl("remove", "--yes")
    daemon.stop()
    assert daemon.sql("SELECT mirror_id, state, attempts FROM mirror_sync") == [
        (kept.id, "PENDING", 0)
    ]


def test_memory_stays_flat_under_a_large_pack(new_daemon, source, shared_server):
    def peak_mib():
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    daemon = new_daemon().start()
    mirrors = [daemon.add(source, shared_server(name)).settled() for name in ("https", "ssh")]
    before = peak_mib()
    source.git("config", "core.compression", "0")
    source.git("config", "fastimport.unpackLimit", "0")
    source.commit(files={"noise": random.Random(4).randbytes(96 * 2**20)})
    for mirror in mirrors:
        mirror.target.git("config", "receive.unpackLimit", "1")
    for mirror in mirrors:
        assert mirror.sync()["state"] == "synced"
    assert peak_mib() - before < 32


def test_run_with_a_repository_and_url_sets_all_up_once(new_daemon, source, https, folder):
    daemon, target = new_daemon(secret_key=""), https.new_repo()
    (folder / "token").write_text(f"{TOKEN}\n")
    login = ["--username", USERNAME, "--token-file", folder / "token"]
    daemon.start(source, https.url(target), *login)
    daemon.wait((source.path / "hooks/post-receive").exists)
    commit = source.push_commit()
    daemon.wait(lambda: target.tip() == commit)
    daemon.stop()
    daemon.start(source, https.url(target), *login)
    daemon.wait(lambda: "is there already" in daemon.log())
    assert len(daemon.json("status")) == 1


def test_run_with_a_refused_url_ends_with_the_reason(new_daemon, source):
    done = new_daemon().ctl("run", source, "git@self.test:a", program="mirrord", status=2)
    assert "this server itself" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_demo_mirrors_a_clone_and_cleans_up(source, folder):
    (scratch := folder / "scratch").mkdir()
    before = source.refs()
    env = {"PATH": os.environ["PATH"], "TMPDIR": str(scratch)}
    said = subprocess.check_output([BIN / "mirrord", "demo", source], env=env, text=True)
    assert "mirror 1: in sync" in said
    assert (source.refs(), list(scratch.iterdir())) == (before, [])


def test_restarts_do_not_use_up_the_grace(new_daemon, source, https):
    daemon = new_daemon(missing_grace="2h").start()
    mirror = daemon.add(source, https).settled()
    shutil.rmtree(source)
    for _ in range(4):
        daemon.restart()
        assert code(mirror.sync()) == "source_missing"


def test_a_repository_that_moved_and_left_a_link_keeps_its_hook(new_daemon, source, https, folder):
    daemon = new_daemon().start()
    mirror = daemon.add(source, https).settled()
    source.path.rename(folder / "moved.git")
    source.path.symlink_to("moved.git")
    daemon.restart()
    daemon.wait(lambda: daemon.run("status", source).returncode == 0)
    source.push_commit()
    mirror.settled()


def test_run_can_be_interrupted_at_the_prompt_for_a_token(new_daemon, source):
    ours, theirs = pty.openpty()
    command = ["setsid", "-wc", BIN / "mirrord", "run", source, "https://127.0.0.1:1/a"]
    with subprocess.Popen(
        command, env=new_daemon().env, stdin=theirs, stdout=theirs, stderr=theirs
    ) as run:
        screen = b""
        while b"Token:" not in screen:
            screen += os.read(ours, 1000)
        os.write(ours, b"\x03")
        assert run.wait(30) == 1
    os.close(ours)
    os.close(theirs)
