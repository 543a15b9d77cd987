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
from mirrord.daemon.engine.limits import ConcurrencyLimits
from mirrord.errors import Failure, internal_error
from mirrord.model.codes import Code
from mirrord.model.outcome import Outcome, Problem, Progress
from mirrord.policy.net.url import parse_url
from mirrord.policy.retry import Decision, RetryPolicy
from mirrord.store import attempts, queue, views
from mirrord.store.database import Database
from mirrord.sync.slot import NeedsOtherSlot, Slot, SlotKind
from mirrord.text import count

log = structlog.get_logger()

# How soon a database that failed, most likely for lack of space, is tried again.
STORE_RETRY = 5.0
_NO_WAIT = 0.02
# With this many lanes, further mirrors come by way of the backlog.
MAX_TASKS = 512


class AttemptRequest(Struct, frozen=True):
    mirror_id: int
    # Set when a person, a timer or the audit asked: trust nothing read before this trio time.
    distrust_before: float | None
    slot: Slot
    # For how long an earlier refusal stands: until the timed retry, or as long as its wait was.
    backoff: float
    first_try: bool = True
    # A person waits for it, or did.
    asked: bool = False
    # Its only purpose is to see whether an earlier push has landed.
    rereading: bool = False
    audited_at: float = 0


class SyncWaiter:
    """Waits for the first attempt that starts after it was made."""

    def __init__(self) -> None:
        self.done = trio.Event()
        # Stays None if the mirror is disabled or removed first.
        self.attempt: AttemptView | None = None


class _MirrorTask:
    def __init__(self) -> None:
        self.woken = trio.Event()
        self.ended = trio.Event()
        # Set once it has made an attempt, or found none due.
        self.served = trio.Event()
        self.scope = trio.CancelScope()
        self.least_slot = SlotKind.SHORT


class Scheduler:
    def __init__(
        self,
        db: Database,
        settings: Settings,
        nursery: trio.Nursery,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.clock = clock
        self.limits = ConcurrencyLimits(settings)
        self.running: dict[int, Progress] = {}
        # Mirrors whose true state could not be written down.
        self.unrecorded: dict[int, Problem] = {}
        self._db = db
        self._nursery = nursery
        # Each is told of an attempt's outcome and its length, once that is recorded.
        self.on_attempt: list[Callable[[Outcome, float], None]] = []
        self._tasks: dict[int, _MirrorTask] = {}
        self._backlog = Backlog(db, nursery, settings.concurrency_per_host, self._serve)
        self._pauses = Counter[int]()
        # Paused mirrors that have work, or may have.
        self._wake_after_pause: set[int] = set()
        self._waiters: dict[int, list[SyncWaiter]] = {}
        self._distrust_before: dict[int, float] = {}
        self._refused_logins: dict[int, int] = {}
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        self._policy = RetryPolicy(settings.max_attempts, settings.retry_base, settings.retry_cap)
        self._backlog.width = settings.concurrency_per_host
        self.limits.apply(settings)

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

    async def start(self, attempt: Callable[[AttemptRequest], Awaitable[Outcome]]) -> None:
        """Take up what was queued when the daemon last stopped."""
        self._attempt = attempt
        self._nursery.start_soon(self.limits.keep_slots_free)
        self.wake(await self._db.run(queue.waiting_mirrors))

    def wake(self, mirror_ids: Iterable[int], *, thorough: bool = False) -> None:
        """Call after queueing work for these mirrors."""
        for mirror_id in mirror_ids:
            if thorough:
                self._distrust_before[mirror_id] = trio.current_time()
            if mirror_id in self._tasks or len(self._tasks) < MAX_TASKS:
                self._start_task(mirror_id)
            else:
                self._backlog.add(mirror_id)

    def _start_task(self, mirror_id: int) -> _MirrorTask | None:
        """None while the mirror is paused; the pause wakes it when it ends."""
        if mirror_id in self._pauses:
            self._wake_after_pause.add(mirror_id)
            return None
        if task := self._tasks.get(mirror_id):
            task.woken.set()
        else:
            self._tasks[mirror_id] = task = _MirrorTask()
            self._nursery.start_soon(self._drive, mirror_id, task)
        return task

    async def _serve(self, mirror_id: int) -> None:
        if task := self._start_task(mirror_id):
            await task.served.wait()

    async def request(self, mirror_ids: list[int]) -> dict[int, SyncWaiter]:
        """A person's request: it ignores backoff. Disabled mirrors get no ticket."""
        asked = trio.current_time()
        waiters = {mirror_id: SyncWaiter() for mirror_id in mirror_ids}
        for mirror_id, waiter in waiters.items():
            self._waiters.setdefault(mirror_id, []).append(waiter)
            self._distrust_before[mirror_id] = asked
        try:
            queued = await self._db.run(queue.request, mirror_ids, self.clock(), urgent=True)
        finally:
            # A lane that finds no work hands its tickets back.
            self.wake(mirror_ids)
        return {mirror_id: waiters[mirror_id] for mirror_id in queued}

    def waiting_for(self, mirror_id: int) -> str | None:
        """Why a mirror that is due has no attempt under way."""
        if mirror_id in self._pauses:
            return "the end of a change to the mirror"
        if mirror_id in self._tasks:
            return self.limits.waiting_for(mirror_id)
        return "its turn, behind other mirrors to its host"

    @asynccontextmanager
    async def paused(self, mirror_ids: Collection[int]) -> AsyncIterator[None]:
        """Cancel these mirrors' attempts, and start none during the block. Their queue rows stay.

        Pauses may overlap, and none waits for another.
        """
        self._pauses.update(mirror_ids)
        try:
            tasks = {i: self._tasks[i] for i in mirror_ids if i in self._tasks}
            self._wake_after_pause.update(tasks)
            for task in tasks.values():
                task.scope.cancel()
            with trio.CancelScope(shield=True):
                for task in tasks.values():
                    await task.ended.wait()
            yield
        finally:
            self._pauses -= Counter(mirror_ids)
            for mirror_id in mirror_ids:
                self._refused_logins.pop(mirror_id, None)
            woken = sorted(self._wake_after_pause.intersection(mirror_ids))
            self._wake_after_pause.difference_update(woken)
            self.wake(woken)

    async def _drive(self, mirror_id: int, task: _MirrorTask) -> None:
        with task.scope:
            while True:
                task.woken = trio.Event()
                try:
                    worked = await self._take_next(mirror_id, task)
                    self.unrecorded.pop(mirror_id, None)
                    task.served.set()
                except Exception as error:
                    task.served.set()
                    self._note_trouble(mirror_id, error)
                    with trio.move_on_after(min(STORE_RETRY, self._policy.base)):
                        await task.woken.wait()
                    continue
                if not worked and not task.woken.is_set():
                    break
        del self._tasks[mirror_id]
        task.served.set()
        task.ended.set()

    def _note_trouble(self, mirror_id: int, error: Exception) -> None:
        expected = isinstance(error, Failure)
        problem = (error if isinstance(error, Failure) else internal_error(error)).problem
        if self.unrecorded.get(mirror_id) != problem:
            log.error(problem.code, mirror=mirror_id, error=problem.message, exc_info=not expected)
        self.unrecorded[mirror_id] = problem

    async def _take_next(self, mirror_id: int, task: _MirrorTask) -> bool:
        # Their requests were written before this reading, so this job is theirs.
        waiters = list(self._waiters.get(mirror_id, ()))
        job = await self._db.run(queue.next_job, mirror_id, self.clock())
        if job is None:
            self._answer_waiters(mirror_id, waiters, None)
            return False
        # In trio's time, which no change of the system's clock can move.
        retry_at = None if job.retry_in is None else trio.current_time() + job.retry_in
        if job.delay and not waiters:
            task.served.set()
            with trio.move_on_after(job.delay):
                await task.woken.wait()
                return True
        # Pushes that come while it waits share this attempt, so the job is read again after.
        queued_at = trio.current_time()
        kind = max(task.least_slot, SlotKind.SHORT if job.routine else SlotKind.LONG)
        try:
            async with self.limits.slot(mirror_id, parse_url(job.url), kind) as slot:
                if trio.current_time() - queued_at > _NO_WAIT:
                    waiters = list(self._waiters.get(mirror_id, ()))
                    job = await self._db.run(queue.next_job, mirror_id, self.clock()) or job
                await self._run(job, slot, waiters, retry_at)
            task.least_slot = SlotKind.SHORT
        except NeedsOtherSlot as needed:
            task.least_slot = needed.kind
        return True

    async def _run(
        self, job: queue.Job, slot: Slot, waiters: list[SyncWaiter], retry_at: float | None
    ) -> None:
        mirror_id, started = job.mirror_id, self.clock()
        if retry_is_due := retry_at is not None and retry_at <= trio.current_time() + _NO_WAIT:
            self._distrust_before[mirror_id], retry_at = trio.current_time(), None
        request = AttemptRequest(
            mirror_id,
            self._distrust_before.get(mirror_id),
            slot,
            self._policy.backoff(job.attempts) if retry_at is None else math.inf,
            first_try=not job.attempts,
            asked=bool(waiters),
            rereading=not (job.requests or retry_is_due or waiters),
            audited_at=job.audited_at,
        )
        self.running[mirror_id] = slot.progress
        try:
            with slot.evictable():
                outcome = await self._attempt(request)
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
        if self._distrust_before.get(mirror_id) == request.distrust_before:
            self._distrust_before.pop(mirror_id, None)
        self.unrecorded.pop(mirror_id, None)
        _log_attempt(job, outcome, decision, self.clock() - started)
        for tell in self.on_attempt:
            tell(outcome, self.clock() - started)
        if waiters:
            [attempt] = await self._db.run(views.attempts, mirror_id, 1)
            self._answer_waiters(mirror_id, waiters, attempt)

    def _quiet_time(self, mirror_id: int, outcome: Outcome) -> float:
        refused = self._refused_logins.pop(mirror_id, 0)
        if outcome.credential_refused:
            self._refused_logins[mirror_id] = refused + 1
        return self._policy.quiet_time(outcome, self._refused_logins.get(mirror_id, 0))

    def _answer_waiters(
        self, mirror_id: int, waiters: list[SyncWaiter], attempt: AttemptView | None
    ) -> None:
        for waiter in waiters:
            waiter.attempt = attempt
            waiter.done.set()
        if waiting := [t for t in self._waiters.pop(mirror_id, ()) if not t.done.is_set()]:
            self._waiters[mirror_id] = waiting


def _log_attempt(job: queue.Job, outcome: Outcome, decision: Decision, seconds: float) -> None:
    entry = log.bind(
        mirror=job.mirror_id, url=job.url, refs=len(outcome.changes), seconds=round(seconds, 3)
    )
    if outcome.problem is None:
        entry.info("synced")
        return
    entry = entry.bind(code=outcome.problem.code, error=outcome.problem.message)
    if outcome.problem.code == Code.CREDENTIAL_PAUSED:
        entry.debug("sync_paused")
    elif decision.state == "FAILED":
        newly = decision.attempts > job.attempts
        (entry.warning if newly else entry.info)("sync_failed", attempts=decision.attempts)
    elif decision.retry_in is None or outcome.result == "held":
        entry.warning("sync_held")
    else:
        retry_in = round(decision.retry_in, 1)
        entry.info("sync_retrying", attempts=decision.attempts, retry_in=retry_in)
