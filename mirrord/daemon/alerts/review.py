"""Tells a person when a mirror needs them.

Alerts follow from what the database says, and are put into its outbox by the same transaction that
notes them as announced. So a crash loses none, and at worst repeats one that was being delivered.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

import msgspec
import structlog
import trio
from msgspec.structs import replace

from mirrord.config import Settings
from mirrord.control.messages import MirrorView, PlacementView
from mirrord.daemon.admin.rule_reconciler import RuleReconciler
from mirrord.daemon.alerts.channels import AlertChannel
from mirrord.daemon.alerts.delivery import AlertDelivery
from mirrord.daemon.engine.scheduler import Scheduler
from mirrord.daemon.logs import logging_failures
from mirrord.errors import DatabaseDamaged
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.policy.alerts import FLOOD, Event, Notice, OpenIncidents
from mirrord.policy.net.url import parse_url
from mirrord.store import alerts, views
from mirrord.store.database import Connection, Database
from mirrord.text import count

log = structlog.get_logger()

CHANNELS = ("alert_command", "alert_webhook")
# In units of retry_base, so a quarter of an hour: four retries have not mended it.
_STAYS_PARTIAL = 15
_BETWEEN_REVIEWS = 0.25
# At most FLOOD alerts about rescues go out in this time; the others wait, and go as one.
_RESCUE_WINDOW = 600.0


class Alerts:
    def __init__(self, db: Database, scheduler: Scheduler, reconciler: RuleReconciler) -> None:
        self.deliveries = {channel: AlertDelivery(db, channel) for channel in CHANNELS}
        self._db = db
        self._scheduler = scheduler
        self._reconciler = reconciler
        self._news = trio.Event()
        self._rescue_alerts: list[float] = []

    def apply(self, settings: Settings, channels: dict[str, AlertChannel]) -> None:
        self._settings, self._channels = settings, channels
        self.wake()
        for channel, delivery in self.deliveries.items():
            delivery.apply(channels.get(channel), settings.retry_cap)

    def wake(self) -> None:
        self._news.set()

    async def review_forever(self) -> None:
        while True:
            self._news = trio.Event()
            with logging_failures():
                await self._review_once()
            await trio.sleep(_BETWEEN_REVIEWS)
            with trio.move_on_after(min(60, self._settings.retry_base)):
                await self._news.wait()

    def stoppage(self, db: Connection) -> Problem | None:
        """Whether mirrors were retired wholesale, as they are when the settings file is emptied."""
        retired, enabled = alerts.retired_and_enabled(db)
        if not retired or (enabled and not self._settings.blank):
            return None
        cause = "the settings are empty" if self._settings.blank else "no mirror is left running"
        return Problem(
            Code.MIRRORING_STOPPED,
            f"the rules no longer yield {count(retired, 'mirror')}, and {cause}",
            "Put the rules back into the settings file, and run `mirrorctl reload`. If they are "
            "meant to be gone, run `mirrorctl remove --rule NAME` for each.",
        )

    async def _review_once(self) -> None:
        """With no channel nothing is noted, so one that is set later hears of present troubles."""
        if not self._channels:
            return
        try:
            news = await self._db.run(self._review, trio.current_time())
        except DatabaseDamaged:
            news = True  # each delivery meets the damage too, and announces it
        for delivery in self.deliveries.values() if news else ():
            delivery.wake()

    def _review(self, db: Connection, uptime: float) -> bool:
        now, before = self._scheduler.clock(), alerts.load_incidents(db)
        incidents = OpenIncidents(dict(before.incidents), dict(before.topics))
        partial_after = _STAYS_PARTIAL * self._settings.retry_base
        # A running attempt may have just logged in, while the error is still the last one's.
        cases = [
            replace(case, credential_worked=False) if case.id in self._scheduler.running else case
            for case in alerts.cases(db, now)
        ]
        notices = list(
            incidents.review(cases, alerts.last_successes(db) if cases else {}, partial_after)
        )
        alerts.save_incidents(db, before, incidents)
        notices = [*_emptied(db), *self._rescues(db, uptime), *notices]
        shown = {view.id: view for view in views.mirrors(db, {n.mirror for n in notices}, now)}
        about_mirrors = ((n.event, _text(n, shown[n.mirror]), shown[n.mirror]) for n in notices)
        posted = False
        about_rules = itertools.chain(self._refusals(db), self._stoppage_news(db))
        for event, text, mirror in itertools.chain(about_mirrors, about_rules):
            payload = msgspec.json.encode({"event": event, "text": text, "mirror": mirror})
            alerts.post(db, self._channels, payload.decode())
            posted = True
        return posted

    def _rescues(self, db: Connection, uptime: float) -> list[Notice]:
        self._rescue_alerts = [at for at in self._rescue_alerts if uptime - at < _RESCUE_WINDOW]
        if (room := FLOOD - len(self._rescue_alerts)) <= 0:
            return []
        rescuers = alerts.take_rescuers(db)
        notices = [Notice("rescued", mirror) for mirror in rescuers]
        if len(notices) > room:
            notices = [Notice("rescued", rescuers[0], shared=True)]
        self._rescue_alerts += [uptime] * len(notices)
        return notices

    def _stoppage_news(self, db: Connection) -> Iterator[tuple[Event, str, None]]:
        # Until the rules' first search has ended, new mirrors may be about to replace the old.
        if self._reconciler.refusals is None and self._settings.rules:
            return
        problem = self.stoppage(db)
        if not alerts.note_stopped(db, problem is not None):
            return
        if problem:
            yield "failing", f"Mirroring has stopped: {problem.message}. {problem.hint}", None
        else:
            yield "recovered", "The stopped mirrors are back, replaced or removed.", None

    def _refusals(self, db: Connection) -> Iterator[tuple[Event, str, None]]:
        # Refusals that vanish along with all settings have not been mended.
        if self._reconciler.refusals is None or self._settings.blank:
            return
        standing = {
            hashlib.sha256(f"{r.rule}\0{r.repo}".encode()).hexdigest(): r
            for r in self._reconciler.refusals
        }
        announced = alerts.swap_refusals(db, standing.keys())
        if new := [refusal for digest, refusal in standing.items() if digest not in announced]:
            yield "failing", _refusal_text(new), None
        elif announced and not standing:
            yield "recovered", "The rules mirror every repository that they match again.", None


def _emptied(db: Connection) -> list[Notice]:
    found = alerts.take_emptied(db)
    if len(found) > FLOOD:
        return [Notice("emptied", found[0], shared=True)]
    return [Notice("emptied", mirror) for mirror in found]


def _text(notice: Notice, mirror: MirrorView) -> str:
    subject = f"Mirror {mirror.id} ({mirror.repo} -> {mirror.url})"
    if notice.event == "recovered":
        others = ", and so are the others that shared its trouble" if notice.shared else ""
        return f"{subject} is in sync again{others}."
    if notice.event == "emptied":
        others = " So have other mirrors; the log names them." if notice.shared else ""
        return (
            f"{subject} has found its target empty, although it had filled it.{others} Someone may "
            f"have deleted the repository there. See `mirrorctl show {mirror.id}`."
        )
    if notice.event == "rescued":
        others = (
            " So have other mirrors; the `refs` in their status count them."
            if notice.shared
            else ""
        )
        return (
            f"{subject} has rescued work that someone else put on its target.{others} "
            f"See `mirrorctl rescued {mirror.id}`."
        )
    cause = f"{mirror.error.message}. {mirror.error.hint}" if mirror.error else ""
    others = (
        f" Other mirrors to {parse_url(mirror.url).authority} with this trouble get no alert of "
        "their own; `mirrorctl status --failing` lists them."
    )
    state = "is held" if notice.event == "held" else "is failing"
    return f"{subject} {state}: {cause}".strip() + others * notice.shared


def _refusal_text(new: Sequence[PlacementView]) -> str:
    others = f" (and {count(len(new) - 1, 'other')})" if new[1:] else ""
    return (
        f"Rule {new[0].rule} cannot mirror {new[0].repo}{others}: {new[0].reason}. "
        "See `mirrorctl rules`."
    )
