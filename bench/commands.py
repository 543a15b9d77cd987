"""The time of each of an administrator's commands, on a small site and on a large one."""

import contextlib
import os
import shutil
import socket
import sqlite3
import statistics
import subprocess
import threading
import time
import tomllib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec.structs import replace

from bench import cpu
from bench.fleet import populate
from bench.lab import OWNER, compare, report, spread, timed
from bench.site import QUEUED, site
from mirrord.control import messages
from mirrord.errors import Failure
from mirrord.model.ledger import Entry
from mirrord.store import ledgers
from tests.support.daemon import Daemon, as_user
from tests.support.repos import ENV, Repo, owned_by
from tests.support.servers import TOKEN, USERNAME

SIZES = (10, 10_000)
# `setup` checks the files' modes only if the daemon is not root, as under the shipped unit.
_DAEMON_USER = 4002
# A command is repeated until it has taken this many seconds, but five times at most.
_ENOUGH = 2.0
# Plain git lists only so many of a site's targets.
_PEER_SAMPLE = 200


def commands(lab):
    """The last column is the longest that the daemon has kept another request waiting."""
    for count in SIZES:
        with site(lab, count) as each:
            report(f"**{count:,} repositories**", "", "", "longest wait of another request")
            _setup(lab, each)
            for part in (partial(_reading, lab), _changed_rule, _failing, _held):
                with each.restored_afterwards():
                    part(each)


def verify(lab, count=60):
    """`verify --all` against real servers that are 50 ms away."""
    for name, server in lab.transports.items():
        with lab.daemon() as daemon:
            _, mirrors = populate(lab, daemon, server, count, lab.far[server])
            accesses = [lab.peer_access(server, m.target, lab.far[server]) for m in mirrors]
            ours, peers = [], []
            for _ in range(3):
                ours.append(timed(daemon.ctl, "verify", "--all"))
                peers.append(_list_refs(accesses))
        compare(f"`verify --all` of {count}, {name}, and 8 `git ls-remote`", ours, peers, "s")


def _reading(lab, a_site):
    """The commands that change nothing, while all mirrors are in sync."""
    daemon = a_site.daemon
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    daemon.configure(http_listen=port, http_token_file=a_site.token_file)
    daemon.configure(socket_group=OWNER if os.geteuid() == 0 else "")
    a_site.start()
    daemon.configure(http_listen="", http_token_file="")
    a_site.wait_until_idle()
    for command in ("status", "status --long", "status --json", "health", "rules"):
        _time_command(daemon, command)
    _time(daemon, "`GET /metrics`", partial(_get, f"http://127.0.0.1:{port}/metrics"))
    _time(daemon, "`history REPO`", partial(daemon.ctl, "history", a_site.root / "0/r1.git"))
    for command in ("history --all", "reload --dry-run", "reload", "verify 1"):
        _time_command(daemon, command)
    urls = daemon.sql("SELECT remote_url FROM push_mirror LIMIT ?", _PEER_SAMPLE)
    accesses = [lab.peer_access_to(url) for (url,) in urls]
    peer = _list_refs(accesses) * a_site.count / len(urls)
    _time_command(daemon, "verify --all", peer=peer)
    _time_command(daemon, "doctor")


def _changed_rule(a_site):
    rule = a_site.settings_file.read_text()
    a_site.start()
    a_site.wait_until_idle()
    try:
        a_site.settings_file.write_text(f'{rule}exclude = ["refs/heads/wip/*"]\n')
        _time_command(a_site.daemon, "reload", ", which changes every mirror", once=True)
    finally:
        a_site.settings_file.write_text(rule)


def _failing(a_site):
    a_site.fail_all()
    _queue_like(a_site, 1)
    a_site.down_file.touch()
    a_site.start()
    cpu.when_quiet(a_site.daemon)
    _time_command(a_site.daemon, "status", ", all failing")
    a_site.down_file.unlink()


def _held(a_site):
    daemon = a_site.daemon
    _hold_all(a_site)
    # An audit would find that a copied hold has no cause, and lift it.
    daemon.configure(audit_interval="0")
    a_site.start()
    daemon.configure(audit_interval="")
    cpu.when_quiet(daemon)
    _time_command(daemon, "status", ", all held")
    _time_command(daemon, "approve 2 --yes", once=True)
    _time_command(daemon, "approve --yes", ", all held", once=True)


def _hold_all(a_site):
    """The site-wide hold stops one mirror. The others get a copy, to save their time."""
    daemon = a_site.daemon
    a_site.start()
    cpu.when_quiet(daemon)
    source = Repo(a_site.add(0))
    daemon.sql("INSERT INTO default_branch_drop SELECT id, ? FROM repository", time.time())
    source.git("update-ref", "refs/heads/main", source.git("commit-tree", "-m.", "main^{tree}"))
    query = "SELECT id FROM push_mirror WHERE last_error_code = 'site_hold'"
    [(held,)] = daemon.wait(lambda: daemon.sql(query))
    daemon.stop()
    a_site.copy_state(held)
    _queue_like(a_site, held)
    with contextlib.closing(sqlite3.connect(daemon.directory / "state/mirrord.db")) as db, db:
        hold = ledgers.load_notes(db, held).hold
        for (number,) in db.execute("SELECT id FROM push_mirror").fetchall():
            notes = replace(ledgers.load_notes(db, number), hold=hold)
            ledgers.record(db, number, Entry(notes=notes))


def _queue_like(a_site, mirror_id):
    """Gives each mirror that is not queued a copy of this one's job, which is not due for a day."""
    a_site.daemon.sql(
        f"""INSERT INTO mirror_sync (mirror_id, attempts, next_attempt_at, wait_seconds, requests)
            SELECT m.id, attempts, next_attempt_at + 86400, 86400, 0
            FROM push_mirror m, (SELECT * FROM {QUEUED} AND mirror_id = ?)
            WHERE m.id NOT IN (SELECT mirror_id FROM {QUEUED})""",
        mirror_id,
    )


def _setup(lab, a_site):
    """A new daemon gets a copy of the repositories, so that the site's own get no hooks."""
    directory = lab.new_path()
    (own := directory / "daemon").mkdir(parents=True)
    subprocess.run(["cp", "-a", a_site.root, directory / "git"], check=True)
    (own / "mirrord.toml").touch()
    prefix = ()
    if os.geteuid() == 0:
        prefix = as_user(_DAEMON_USER, [OWNER])
        owned_by(_DAEMON_USER, own)
    daemon = Daemon(own, lab.authority.ca_file, prefix, config=own / "mirrord.toml")
    daemon.configure(sweep_interval="", retry_base="", audit_interval="", watch="")
    daemon.configure(socket_group=OWNER if prefix else "")
    [rule] = tomllib.loads(a_site.settings_file.read_text())["rule"]
    command = ["setup", directory / "git", rule["url"], "--username", USERNAME]
    command += ["--token-file", a_site.token_file, "--yes", "--timeout", "1s"]
    try:
        daemon.start()
        run = partial(daemon.run, *command, timeout=900)
        _time(daemon, "`setup`, with at most 1 s of the first sync", run, once=True)
        assert daemon.sql("SELECT count(*) FROM push_mirror") == [(a_site.count,)]
        assert (directory / "git/0/r1.git/hooks/post-receive").exists()
    finally:
        daemon.stop()
        shutil.rmtree(directory)


def _time_command(daemon, command, remark="", **how):
    run = partial(daemon.ctl, *command.split(), timeout=900)
    _time(daemon, f"`{command}`{remark}", run, **how)


def _time(daemon, measure, work, *, once=False, peer=None):
    with _waits_of_others(daemon) as waits:
        samples = [timed(work)]
        while not once and len(samples) < 5 and sum(samples) < _ENOUGH:
            samples.append(timed(work))
    ours = spread(samples, "ms" if max(samples) < 1 else "s")
    ratio = peer and statistics.median(samples) / peer
    how = f"8 `git ls-remote` at once, scaled from at most {_PEER_SAMPLE} targets"
    against = f"{peer:,.1f} s for {how}; ratio {ratio:.2f}" if peer else ""
    report(measure, ours, against, f"{max(waits) * 1000:,.0f} ms")


@contextlib.contextmanager
def _waits_of_others(daemon):
    """Times a small request again and again. Like a sync, it needs the event loop and database."""
    waits, ended = [], threading.Event()

    def ask():
        with contextlib.suppress(Failure):  # no mirror has this id
            daemon.ask(messages.Status(0))

    def keep_asking():
        while True:
            waits.append(timed(ask))
            if ended.wait(0.1):
                return

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield waits
        finally:
            ended.set()
        asking.result()


def _get(url):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        assert b"mirrord_lag_seconds{" in answer.read()


def _list_refs(accesses):
    """Runs `git ls-remote` for each, eight at once, and returns the total time."""
    run = partial(subprocess.run, env=ENV, check=True, stdout=subprocess.DEVNULL)
    with ThreadPoolExecutor(8) as pool:
        return timed(lambda: list(pool.map(run, ([*git, "ls-remote", u] for git, u in accesses))))
