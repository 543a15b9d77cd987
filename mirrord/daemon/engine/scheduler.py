"""Runs the queue. Each mirror with work has a task of its own, its lane, which sleeps until the
work is due or a request wakes it. So nothing polls, and no mirror waits for another.
"""

import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager

import structlog
import trio
from msgspec import Struct

from mirrord.config import Settings
from mirrord.control.messages import AttemptView
from mirrord.daemon.engine.backlog import Backlog
from mirrord.daemon.engine.limits import Gate
from mirrord.errors import CREDENTIAL_PAUSED, Failure, internal_error
from mirrord.model import Outcome, Problem, Progress
from mirrord.policy.net.url import parse_url
from mirrord.policy.retry import Decision, RetryPolicy
from mirrord.store import attempts, queue, views
from mirrord.store.database import Database
from mirrord.sync.slot import NoRoomToRunLong, Seat
from mirrord.text import count

log = structlog.get_logger()

# How soon a database that failed, most likely for lack of space, is tried again.
STORE_RETRY = 5.0
_NO_WAIT = 0.02
# With this many lanes, further mirrors come by way of the backlog.
CROWDED = 512


class Turn(Struct, frozen=True):
    mirror_id: int
    # Set when a person, a timer or the audit asked: trust nothing read before this trio time.
    distrust_before: float | None
    seat: Seat
    # For how long an earlier refusal stands: until the timed retry, or as long as its wait was.
    backoff: float
    first_try: bool = True
    # A person waits for it, or did.
    asked: bool = False
    # Its only purpose is to see whether an earlier push has landed.
    rereading: bool = False
    audited_at: float = 0


class Ticket:
    """Waits for the first attempt that starts after it was made."""

    def __init__(self) -> None:
        self.done = trio.Event()
        # Stays None if the mirror is disabled or removed first.
        self.attempt: AttemptView | None = None


class _Lane:
    def __init__(self) -> None:
        self.woken = trio.Event()
        self.ended = trio.Event()
        # Set once it has made an attempt, or found none due.
        self.served = trio.Event()
        self.scope = trio.CancelScope()
        self.needs_long_seat = False


class Scheduler:
    def __init__(
        self,
        db: Database,
        settings: Settings,
        nursery: trio.Nursery,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.clock = clock
        self.gate = Gate(settings)
        self.running: dict[int, Progress] = {}
        # Mirrors whose true state could not be written down.
        self.unrecorded: dict[int, Problem] = {}
        self._db = db
        self._nursery = nursery
        # Each is told of an attempt's outcome and its length, once that is recorded.
        self.on_attempt: list[Callable[[Outcome, float], None]] = []
        self._lanes: dict[int, _Lane] = {}
        self._backlog = Backlog(db, nursery, settings.concurrency_per_host, self._serve)
        self._pauses = Counter[int]()
        # Paused mirrors that have work, or may have.
        self._wake_after_pause: set[int] = set()
        self._tickets: dict[int, list[Ticket]] = {}
        self._distrust_before: dict[int, float] = {}
        self._refused_logins: dict[int, int] = {}
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        self._policy = RetryPolicy(settings.max_attempts, settings.retry_base, settings.retry_cap)
        self._backlog.width = settings.concurrency_per_host
        self.gate.apply(settings)

    async def pulse(self) -> str:
        """A line about the queue. It comes back only if the event loop and the database do."""
        try:
            mirrors, troubled, queued = await self._db.run(queue.tally)
        except Failure as failure:
            return failure.problem.message
        return (
            f"{count(mirrors, 'mirror')}, {troubled:,} in trouble; "
            f"{queued:,} queued, {len(self.running):,} running"
        )

    async def start(self, attempt: Callable[[Turn], Awaitable[Outcome]]) -> None:
        """Take up what was queued when the daemon last stopped."""
        self._attempt = attempt
        self._nursery.start_soon(self.gate.keep_seats_free)
        self.wake(await self._db.run(queue.waiting_mirrors))

    def wake(self, mirror_ids: Iterable[int], *, thorough: bool = False) -> None:
        """Call after queueing work for these mirrors."""
        for mirror_id in mirror_ids:
            if thorough:
                self._distrust_before[mirror_id] = trio.current_time()
            if mirror_id in self._lanes or len(self._lanes) < CROWDED:
                self._rouse(mirror_id)
            else:
                self._backlog.add(mirror_id)

    def _rouse(self, mirror_id: int) -> _Lane | None:
        """None while the mirror is paused; the pause wakes it when it ends."""
        if mirror_id in self._pauses:
            self._wake_after_pause.add(mirror_id)
            return None
        if lane := self._lanes.get(mirror_id):
            lane.woken.set()
        else:
            self._lanes[mirror_id] = lane = _Lane()
            self._nursery.start_soon(self._drive, mirror_id, lane)
        return lane

    async def _serve(self, mirror_id: int) -> None:
        if lane := self._rouse(mirror_id):
            await lane.served.wait()

    async def request(self, mirror_ids: list[int]) -> dict[int, Ticket]:
        """A person's request: it ignores backoff. Disabled mirrors get no ticket."""
        asked = trio.current_time()
        tickets = {mirror_id: Ticket() for mirror_id in mirror_ids}
        for mirror_id, ticket in tickets.items():
            self._tickets.setdefault(mirror_id, []).append(ticket)
            self._distrust_before[mirror_id] = asked
        try:
            queued = await self._db.run(queue.request, mirror_ids, self.clock(), urgent=True)
        finally:
            # A lane that finds no work hands its tickets back.
            self.wake(mirror_ids)
        return {mirror_id: tickets[mirror_id] for mirror_id in queued}

    def waiting_for(self, mirror_id: int) -> str | None:
        """Why a mirror that is due has no attempt under way."""
        if mirror_id in self._pauses:
            return "the end of a change to the mirror"
        if mirror_id in self._lanes:
            return self.gate.waiting_for(mirror_id)
        return "its turn, behind other mirrors to its host"

    @asynccontextmanager
    async def paused(self, mirror_ids: Collection[int]) -> AsyncIterator[None]:
        """Cancel these mirrors' attempts, and start none during the block. Their queue rows stay.

        Pauses may overlap, and none waits for another.
        """
        self._pauses.update(mirror_ids)
        try:
            lanes = {i: self._lanes[i] for i in mirror_ids if i in self._lanes}
            self._wake_after_pause.update(lanes)
            for lane in lanes.values():
                lane.scope.cancel()
            with trio.CancelScope(shield=True):
                for lane in lanes.values():
                    await lane.ended.wait()
            yield
        finally:
            self._pauses -= Counter(mirror_ids)
            for mirror_id in mirror_ids:
                self._refused_logins.pop(mirror_id, None)
            woken = sorted(self._wake_after_pause.intersection(mirror_ids))
            self._wake_after_pause.difference_update(woken)
            self.wake(woken)

    async def _drive(self, mirror_id: int, lane: _Lane) -> None:
        with lane.scope:
            while True:
                lane.woken = trio.Event()
                try:
                    worked = await self._take_next(mirror_id, lane)
                    self.unrecorded.pop(mirror_id, None)
                    lane.served.set()
                except Exception as error:
                    lane.served.set()
                    self._note_trouble(mirror_id, error)
                    with trio.move_on_after(min(STORE_RETRY, self._policy.base)):
                        await lane.woken.wait()
                    continue
                if not worked and not lane.woken.is_set():
                    break
        del self._lanes[mirror_id]
        lane.served.set()
        lane.ended.set()

    def _note_trouble(self, mirror_id: int, error: Exception) -> None:
        expected = isinstance(error, Failure)
        problem = (error if isinstance(error, Failure) else internal_error(error)).problem
        if self.unrecorded.get(mirror_id) != problem:
            log.error(problem.code, mirror=mirror_id, error=problem.message, exc_info=not expected)
        self.unrecorded[mirror_id] = problem

    async def _take_next(self, mirror_id: int, lane: _Lane) -> bool:
        # Their requests were written before this reading, so this job is theirs.
        tickets = list(self._tickets.get(mirror_id, ()))
        job = await self._db.run(queue.next_job, mirror_id, self.clock())
        if job is None:
            self._hand_back(mirror_id, tickets, None)
            return False
        # In trio's time, which no change of the system's clock can move.
        retry_at = None if job.retry_in is None else trio.current_time() + job.retry_in
        if job.delay and not tickets:
            lane.served.set()
            with trio.move_on_after(job.delay):
                await lane.woken.wait()
                return True
        # Pushes that come while it waits share this attempt, so the job is read again after.
        queued_at, long = trio.current_time(), lane.needs_long_seat or not job.routine
        try:
            async with self.gate.seat(mirror_id, parse_url(job.url), long=long) as seat:
                if trio.current_time() - queued_at > _NO_WAIT:
                    tickets = list(self._tickets.get(mirror_id, ()))
                    job = await self._db.run(queue.next_job, mirror_id, self.clock()) or job
                await self._run(job, seat, tickets, retry_at)
            lane.needs_long_seat = False
        except NoRoomToRunLong:
            lane.needs_long_seat = True
        return True

    async def _run(
        self, job: queue.Job, seat: Seat, tickets: list[Ticket], retry_at: float | None
    ) -> None:
        mirror_id, started = job.mirror_id, self.clock()
        if retry_is_due := retry_at is not None and retry_at <= trio.current_time() + _NO_WAIT:
            self._distrust_before[mirror_id], retry_at = trio.current_time(), None
        turn = Turn(
            mirror_id,
            self._distrust_before.get(mirror_id),
            seat,
            self._policy.backoff(job.attempts) if retry_at is None else math.inf,
            first_try=not job.attempts,
            asked=bool(tickets),
            rereading=not (job.requests or retry_is_due or tickets),
            audited_at=job.audited_at,
        )
        self.running[mirror_id] = seat.progress
        try:
            with seat.evictable():
                outcome = await self._attempt(turn)
            retry_in = None if retry_at is None else max(0, retry_at - trio.current_time())
            decision = (
                Decision("PENDING", job.attempts, retry_in)
                if outcome.nothing_new
                else self._policy.decide(outcome, job.attempts, retry_in, random.random())
            )
            quiet = self._quiet_time(mirror_id, outcome)
            # If this is lost, the attempt is only repeated.
            woken = await self._db.run_unsynced(
                attempts.record, job, outcome, decision, started, self.clock(), quiet
            )
            self.wake(woken, thorough=True)
        finally:
            del self.running[mirror_id]
        if outcome.nothing_new:
            return
        if self._distrust_before.get(mirror_id) == turn.distrust_before:
            self._distrust_before.pop(mirror_id, None)
        self.unrecorded.pop(mirror_id, None)
        _log_attempt(job, outcome, decision, self.clock() - started)
        for tell in self.on_attempt:
            tell(outcome, self.clock() - started)
        if tickets:
            [attempt] = await self._db.run(views.attempts, mirror_id, 1)
            self._hand_back(mirror_id, tickets, attempt)

    def _quiet_time(self, mirror_id: int, outcome: Outcome) -> float:
        refused = self._refused_logins.pop(mirror_id, 0)
        if outcome.credential_refused:
            self._refused_logins[mirror_id] = refused + 1
        return self._policy.quiet_time(outcome, self._refused_logins.get(mirror_id, 0))

    def _hand_back(
        self, mirror_id: int, tickets: list[Ticket], attempt: AttemptView | None
    ) -> None:
        for ticket in tickets:
            ticket.attempt = attempt
            ticket.done.set()
        if waiting := [t for t in self._tickets.pop(mirror_id, ()) if not t.done.is_set()]:
            self._tickets[mirror_id] = waiting


def _log_attempt(job: queue.Job, outcome: Outcome, decision: Decision, seconds: float) -> None:
    entry = log.bind(
        mirror=job.mirror_id, url=job.url, refs=len(outcome.changes), seconds=round(seconds, 3)
    )
    if outcome.problem is None:
        entry.info("synced")
        return
    entry = entry.bind(code=outcome.problem.code, error=outcome.problem.message)
    if outcome.problem.code == CREDENTIAL_PAUSED:
        entry.debug("sync_paused")
    elif decision.state == "FAILED":
        newly = decision.attempts > job.attempts
        (entry.warning if newly else entry.info)("sync_failed", attempts=decision.attempts)
    elif decision.retry_in is None or outcome.result == "held":
        entry.warning("sync_held")
    else:
        retry_in = round(decision.retry_in, 1)
        entry.info("sync_retrying", attempts=decision.attempts, retry_in=retry_in)
