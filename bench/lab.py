"""What all benchmarks share: the servers, the daemon, and the peer (`git push --mirror`)."""

import contextlib
import functools
import itertools
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from bench import data, distance
from bench.stopwatch import Stopwatch
from mirrord.control import messages
from tests.support import servers
from tests.support.daemon import Daemon, Mirror
from tests.support.repos import ENV, Repo, owned_by

ROUND_TRIP = 0.050
# As under the shipped unit, the sources belong to another user than the daemon.
OWNER = 4001


class Lab:
    def __init__(self, directory, cleanup, runs, given_repo, site_size, kept_directory):
        self.directory, self.runs, self.given_repo = directory, runs, given_repo
        # The repositories of the large site, and its directory if it is to outlast this run.
        self.site_size, self.kept_directory = site_size, kept_directory
        self.stopwatch = Stopwatch()
        self._names = itertools.count()
        self.authority = servers.Authority(directory)
        self.https = servers.Nginx(directory / "nginx", self.authority, workers=64)
        cleanup.callback(self.https.close)
        self.ssh = servers.OpenSsh(directory / "sshd")
        cleanup.callback(self.ssh.close)
        self.far = {
            server: cleanup.enter_context(distance.relay(server.port, ROUND_TRIP))
            for server in (self.https, self.ssh)
        }
        subprocess.run(
            ["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", directory / "key"], check=True
        )
        self.ssh.authorize((directory / "key.pub").read_text().strip())
        (directory / "known_hosts").write_text(f"* {self.ssh.host_key}\n")

    @property
    def transports(self):
        return {"HTTPS": self.https, "SSH": self.ssh}

    def new_path(self):
        return self.directory / f"r{next(self._names)}.git"

    def copy(self, repo, path=None):
        return Repo(shutil.copytree(repo, path or self.new_path()))

    def target_like(self, repo, server):
        return self.copy(repo, server.root / self.new_path().name)

    def source(self, commits=200):
        """A fresh copy of the given repository, or of a generated one."""
        return self.copy(self._original(commits if not self.given_repo else 0))

    @functools.cache  # noqa: B019 - there is one Lab, and it lasts as long as the program
    def _original(self, commits):
        if not self.given_repo:
            return data.history(self.new_path(), commits)
        repo = Repo(self.new_path())
        repo.git(
            "fetch", "-q", self.given_repo, "refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*"
        )
        repo.git("fetch", "-q", self.given_repo, "+HEAD:refs/heads/main")
        repo.git("pack-refs", "--all")
        return repo

    @contextlib.contextmanager
    def daemon(self, **settings):
        """Yields a running daemon. Only its paths and network access differ from the defaults."""
        daemon = Daemon(self.directory / f"d{next(self._names)}", self.authority.ca_file)
        daemon.configure(sweep_interval="", retry_base="", audit_interval="", watch="", **settings)
        try:
            yield daemon.start()
        finally:
            daemon.stop()

    def add_credential(self, daemon, server):
        """Adds a named credential that the server accepts, and returns its name."""
        view = daemon.ask(
            messages.SetCredential("shared", messages.MirrorChanges(**_login(server)))
        )
        if server.is_ssh:
            server.authorize(view["public_key"])
        return view["name"]

    def add(self, daemon, source, server, target, port=None, credential=None):
        """Adds a mirror with no hook. Uses the socket, to save the time of starting mirrorctl."""
        if os.geteuid() == 0:
            owned_by(OWNER, source)
        login = {"credential": credential} if credential else _login(server)
        changes = messages.MirrorChanges(server.url(target, port), **login)
        view = daemon.ask(messages.Add(bytes(source.path), changes))
        if server.is_ssh and not credential:
            server.authorize(view["public_key"])
        return Mirror(daemon, view["id"], source, target)

    def peer_command(self, source, *where, **options):
        git, url = self.peer_access(*where, **options)
        return [*git, f"--git-dir={source.path}", "push", "-q", "--mirror", url]

    @property
    def peer_ssh(self):
        known_hosts = self.directory / "known_hosts"
        return f"ssh -F none -i {self.directory}/key -o UserKnownHostsFile={known_hosts}"

    def peer_access(self, server, target, port=None, multiplexed=False):
        return self.peer_access_to(server.url(target, port), multiplexed)

    def peer_access_to(self, url, multiplexed=False):
        """Returns the start of a git command, and the URL, with the token in it as Gitea has it."""
        login = f"{servers.USERNAME}:{quote(servers.TOKEN, safe='')}@"
        url = url.replace("https://", f"https://{login}")
        ssh = self.peer_ssh
        if multiplexed:
            ssh += f" -o ControlMaster=auto -o ControlPersist=10 -o ControlPath={self.directory}/%p"
        settings = [
            "-c",
            f"http.sslCAInfo={self.authority.ca_file}",
            "-c",
            f"core.sshCommand={ssh}",
        ]
        return ["git", *settings], url

    def peer_push(self, *args):
        subprocess.run(self.peer_command(*args), env=ENV, check=True)

    def peer_pushes(self, pushes):
        """Runs the pushes, eight at once, and returns the total time."""
        with ThreadPoolExecutor(8) as pool:
            return timed(lambda: list(pool.map(lambda args: self.peer_push(*args), pushes)))

    def peer_hook(self, source, *args, **options):
        push = shlex.join(self.peer_command(source, *args, **options))
        source.hook("post-receive", f"({push}; touch done) </dev/null >/dev/null 2>&1 &")


def _login(server):
    return {} if server.is_ssh else {"username": servers.USERNAME, "token": servers.TOKEN}


@contextlib.contextmanager
def frozen(daemon):
    """Keeps the daemon from seeing a change before all of it is made."""
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def wait_for_syncs(daemon, count, since):
    """Waits until so many mirrors have ended a sync after that time. Costs the daemon nothing."""
    query = """SELECT count(DISTINCT mirror_id) FROM sync_attempt
               WHERE started_at + seconds > ? AND result = 'synced'"""
    while daemon.sql(query, since) != [(count,)]:
        time.sleep(0.05)


def timed(work, *args, **options):
    began = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - began


def spread(samples, unit="ms"):
    scale, digits = (1000, 0 if min(samples) > 0.02 else 1) if unit == "ms" else (1, 1)
    low, middle, high = (
        f"{scale * pick(samples):,.{digits}f}" for pick in (min, statistics.median, max)
    )
    return f"{middle} {unit}" + (f" ({low} to {high})" if len(samples) > 1 else ", one run")


def report(measure, ours, peers="", figure=""):
    print(f"| {measure} | {ours} | {peers} | {figure} |", flush=True)


def compare(measure, ours, peers, unit="ms"):
    ratio = statistics.median(ours) / statistics.median(peers)
    report(measure, spread(ours, unit), spread(peers, unit), f"{ratio:.2f}")


def memory_mib(daemon, field="VmHWM"):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024
