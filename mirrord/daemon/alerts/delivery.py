"""Takes the waiting alerts from the database to one channel, and retries until it has them all."""

import math
from contextlib import suppress

import msgspec
import structlog
import trio

from mirrord.daemon.alerts.channels import AlertChannel
from mirrord.daemon.logs import logging_failures
from mirrord.errors import AlertRejected, DatabaseDamaged, Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.policy.outbox import Outbox
from mirrord.store import alerts
from mirrord.store.database import Database
from mirrord.text import count

log = structlog.get_logger()


class AlertDelivery:
    def __init__(self, db: Database, channel: str) -> None:
        # Why alerts wait, if any do.
        self.problem: Problem | None = None
        self._db = db
        self._channel = channel
        self._outbox = Outbox()
        self._woken = trio.Event()
        self._damage_announced = False

    def apply(self, send: AlertChannel | None, retry_cap: float) -> None:
        self._send, self._retry_cap = send, retry_cap
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    async def deliver_forever(self) -> None:
        wait = 0.0
        while True:
            self._woken, done = trio.Event(), False
            with logging_failures():
                done = await self._deliver()
            # An alert that has had no try must not wait for the backoff of others.
            wait = (
                0
                if done
                else min(1 if self._outbox.has_untried else 2 * wait or 1, self._retry_cap)
            )
            with trio.move_on_after(wait or math.inf):
                await self._woken.wait()

    async def _deliver(self) -> bool:
        """Whether nothing is left to retry."""
        failure = None
        if send := self._send:
            try:
                failure = await self._offer_waiting(send)
            except DatabaseDamaged as damage:
                return await self._announce_damage(send, damage.problem)
        self.problem = None
        if failure:
            left = count(len(self._outbox.waiting), "alert")
            cause = f"{self._channel} does not take alerts: {failure.problem.message}"
            self.problem = Problem(Code.ALERT_FAILED, cause, f"It is retried with {left}.")
            log.warning("alert_failed", error=cause)
        return failure is None

    async def _offer_waiting(self, send: AlertChannel) -> Failure | None:
        """One round. Returns its last failure."""
        outbox, last = self._outbox, None
        outbox.begin_round(await self._db.run(alerts.waiting, self._channel))
        while (alert := outbox.next_alert()) is not None:
            payload = await self._db.run(alerts.payload, alert)
            try:
                if payload:  # an administrator may have deleted it
                    await send(payload.encode())
            except Failure as failure:
                outbox.failed(alert, rejected=isinstance(failure, AlertRejected))
                last = failure
            else:
                await self._db.run(alerts.delivered, alert, outbox.taken(alert))
        return last

    async def _announce_damage(self, send: AlertChannel, damage: Problem) -> bool:
        """From memory, since this alert cannot wait in the database."""
        if not self._damage_announced:
            text = f"Mirroring has stopped: {damage.message}. {damage.hint}"
            with suppress(Failure):
                await send(msgspec.json.encode({"event": "failing", "text": text, "mirror": None}))
                self._damage_announced = True
        return self._damage_announced
