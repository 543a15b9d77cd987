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
from mirrord.policy.push.rate_limit import RateLimit, rate_for
from mirrord.sync.slot import Slot

# An everyday push takes a second or two.
OVERDUE_AFTER = 10.0
_CHECK_INTERVAL = 1.0


class _Limit:
    def __init__(self, slots: int) -> None:
        self.any = trio.Semaphore(slots)
        self.long = trio.Semaphore(max(1, slots * 3 // 4))


class ConcurrencyLimits:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._overall = _Limit(settings.concurrency)
        self._hosts: WeakValueDictionary[str, _Limit] = WeakValueDictionary()
        self._paces: dict[str, RateLimit] = {}
        # By mirror: the seat that it has or waits for, its host, and that host's room.
        self._slots: dict[int, tuple[Slot, str, _Limit]] = {}
        self._in_use = trio.Event()

    def apply(self, settings: Settings) -> None:
        """Attempts that run or wait already stay under the limits that they came in with."""
        old, self._settings = self._settings, settings
        if settings.concurrency != old.concurrency:
            self._overall = _Limit(settings.concurrency)
        if settings.concurrency_per_host != old.concurrency_per_host:
            self._hosts = WeakValueDictionary()
        if settings.pushes_per_minute != old.pushes_per_minute:
            self._paces = {}

    @asynccontextmanager
    async def slot(self, mirror_id: int | None, url: Url, *, long: bool) -> AsyncIterator[Slot]:
        """First come, first served. `mirror_id` is None for work that is not a sync."""
        host = self._hosts.setdefault(url.authority, _Limit(self._settings.concurrency_per_host))
        rate = rate_for(url.host, self._settings.pushes_per_minute)
        pace = self._paces.setdefault(url.identity, RateLimit(rate)) if rate else RateLimit(0)
        slot = Slot(pace, [host.any, self._overall.any], [host.long, self._overall.long], long=long)
        if mirror_id is not None:
            self._slots[mirror_id] = slot, url.authority, host
            self._in_use.set()
        try:
            await slot.take()
            yield slot
        finally:
            slot.leave()
            if mirror_id is not None:
                del self._slots[mirror_id]

    def waiting_for(self, mirror_id: int) -> str | None:
        if mirror_id not in self._slots:
            return None
        slot, authority, host = self._slots[mirror_id]
        if slot.awaited is None:
            return None
        if slot.awaited in (host.any, host.long):
            return f"other attempts to {authority} to end (concurrency_per_host)"
        return "other attempts to end (concurrency)"

    async def keep_slots_free(self) -> None:
        """Runs for ever, and takes no time while no attempt runs."""
        while True:
            await self._in_use.wait()
            await trio.sleep(_CHECK_INTERVAL)
            slots = [slot for slot, _, _ in self._slots.values()]
            wanted = Counter(slot.awaited for slot in slots if slot.awaited)
            for slot in slots:
                if slot.everyday_seconds > OVERDUE_AFTER:
                    slot.make_room(wanted)
            if not slots:
                self._in_use = trio.Event()
