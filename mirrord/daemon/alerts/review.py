"""Tells a person when a mirror needs them.

Alerts follow from what the database says, and are put into its outbox by the same transaction that
notes them as announced. So a crash loses none, and at worst repeats one that was being delivered.
"""

import hashlib
import itertools
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import msgspec
import structlog
import trio
from msgspec.structs import replace

from mirrord.config import values
from mirrord.config.settings import PARSERS
from mirrord.control.messages import MirrorView, PlacementView, SentAlert
from mirrord.daemon.alerts import apprise_urls
from mirrord.daemon.alerts.channels import send_now, url_channel
from mirrord.daemon.alerts.delivery import AlertDelivery, CurrentChannels
from mirrord.daemon.engine.assembly import Engine
from mirrord.daemon.engine.environment import CurrentSettings
from mirrord.daemon.logs import logging_failures
from mirrord.daemon.wakeups import Wakeup
from mirrord.errors import DatabaseDamaged
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.policy.alerts import FLOOD, Event, Notice, OpenIncidents
from mirrord.policy.net.url import parse_url
from mirrord.policy.refs.site_hold import PROBLEM as SITE_HELD
from mirrord.store import alerts, site_hold, views
from mirrord.store.database import Connection, Database
from mirrord.text import count, readable, shell_word

log = structlog.get_logger()

# A partial mirror is announced after this many times retry_base. Four retries have failed by then.
_STAYS_PARTIAL = 15
_BETWEEN_REVIEWS = 0.25
# At most FLOOD alerts about rescues go out in this time; the others wait, and go as one.
_RESCUE_WINDOW = 600.0


class RuleFindings(Protocol):
    """What the last application of the rules has found. RuleReconciler describes the fields."""

    refusals: list[PlacementView] | None
    lost: dict[int, str]


class Alerts:
    def __init__(
        self,
        db: Database,
        engine: Engine,
        findings: RuleFindings,
        settings: CurrentSettings,
        channels: CurrentChannels,
        news: Wakeup,
    ) -> None:
        """`news` is set whenever something has happened that may be worth an alert."""
        # One for each channel that has been set since the start, by the channel's id.
        self._deliveries: dict[str, AlertDelivery] = {}
        # The ids of the Apprise URLs that were set at the last review.
        self._url_ids: list[str] = []
        self._db = db
        self._engine = engine
        self._findings = findings
        self._settings = settings
        self._channels = channels
        self._news = news
        # The trio times of the recent alerts about rescues.
        self._rescue_alerts: list[float] = []

    async def run_forever(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                with logging_failures():
                    await self._follow_channels(nursery)
                with logging_failures():
                    await self._review_once()
                await trio.sleep(_BETWEEN_REVIEWS)
                with trio.move_on_after(min(60, self._settings().retry_base)):
                    await self._news.wait()

    def settings_changed(self) -> None:
        self._news.set()
        self._wake_deliveries()

    def undelivered(self) -> list[Problem]:
        """The problem of each channel for which alerts wait."""
        return [each.problem for each in self._deliveries.values() if each.problem]

    def is_heard(self) -> bool:
        """Whether anyone is told about a problem, by an alert or by a missing heartbeat."""
        return bool(self._channels() or self._settings().heartbeat_url)

    async def send_test(self, url: str | None) -> list[SentAlert]:
        """Send a test alert to each channel, or only to `url`. Raises BadInput if that is wrong."""
        channels = list(self._channels().values())
        if url is not None:
            urls = values.read(PARSERS, "alert_urls", [url], "alert_urls", Path())
            await trio.to_thread.run_sync(apprise_urls.check, urls)
            channels = [url_channel("alert_urls", url, self._settings())]
        text = f"This is a test alert from mirrord on {socket.gethostname()}."
        return await send_now(channels, "test", text)

    def stoppages(self, db: Connection) -> dict[str, Problem]:
        """The problem of each rule that has gone, or has stopped mirrors that should run."""
        cause = "the settings are empty, so " if self._settings().blank else ""
        return self._partial_stoppages(db) | {
            rule: Problem(
                Code.MIRRORING_STOPPED,
                f"{cause}no mirror is left running under rule {rule}, "
                f"which had {count(retired, 'mirror')}",
                "The rule is gone, or matches nothing. Put it back, and run `mirrorctl reload`. "
                f"If they are meant to be gone, run `mirrorctl remove --rule {rule}`.",
            )
            for rule, retired in alerts.stopped_rules(db).items()
        }

    def _partial_stoppages(self, db: Connection) -> dict[str, Problem]:
        lost, causes = self._findings.lost, defaultdict[str, list[str]](list)
        for mirror_id, rule in alerts.retired_without_other(db) if lost else ():
            if mirror_id in lost:
                causes[rule].append(lost[mirror_id])
        return {
            rule: Problem(
                Code.MIRRORING_STOPPED,
                f"rule {rule} has left {count(len(found), 'source')} with no running mirror, "
                f"such as {found[0]}",
                "Correct that, and run `mirrorctl reload`. If the mirrors are meant to be gone, "
                f"put their sources in `skip`, or run `mirrorctl remove --rule {rule}`.",
            )
            for rule, found in causes.items()
        }

    def _wake_deliveries(self) -> None:
        for delivery in self._deliveries.values():
            delivery.woken.set()

    async def _follow_channels(self, nursery: trio.Nursery) -> None:
        """Start a delivery for each new channel.

        A new Apprise URL also takes over the alerts of URLs that have gone, because it is probably
        the corrected form of one.
        """
        current = list(self._channels())
        for channel in current:
            if channel not in self._deliveries:
                delivery = AlertDelivery(self._db, channel, self._settings, self._channels)
                self._deliveries[channel] = delivery
                nursery.start_soon(delivery.deliver_forever)
        url_ids = [each for each in current if each.startswith(apprise_urls.ID_PREFIX)]
        if url_ids != self._url_ids:
            await self._db.run(alerts.hand_over, apprise_urls.ID_PREFIX, url_ids)
            self._url_ids = url_ids
            self._wake_deliveries()

    async def _review_once(self) -> None:
        """Put the alerts that are due into the outbox.

        With no channel nothing is noted, so a channel that is set later reports open problems.
        """
        if not (channels := list(self._channels())):
            return
        now = trio.current_time()
        self._rescue_alerts = [at for at in self._rescue_alerts if now - at < _RESCUE_WINDOW]
        try:
            events = await self._db.run(self._review, channels, FLOOD - len(self._rescue_alerts))
        except DatabaseDamaged:
            # A delivery that finds the database damaged sends an alert about that.
            self._wake_deliveries()
            return
        self._rescue_alerts += [now] * events.count("rescued")
        if events:
            self._wake_deliveries()

    def _review(self, db: Connection, channels: list[str], most_rescues: int) -> list[Event]:
        """The transaction of a review. Returns the events of the alerts that it has posted."""
        now, before = self._engine.clock(), alerts.load_incidents(db)
        incidents = OpenIncidents(dict(before.incidents), dict(before.topics))
        partial_after = _STAYS_PARTIAL * self._settings().retry_base
        running = self._engine.scheduler.running
        # A running attempt may have just logged in, while the error is still the last attempt's.
        cases = [
            replace(case, credential_worked=False) if case.id in running else case
            for case in alerts.cases(db, now)
        ]
        successes = alerts.last_successes(db, cases)
        notices = list(incidents.review(cases, successes, partial_after))
        alerts.save_incidents(db, before, incidents)
        emptied = _notices("emptied", alerts.take_emptied(db), FLOOD)
        if most_rescues > 0:
            notices = _notices("rescued", alerts.take_rescuers(db), most_rescues) + notices
        notices = emptied + notices
        shown = {view.id: view for view in views.mirrors(db, {n.mirror for n in notices}, now)}
        about_mirrors = ((n.event, _text(n, shown[n.mirror]), shown[n.mirror]) for n in notices)
        about_site = [*self._refusals(db), *self._stoppage_news(db), *_site_hold_news(db, now)]
        about_site += _forgotten(db)
        events = []
        for event, text, mirror in itertools.chain(about_mirrors, about_site):
            payload = msgspec.json.encode({"event": event, "text": text, "mirror": mirror})
            alerts.post(db, channels, payload.decode())
            events.append(event)
        if events:
            # A URL that has gone misses these, so a later one would take over outdated alerts.
            alerts.discard_for_gone(db, apprise_urls.ID_PREFIX, [*channels, *self._url_ids])
        return events

    def _stoppage_news(self, db: Connection) -> Iterator[tuple[Event, str, None]]:
        # Until the rules' first search has ended, new mirrors may be about to replace the old.
        if self._findings.refusals is None and self._settings().rules:
            return
        current = {f"{alerts.STOPPED} {rule}": p for rule, p in self.stoppages(db).items()}
        announced = alerts.swap_topics(db, alerts.STOPPED, current.keys())
        if new := [problem for topic, problem in current.items() if topic not in announced]:
            others = f" The same goes for {count(len(new) - 1, 'other rule')}." if new[1:] else ""
            yield "failing", f"Mirroring has stopped: {new[0].message}. {new[0].hint}{others}", None
        elif announced and not current:
            yield "recovered", "The stopped mirrors are back, replaced or removed.", None

    def _refusals(self, db: Connection) -> Iterator[tuple[Event, str, None]]:
        # Refusals that vanish along with all settings have not been fixed.
        if self._findings.refusals is None or self._settings().blank:
            return
        current = {
            hashlib.sha256(f"{r.rule}\0{r.repo}".encode()).hexdigest(): r
            for r in self._findings.refusals
        }
        announced = alerts.swap_refusals(db, current.keys())
        if new := [refusal for digest, refusal in current.items() if digest not in announced]:
            yield "failing", _refusal_text(new), None
        elif announced and not current:
            yield "recovered", "The rules mirror every repository that they match again.", None


def _site_hold_news(db: Connection, now: float) -> Iterator[tuple[Event, str, None]]:
    is_on = site_hold.is_on(db, now)
    was_on = alerts.swap_topics(db, alerts.SITE_HOLD, {alerts.SITE_HOLD} if is_on else set())
    if is_on and not was_on:
        yield "held", f"The whole site is held: {SITE_HELD.message}. {SITE_HELD.hint}", None
    elif was_on and not is_on:
        yield "recovered", "The site-wide hold has ended.", None


def _forgotten(db: Connection) -> Iterator[tuple[Event, str, None]]:
    forgotten = alerts.take_forgotten(db)
    if lost := [path for path, uid in forgotten if uid == alerts.BY_ACCIDENT]:
        more = f" The same goes for {count(len(lost) - 1, 'other source')}." if lost[1:] else ""
        text = (
            f"Some kept history of {readable(lost[0])} can no longer be restored, since a file in "
            "state_dir, or a commit that it needs from a target, is gone or damaged. "
            f"`mirrorctl history {shell_word(lost[0])}` shows what is still kept.{more}"
        )
        yield "forgotten", text, None
    if forgotten := [(path, uid) for path, uid in forgotten if uid != alerts.BY_ACCIDENT]:
        (path, uid), *others = forgotten
        more = (
            f" So was that of {count(len(others), 'other source')}; see the log." if others else ""
        )
        text = f"The kept history of {readable(path)} was wiped by the user with id {uid}.{more}"
        yield "forgotten", text, None


def _notices(event: Event, mirror_ids: list[int], most: int) -> list[Notice]:
    """One notice for each mirror, or a shared notice if there are more than `most`."""
    if len(mirror_ids) > most:
        return [Notice(event, mirror_ids[0], shared=True)]
    return [Notice(event, mirror_id) for mirror_id in mirror_ids]


def _text(notice: Notice, mirror: MirrorView) -> str:
    subject = f"Mirror {mirror.id} ({mirror.repo} -> {mirror.url})"
    if notice.event == "recovered":
        others = ", and so are the others that had the same problem" if notice.shared else ""
        if notice.about == "late test":
            others = " Nor are the others that were." * notice.shared
            return f"{subject} is no longer late for its restore test.{others}"
        if notice.about == "damage":
            others = " The others that had the same damage no longer have it." * notice.shared
            return f"{subject} has passed its restore test.{others}"
        return f"{subject} is in sync again{others}."
    if notice.event == "emptied":
        others = " So have other mirrors; the log names them." if notice.shared else ""
        if mirror.options.encrypt:
            return (
                f"{subject} has found that its newest snapshot's branch is gone or changed, and "
                f"uploads the source again.{others} Earlier snapshots may be lost. Find out who "
                "else writes to the target, unless mirrord's database has gone back to a backup."
            )
        return (
            f"{subject} has found its target empty, after pushing to it.{others} Someone may "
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
    if notice.about == "late test":
        others = " Other late mirrors to its host get no alert of their own." * notice.shared
        error = mirror.restore_test_error
        why = f"could not run: {error.message}" if error else "waits, or has not finished"
        return (
            f"{subject} is late for its restore test, so its target may be unable to give the work "
            f"back. Run `mirrorctl verify {mirror.id} --restore`.{others} The test {why}."
        )
    others = notice.shared * (
        f" Other mirrors to {parse_url(mirror.url).authority} with this problem get no alert of "
        "their own; `mirrorctl status --failing` lists them."
    )
    if notice.about == "damage":
        # A message is "WHAT is damaged: DETAILS". The details quote git at length, so they go last.
        parts = [problem.message.partition(": ") for problem in mirror.damage]
        hints = " ".join(problem.hint for problem in mirror.damage)
        return (
            f"{subject} has failed its restore test: {' and '.join(part[0] for part in parts)}. "
            f"{hints}{others} Details: {'; '.join(part[2] for part in parts)}"
        )
    cause = f"{mirror.error.message}. {mirror.error.hint}" if mirror.error else ""
    state = "is held" if notice.event == "held" else "is failing"
    return f"{subject} {state}: {cause}".strip() + others


def _refusal_text(new: Sequence[PlacementView]) -> str:
    others = f" (and {count(len(new) - 1, 'other')})" if new[1:] else ""
    return (
        f"Rule {new[0].rule} cannot mirror {new[0].repo}{others}: {new[0].reason}. "
        "See `mirrorctl rules`."
    )
