"""Decides when an attempt may run, within `concurrency` and `concurrency_per_host`.

Both limits are shared in the same way, so that slow attempts cannot take every slot:

    short     everyday pushes may use all slots
    long      first syncs, large packs and mirrors in trouble may use three quarters
    stalled   attempts whose target has gone silent may use half

A stalled attempt for which that half has no room goes on until another attempt waits for its slot.
Then it is cancelled, and queues for a stalled slot.
"""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import trio

from mirrord.config import Settings
from mirrord.policy.net.url import Url
from mirrord.policy.push.rate_limit import RateLimit, rate_for
from mirrord.sync.slot import Slot, SlotKind

# An everyday push takes a second or two.
STALLED_AFTER = 10.0
_CHECK_INTERVAL = 1.0
_QUARTERS = {SlotKind.SHORT: 4, SlotKind.LONG: 3, SlotKind.STALLED: 2}


class _Limit:
    def __init__(self, slots: int) -> None:
        self.shares = {
            kind: trio.Semaphore(max(1, slots * n // 4)) for kind, n in _QUARTERS.items()
        }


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
    async def slot(self, mirror_id: int | None, url: Url, kind: SlotKind) -> AsyncIterator[Slot]:
        """First come, first served. `mirror_id` is None for work that is not a sync."""
        host = self._hosts.setdefault(url.authority, _Limit(self._settings.concurrency_per_host))
        rate = rate_for(url.host, self._settings.pushes_per_minute)
        pace = self._paces.setdefault(url.identity, RateLimit(rate)) if rate else RateLimit(0)
        limits = {kind: [host.shares[kind], self._overall.shares[kind]] for kind in SlotKind}
        slot = Slot(pace, limits, kind)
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
        if slot.awaited in host.shares.values():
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
                slot.make_room_if_stalled(STALLED_AFTER, wanted)
            if not slots:
                self._in_use = trio.Event()
