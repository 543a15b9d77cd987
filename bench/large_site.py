"""100,000 repositories under one rule: idle, with a new one, and during and after an outage."""

import itertools
import time
from functools import partial

from bench import cpu
from bench.lab import compare, memory_mib, report, spread
from bench.site import QUEUED, site
from mirrord.control import messages

SMALL = 500
# Usage is measured for this many seconds: four turns of the audit, and seven or eight sweeps.
WINDOW = 480
SYNCS = 1000
FAILURES = 10_000


def site_idle(lab):
    with site(lab, lab.site_size) as large:
        starts = _time_starts(large)
        large.wait_until_idle()
        report(f"{large.count:,} repositories, idle", _usage(large))
    report("from its start to its first answer", spread(starts))


def site_down(lab):
    """Every target is down: as that begins, once every mirror has failed, and with all queued."""
    with site(lab, lab.site_size) as large, large.restored_afterwards():
        daemon = large.daemon
        large.start()
        large.wait_until_idle()
        large.down_file.touch()
        report(f"{large.count:,} repositories, as all targets go down", _usage(large))

        daemon.stop()
        large.fail_all()
        large.down_file.touch()
        large.start()
        daemon.ask(messages.Sync(1, wait=True))
        cpu.when_quiet(daemon)
        report("once every mirror has failed", _usage(large))

        daemon.stop()
        _queue_all(large)
        starts, before = _time_starts(large), _attempts(large)
        while _attempts(large) < before + FAILURES:
            time.sleep(1)
        report(f"all queued, over {FAILURES:,} failures", f"at most {memory_mib(daemon):.0f} MiB")
    report("from its start to its first answer", spread(starts))


def site_new(lab):
    """From a repository's appearing under the rule's root to the end of its first sync."""
    samples = []
    for count in (lab.site_size, SMALL):
        with site(lab, count) as each, each.restored_afterwards():
            each.start()
            each.wait_until_idle()
            samples.append(
                [cpu.cost(each.daemon, partial(each.add, n)) for n in range(lab.runs + 1)][1:]
            )
    compare(f"CPU, a new repository among {lab.site_size:,}, and among {SMALL}", *samples)


def site_outage(lab):
    """All mirrors are queued: by the end of an outage, or as if each source had changed."""
    samples = []
    with site(lab, lab.site_size) as large:
        for has_outage in (True, False):
            with large.restored_afterwards():
                if has_outage:
                    large.fail_all()
                else:
                    _queue_all(large)
                large.start()
                large.daemon.ask(messages.Sync(1, wait=True))
                samples.append(_costs_of_syncs(large))
    compare(f"CPU, a sync after an outage among {large.count:,}, and a usual one", *samples)


def _time_starts(a_site):
    """Starts the daemon three times, and leaves it running."""
    starts = []
    for _ in range(3):
        a_site.daemon.stop()
        starts.append(a_site.start())
    return starts


def _usage(a_site):
    daemon = a_site.daemon
    before, attempts = cpu.used(daemon), _attempts(a_site)
    time.sleep(WINDOW)
    share, attempts = (cpu.used(daemon) - before) / WINDOW, _attempts(a_site) - attempts
    return f"{share:.2%} of a core, with {attempts} attempts; at most {memory_mib(daemon):.0f} MiB"


def _queue_all(a_site):
    a_site.daemon.sql(
        "INSERT INTO mirror_sync (mirror_id, next_attempt_at) SELECT id, 0 "
        f"FROM push_mirror WHERE id NOT IN (SELECT mirror_id FROM {QUEUED})"
    )


def _attempts(a_site):
    return a_site.daemon.sql("SELECT coalesce(max(id), 0) FROM sync_attempt")[0][0]


def _costs_of_syncs(a_site):
    """The mean of each of three runs of syncs. A run before them shares the work of the start."""
    daemon, marks = a_site.daemon, []
    while len(marks) < 5:
        count = _attempts(a_site)
        if not marks or count >= marks[-1][0] + SYNCS:
            marks.append((count, cpu.used(daemon)))
        time.sleep(0.2)
    failed = "SELECT error FROM sync_attempt WHERE id > ? AND result != 'synced'"
    assert daemon.sql(failed, marks[0][0]) == []
    return [(t2 - t1) / (n2 - n1) for (n1, t1), (n2, t2) in itertools.pairwise(marks[1:])]
