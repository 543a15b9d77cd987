"""Decides when an attempt may start: within its host's pace, and the bounds on concurrency.

Attempts that may take long (first syncs, large packs, mirrors in trouble) get only three quarters
of the seats, on each host and overall. The rest are always there for everyday pushes.
"""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from weakref import WeakValueDictionary

import trio

from mirrord.config import Settings
from mirrord.policy.pacing import rate_for
from mirrord.policy.url import Url
from mirrord.sync.seat import NoRoomToRunLong, Pace, Seat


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

    def pace(self, url: Url) -> Pace:
        rate = rate_for(url.host, self._settings.pushes_per_minute)
        return self._paces.setdefault(url.identity, Pace(rate)) if rate else Pace(0)

    @asynccontextmanager
    async def seat(self, url: Url, *, long: bool) -> AsyncIterator[Seat]:
        """First come, first served."""
        host = self._hosts.setdefault(url.authority, _Room(self._settings.concurrency_per_host))
        long_shares = [host.long, self._overall.long]

        def run_long() -> None:
            nonlocal long
            if long:
                return
            if not all(share.value for share in long_shares):
                raise NoRoomToRunLong
            for share in long_shares:
                share.acquire_nowait()
                taken.callback(share.release)
            long = True

        with ExitStack() as taken:
            for share in [*(long_shares if long else []), host.any, self._overall.any]:
                await share.acquire()
                taken.callback(share.release)
            yield Seat(self.pace(url), run_long)
