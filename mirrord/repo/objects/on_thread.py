"""Runs the fast path of in_process.py in the daemon itself, for sources whose owner is trusted."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import trio

from mirrord.model.body import Pointer
from mirrord.repo.objects.in_process import InProcessReader

T = TypeVar("T")


class ThreadReader:
    """Answers as `InProcessReader` does, one question at a time."""

    def __init__(self, objects: bytes) -> None:
        self._objects = objects
        self._reader: InProcessReader | None = None

    async def present(self, ids: Collection[bytes]) -> set[bytes]:
        return await self._ask(lambda reader: reader.present(ids))

    async def descends(self, ancestor: bytes, descendant: bytes) -> bool:
        return await self._ask(lambda reader: reader.descends(ancestor, descendant))

    async def pack(self, wants: Iterable[bytes], haves: Collection[bytes]) -> bytes:
        return await self._ask(lambda reader: reader.pack(wants, haves))

    async def pointers(
        self, wants: Iterable[bytes], haves: Collection[bytes]
    ) -> dict[Pointer, bytes]:
        return await self._ask(lambda reader: reader.pointers(wants, haves))

    async def _ask(self, ask: Callable[[InProcessReader], T]) -> T:
        def run() -> T:
            self._reader = self._reader or InProcessReader(self._objects)
            return ask(self._reader)

        # Abandoned on cancellation, so that a disk that hangs cannot hold up a pause.
        return await trio.to_thread.run_sync(run, abandon_on_cancel=True)
