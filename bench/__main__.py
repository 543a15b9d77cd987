"""Measures mirrord against `git push --mirror`, and prints a Markdown table."""

import contextlib
import signal
import tempfile
from pathlib import Path

import click

from bench import (
    commands,
    delay,
    encrypted,
    fleet,
    large_site,
    large_sources,
    limits,
    lost_disk,
    recovery,
    volume,
)
from bench.lab import Lab, report

MEASURES = {
    measure.__name__: measure
    for measure in (
        *(delay.kept, delay.rested, delay.cold, delay.refs, delay.burst, delay.crowded, delay.hook),
        delay.force_push,
        *(volume.thin, volume.first, volume.tenfold, volume.fan_out),
        *(recovery.restore, recovery.restore_test, recovery.rewind),
        *(encrypted.snapshot, encrypted.shared, encrypted.large_snapshots),
        *(encrypted.snapshot_peers, encrypted.restore_snapshots),
        *(lost_disk.restore_all, lost_disk.restore_1000),
        *(lost_disk.restore_encrypted, lost_disk.restore_from),
        *(limits.capped, limits.many_refs),
        *(fleet.changed, fleet.sync_all, fleet.idle, fleet.show),
        *(commands.commands, commands.verify),
        *(large_sources.branches, large_sources.held),
        *(large_site.site_idle, large_site.site_down, large_site.site_new, large_site.site_outage),
    )
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MEASURES)))
@click.option(
    "--repo", type=click.Path(exists=True, resolve_path=True), help="Use copies of this repository."
)
@click.option("--runs", default=15, show_default=True, help="Samples of each delay.")
@click.option(
    "--site-size",
    type=click.IntRange(5000),
    default=100_000,
    show_default=True,
    help="Repositories in the site_* measures; a multiple of 500.",
)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Build their sites in this directory, and reuse those that are there.",
)
def main(names, repo, runs, site_size, keep):
    # Treat SIGTERM as Ctrl-C, so that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        directory.chmod(0o755)
        lab = Lab(directory, cleanup, runs, repo, site_size, keep)
        report("measure", "mirrord", "against", "ratio")
        print("|---|---|---|---|")
        for name in names or MEASURES:
            MEASURES[name](lab)


main()
