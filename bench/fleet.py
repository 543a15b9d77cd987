"""Many repositories, and the cost of asking about them."""

import subprocess
import time
import venv
from concurrent.futures import ThreadPoolExecutor

from bench import cpu
from bench.delay import measure
from bench.lab import compare, frozen, memory_mib, report, spread, timed, wait_for_syncs
from mirrord.control import messages
from tests.support.repos import Repo


def _small_repo(lab):
    repo = Repo(lab.new_path())
    repo.commit()
    repo.git("repack", "-adq")
    return repo


def populate(lab, daemon, server, count, port=None):
    original, credential = _small_repo(lab), lab.add_credential(daemon, server)

    def add(_):
        target = lab.target_like(original, server)
        return lab.add(daemon, lab.copy(original), server, target, port, credential)

    with ThreadPoolExecutor(4) as pool:
        mirrors = list(pool.map(add, range(count)))
    daemon.ask(messages.Sync(None))
    _wait_until_idle(daemon)
    return original, mirrors


def _wait_until_idle(daemon):
    while daemon.sql("SELECT 1 FROM mirror_sync WHERE state = 'PENDING' LIMIT 1"):
        time.sleep(0.05)
    assert daemon.sql("SELECT last_error FROM push_mirror WHERE last_error IS NOT NULL") == []


def changed(lab, count=500):
    """Times many mirrors that get one new commit at the same moment, with no connection kept."""
    for name, server in lab.transports.items():
        for where, port in (("50 ms", lab.far[server]), ("loopback", None)):
            with lab.daemon() as daemon:
                original, mirrors = populate(lab, daemon, server, count, port)
                pushes = [
                    (m.source, server, lab.target_like(original, server), port) for m in mirrors
                ]
                ours, peers = [], []
                for _ in range(3):
                    ours.append(count / _catch_up(daemon, mirrors))
                    peers.append(count / lab.peer_pushes(pushes))
            compare(f"{count} changed repositories, {name}, {where}", ours, peers, "a second")


def _catch_up(daemon, mirrors):
    """Commits while the daemon is frozen. Returns the seconds from its thaw to the last sync."""
    daemon.restart()
    daemon.wait(lambda: all(mirror["watched"] for mirror in daemon.ask(messages.Status())))
    cpu.when_quiet(daemon)
    with frozen(daemon):
        tips, since = [mirror.source.commit() for mirror in mirrors], time.time()
    seconds = timed(wait_for_syncs, daemon, len(mirrors), since)
    assert [mirror.target.tip() for mirror in mirrors] == tips
    return seconds


def sync_all(lab, count=60):
    """Times the command, from its start to its end, when it finds each source changed."""
    with lab.daemon() as daemon:
        original, mirrors = populate(lab, daemon, lab.https, count)
        pushes = [(m.source, lab.https, lab.target_like(original, lab.https)) for m in mirrors]
        ours, peers = [], []
        for _ in range(5):
            # Watching or a sweep would send the commits before the command starts.
            daemon.restart(watch="false")
            cpu.when_quiet(daemon)
            tips = [mirror.source.commit() for mirror in mirrors]
            ours.append(count / timed(daemon.ctl, "sync", "--all", "--wait"))
            assert [mirror.target.tip() for mirror in mirrors] == tips
            peers.append(count / lab.peer_pushes(pushes))
    measured = f"`sync --all --wait`, {count} changed repositories, HTTPS, loopback"
    compare(measured, ours, peers, "a second")


def idle(lab, counts=(1_000, 10_000)):
    for count in counts:
        with lab.daemon() as daemon:
            populate(lab, daemon, lab.https, count)
            busy_peak = memory_mib(daemon)
            unstamped = "SELECT 1 FROM repository WHERE stamp IS NULL LIMIT 1"
            while daemon.sql(unstamped):
                time.sleep(1)
            # Long enough for two sweeps, and for the audits that fall due meanwhile.
            before, seconds = cpu.used(daemon), 120
            time.sleep(seconds)
            share = (cpu.used(daemon) - before) / seconds
            sizes = f"{memory_mib(daemon, 'VmRSS'):.0f} MiB ({busy_peak:.0f} MiB while all synced)"
            statuses = [timed(daemon.ctl, "status") for _ in range(5)]
            starts = []
            for _ in range(3):
                daemon.stop()
                starts.append(timed(lambda: daemon.start().ask(messages.Status(1))))
            usage = f"{sizes}, {share:.2%} of a core"
            report(f"{count:,} repositories, idle", usage)
            report("from its start to its first answer", spread(starts))
            report("`mirrorctl status`", spread(statuses))


def show(lab):
    with lab.daemon() as daemon:
        _, [mirror] = populate(lab, daemon, lab.https, 1)

        # The baseline has no packages, since their start-up files would slow it down.
        venv.create(bare := lab.new_path(), symlinks=True)

        def python():
            subprocess.run([bare / "bin/python", "-c", ""], env=daemon.env, check=True)

        samples = measure(lab, lambda: timed(mirror.ctl, "show"), lambda: timed(python))
        compare("`mirrorctl show`, and a bare Python start", *samples)
