"""A site: very many repositories under one rule, each with a mirror that has synced."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from bench import cpu, data, uniform_server
from bench.lab import OWNER
from mirrord.control import messages
from tests.support.daemon import Daemon
from tests.support.repos import owned_by
from tests.support.servers import TOKEN, USERNAME

PER_DIRECTORY = 500
QUEUED = "mirror_sync WHERE state = 'PENDING'"
# Its variables for glibc's allocator decide how much memory the daemon holds on to.
_UNIT = Path(__file__).parents[1] / "contrib/systemd/mirrord.service"
_RULE = """
[[rule]]
name = "all"
root = "{directory}/git"
url = "https://127.0.0.1:{port}/{{path}}.git"
username = "{username}"
token_file = "{directory}/token"
"""


class Site:
    def __init__(self, directory, count, daemon):
        self.count, self.daemon = count, daemon
        self.root = directory / "git"
        self.settings_file, self.token_file = directory / "mirrord.toml", directory / "token"
        self.original = directory / "original.git"
        # The targets' server is down while this file exists.
        self.down_file = directory / "down"

    def wait_for_none(self, rows, pause=1.0):
        """Waits until this part of a query, from after its FROM, finds nothing."""
        while self.daemon.sql(f"SELECT 1 FROM {rows} LIMIT 1"):
            assert self.daemon.process.poll() is None, self.daemon.log()[-3000:]
            time.sleep(pause)

    def wait_until_synced(self):
        while self.daemon.sql("SELECT count(*) FROM push_mirror")[0][0] < self.count:
            time.sleep(1)
        self.wait_for_none(QUEUED)
        self.wait_for_none("repository WHERE stamp IS NULL")
        failed = "SELECT last_error FROM push_mirror WHERE last_result IS NOT 'synced' LIMIT 1"
        assert self.daemon.sql(failed) == []

    def start(self):
        """Starts the daemon with an empty log. Returns the seconds until its first answer."""
        (self.daemon.directory / "log").unlink(missing_ok=True)
        began = time.perf_counter()
        self.daemon.start().ask(messages.Status(1))
        return time.perf_counter() - began

    def wait_until_idle(self):
        """Waits for the first sweep, and for the audits that fell due while no daemon ran."""
        self.daemon.ask(messages.Sync(1, wait=True))
        cpu.when_quiet(self.daemon)
        self.wait_for_none(QUEUED)
        cpu.when_quiet(self.daemon)

    def add(self, number):
        """Adds a repository, and waits for its first sync. Returns its path."""
        path = self.root / f"0/new{number}.git"
        subprocess.run(["cp", "-a", self.original, path], check=True)
        query = """SELECT 1 FROM push_mirror WHERE last_result = 'synced'
                   AND repository_id = (SELECT id FROM repository WHERE path = ?)"""
        self.daemon.wait(lambda: self.daemon.sql(query, str(path)))
        return path

    def fail_all(self):
        """One mirror meets an outage. The others get a copy of its state, to save their time."""
        self.start()
        self.down_file.touch()
        self.daemon.ask(messages.Sync(1, wait=True))
        self.daemon.stop()
        self.down_file.unlink()
        self.copy_state(1)
        assert self.daemon.sql("SELECT DISTINCT outage FROM push_mirror") == [("stopped",)]

    def copy_state(self, mirror_id):
        """Gives every mirror the result of this one's last attempt. Stop the daemon first."""
        error = "last_error, last_error_code, last_error_hint, last_error_fix"
        state = f"outage, last_result, behind_since, {error}"
        copy = f"UPDATE push_mirror SET ({state}) = (SELECT {state} FROM push_mirror WHERE id = ?)"
        self.daemon.sql(copy, mirror_id)

    @contextlib.contextmanager
    def restored_afterwards(self):
        """Leaves the site as it was, for the next measure."""
        state, saved = self.daemon.directory / "state", self.daemon.directory / "saved"
        shutil.rmtree(saved, ignore_errors=True)
        shutil.copytree(state, saved)
        try:
            yield
        finally:
            self.daemon.stop()
            for added in self.root.glob("0/new*.git"):
                shutil.rmtree(added)
            shutil.rmtree(state)
            saved.rename(state)


@contextlib.contextmanager
def site(lab, count):
    """Yields a site whose daemon is not running. One that an earlier run has kept is reused."""
    directory = (lab.kept_directory or lab.directory) / f"site{count}"
    if not (directory / "git").exists():
        _make_repositories(directory, count)
    port_file, synced = directory / "port", directory / "synced"
    daemon = Daemon(directory / "daemon", lab.authority.ca_file, config=directory / "mirrord.toml")
    daemon.configure(sweep_interval="", retry_base="", audit_interval="", watch="")
    daemon.env |= re.findall(r"(MALLOC_\w+)=(\d+)", _UNIT.read_text())
    made = Site(directory, count, daemon)
    made.down_file.unlink(missing_ok=True)
    commit = (directory / "commit").read_text()
    # The port is part of each target's URL.
    port = port_file.read_text() if port_file.exists() else 0
    with uniform_server.serving(port, lab.authority.server_pem, commit, made.down_file) as port:
        port_file.write_text(str(port))
        made.token_file.touch(0o600)
        made.token_file.write_text(TOKEN)
        rule = _RULE.format(directory=directory, port=port, username=USERNAME)
        made.settings_file.write_text(rule)
        try:
            if not synced.exists():
                # Watches would take half of what the kernel allows this user, for a long time.
                daemon.restart(watch="false")
                made.wait_until_synced()
                daemon.stop()
                daemon.configure(watch="")
                synced.touch()
            yield made
        finally:
            daemon.stop()


def _make_repositories(directory, count):
    shutil.rmtree(directory, ignore_errors=True)
    draft = directory / "draft"
    (draft / "0").mkdir(parents=True)
    original = data.history(directory / "original.git", 1)
    # The sweep looks into this directory, which `git init` makes by default.
    (original.path / "hooks").mkdir()
    (directory / "commit").write_text(original.tip())
    for number in range(min(count, PER_DIRECTORY)):
        shutil.copytree(original, draft / f"0/r{number}.git")
    if os.geteuid() == 0:
        owned_by(OWNER, draft)
        owned_by(OWNER, original)
    for number in range(1, count // PER_DIRECTORY):
        subprocess.run(["cp", "-a", draft / "0", draft / str(number)], check=True)
    draft.rename(directory / "git")
