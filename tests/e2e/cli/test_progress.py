"""The progress of long commands, as a user sees it."""

import threading

from tests.support.daemon import BIN
from tests.support.repos import noise, until_exists
from tests.support.terminal import Terminal

ERASE = b"\r\x1b[K"


def test_a_long_sync_shows_its_progress(mirror, source, directory):
    mirror.target.hook("pre-receive", until_exists(directory / "go"))
    source.commit(files=noise(3))
    command = [BIN / "mirrorctl", "sync", str(mirror.id), "--wait"]
    with Terminal(command, mirror.daemon.env) as waiting:
        waiting.expect(b"sending 3/3 objects, 3.0 MiB, ")
        assert "3/3 objects, 3.0 MiB" in mirror.ctl("status").stdout
        (directory / "go").touch()
        assert waiting.finish() == 0
    # Watching has queued a sync too, which may run after this one.
    assert mirror.until("synced")["progress"] is None


def test_commands_on_many_mirrors_count_them_and_show_the_time_left(new_daemon, https, source):
    daemon, released = new_daemon().start(), threading.Event()
    # With a shared credential, the others would first wait for the stalled login.
    for name in ("a-slow.git", "b.git", "c.git"):
        daemon.add(source, https, target=https.new_repo(name)).until_synced()

    def stall(request):
        if "a-slow" in request.path:
            released.wait(90)

    def on_terminal(*args):
        return Terminal([BIN / "mirrorctl", *args], daemon.env)

    https.fault = stall
    try:
        with (
            on_terminal("verify", "--all", "--json") as as_json,
            on_terminal("verify", "--all") as verify,
            on_terminal("doctor") as doctor,
            on_terminal("sync", "--all", "--wait") as sync,
            on_terminal("sync", "--all", "--timeout", "2s") as impatient,
        ):
            verify.expect(b"2 of 3 mirrors compared, about ")
            doctor.expect(b"2 of 3 mirrors compared, about ")
            sync.expect(b"2 of 3 mirrors done, about ")
            # The daemon's tallies do not prolong a timeout.
            assert impatient.finish() == 3
            released.set()
            assert [each.finish() for each in (as_json, verify, sync)] == [0, 0, 0]
    finally:
        released.set()
    # The line is erased before the report.
    assert verify.screen.rpartition(ERASE)[2].startswith(b"mirror ")
    assert as_json.screen.startswith(b"[{") and ERASE not in as_json.screen
