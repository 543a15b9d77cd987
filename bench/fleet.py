"""Many repositories, and the cost of asking about them."""

import subprocess
import time
import venv
from concurrent.futures import ThreadPoolExecutor

from bench.delay import measure
from bench.lab import compare, cpu_seconds, memory_mib, report, spread, timed
from mirrord.control import messages
from tests.support.repos import Repo


def _small_repo(lab):
    repo = Repo(lab.new_path())
    repo.commit()
    repo.git("repack", "-adq")
    return repo


def _populate(lab, daemon, server, count, port=None):
    original = _small_repo(lab)

    def add(_):
        return lab.add(daemon, lab.copy(original), server, lab.target_like(original, server), port)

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
    """Times many mirrors with one new commit and no kept connection, as after a downtime."""
    for name, server in lab.transports.items():
        for where, port, runs in (("50 ms", lab.far[server], 3), ("loopback", None, 1)):
            with lab.daemon() as daemon:
                original, mirrors = _populate(lab, daemon, server, count, port)
                pushes = [
                    (m.source, server, lab.target_like(original, server), port) for m in mirrors
                ]
                ours, peers = [], []

                def catch_up(daemon=daemon):
                    daemon.ask(messages.Sync(None, wait=True))

                for _ in range(runs):
                    daemon.restart()
                    for mirror in mirrors:
                        mirror.source.commit()
                    ours.append(count / timed(catch_up))
                    peers.append(count / lab.peer_pushes(pushes))
                assert all(mirror.target.tip() == mirror.source.tip() for mirror in mirrors)
            compare(
                f"{count} changed repositories, {name}, {where}",
                ours,
                peers,
                "a second",
            )


def idle(lab, counts=(1_000, 10_000)):
    for count in counts:
        with lab.daemon() as daemon:
            _populate(lab, daemon, lab.https, count)
            busy_peak = memory_mib(daemon)
            unstamped = "SELECT 1 FROM repository WHERE stamp IS NULL LIMIT 1"
            while daemon.sql(unstamped):
                time.sleep(1)
            # Long enough for two sweeps, and for the audits that fall due meanwhile.
            before, seconds = cpu_seconds(daemon), 120
            time.sleep(seconds)
            share = (cpu_seconds(daemon) - before) / seconds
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
        _, [mirror] = _populate(lab, daemon, lab.https, 1)

        # The baseline has no packages, since their start-up files would slow it down.
        venv.create(bare := lab.new_path(), symlinks=True)

        def python():
            subprocess.run([bare / "bin/python", "-c", ""], env=daemon.env, check=True)

        samples = measure(lab, lambda: timed(mirror.ctl, "show"), lambda: timed(python))
        compare("`mirrorctl show`, and a bare Python start", *samples)
