"""Decides when an attempt may run, within the bounds on concurrency.

Attempts that may take long (first syncs, large packs, mirrors in trouble) get only three quarters
of the seats, on each host and overall. The rest are there for everyday pushes. An everyday push
that hangs becomes a long attempt too; if those have no room, it must give its seat to a mirror
that waits.
"""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import trio

from mirrord.config import Settings
from mirrord.policy.net.url import Url
from mirrord.policy.push.rate_limit import Pace, rate_for
from mirrord.sync.slot import Seat

# An everyday push takes a second or two.
OVERDUE_AFTER = 10.0
_CHECK_INTERVAL = 1.0


class _Room:
    def __init__(self, seats: int) -> None:
        self.any = trio.Semaphore(seats)
        self.long = trio.Semaphore(max(1, seats * 3 // 4))


class Gate:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._overall = _Room(settings.concurrency)
        self._hosts: WeakValueDictionary[str, _Room] = WeakValueDictionary()
        self._paces: dict[str, Pace] = {}
        # By mirror: the seat that it has or waits for, its host, and that host's room.
        self._seats: dict[int, tuple[Seat, str, _Room]] = {}
        self._in_use = trio.Event()

    def apply(self, settings: Settings) -> None:
        """Attempts that run or wait already stay under the limits that they came in with."""
        old, self._settings = self._settings, settings
        if settings.concurrency != old.concurrency:
            self._overall = _Room(settings.concurrency)
        if settings.concurrency_per_host != old.concurrency_per_host:
            self._hosts = WeakValueDictionary()
        if settings.pushes_per_minute != old.pushes_per_minute:
            self._paces = {}

    @asynccontextmanager
    async def seat(self, mirror_id: int | None, url: Url, *, long: bool) -> AsyncIterator[Seat]:
        """First come, first served. `mirror_id` is None for work that is not a sync."""
        host = self._hosts.setdefault(url.authority, _Room(self._settings.concurrency_per_host))
        rate = rate_for(url.host, self._settings.pushes_per_minute)
        pace = self._paces.setdefault(url.identity, Pace(rate)) if rate else Pace(0)
        seat = Seat(pace, [host.any, self._overall.any], [host.long, self._overall.long], long=long)
        if mirror_id is not None:
            self._seats[mirror_id] = seat, url.authority, host
            self._in_use.set()
        try:
            await seat.take()
            yield seat
        finally:
            seat.leave()
            if mirror_id is not None:
                del self._seats[mirror_id]

    def waiting_for(self, mirror_id: int) -> str | None:
        if mirror_id not in self._seats:
            return None
        seat, authority, host = self._seats[mirror_id]
        if seat.awaited is None:
            return None
        if seat.awaited in (host.any, host.long):
            return f"other attempts to {authority} to end (concurrency_per_host)"
        return "other attempts to end (concurrency)"

    async def keep_seats_free(self) -> None:
        """Runs for ever, and takes no time while no attempt runs."""
        while True:
            await self._in_use.wait()
            await trio.sleep(_CHECK_INTERVAL)
            seats = [seat for seat, _, _ in self._seats.values()]
            wanted = Counter(seat.awaited for seat in seats if seat.awaited)
            for seat in seats:
                if seat.everyday_seconds > OVERDUE_AFTER:
                    seat.make_room(wanted)
            if not seats:
                self._in_use = trio.Event()
