"""Waits for syncs or restore tests, and shows their progress on stderr if that is a terminal."""

import time

from mirrord import tally
from mirrord.cli.client import Client
from mirrord.cli.output import countdown, render, restore_tests
from mirrord.control import messages as m
from mirrord.errors import Unreachable
from mirrord.model.codes import Code


def sync_and_wait(
    client: Client, which: m.Selection, timeout: float | None
) -> list[m.SyncView] | None:
    """Wait for an attempt of each mirror. Returns None if the time runs out first."""
    next_at, activity, describer = 0.0, "", countdown.Describer()

    def update(synced: tally.Tally | None) -> None:
        nonlocal next_at, activity
        if synced is None:
            countdown.show("")
            return
        if (began := time.monotonic()) >= next_at:
            with tally.listening(None):
                activity = render.activity(client.ask(m.Status(which), list[m.MirrorView]))
            # Use at most a tenth of the daemon's time. The status of thousands of mirrors is slow.
            next_at = began + 10 * (time.monotonic() - began)
        countdown.show(_line(describer, synced, activity))

    try:
        with tally.listening(update if countdown.is_shown() else None):
            return client.ask(m.Sync(which, wait=True), list[m.SyncView], timeout)
    except Unreachable as failure:
        if failure.problem.code != Code.NO_ANSWER:
            raise
        return None


def verify_by_restoring(client: Client, which: m.Selection) -> list[m.RestoredPlanView]:
    """Wait for a comparison and a restore test of each mirror."""
    plans: list[m.RestoredPlanView] = []
    began, describer = time.monotonic(), countdown.Describer()
    try:
        for update in client.each_reply(m.VerifyRestore(which), m.RestoreTestUpdate):
            plans += update.plans
            if not update.plans:
                seconds = time.monotonic() - began
                tested = tally.Tally("mirrors tested", update.number - 1, update.total, seconds)
                countdown.show(_line(describer, tested, restore_tests.activity(update)))
    finally:
        countdown.show("")
    return plans


def _line(describer: countdown.Describer, mirrors: tally.Tally, activity: str) -> str:
    return activity if mirrors.total < 2 else f"{describer.describe(mirrors)}; {activity}"
