"""The progress of a running sync, as a user sees it."""

import os
import pty
import subprocess

from tests.support.daemon import BIN
from tests.support.repos import noise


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
