"""Packs in the making. Mirrors of one source that need the same pack share one build of it.

A shared pack that outgrows memory goes to a nameless file, which each mirror reads at its own
speed. Whichever is ahead takes the next piece from git, so a slow target holds up no other.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import trio
from msgspec import Struct

from mirrord.errors import Failure
from mirrord.model.body import Body
from mirrord.model.outcome import Progress
from mirrord.repo.git.process import Git
from mirrord.repo.objects.spool import Spool, read_at

# Up to here a pack stays in memory, and goes out as one request of known length.
WHOLE_BYTES = 2**20
# A whole pack is kept this long, for mirrors whose turn comes a little later.
_KEEP_SECONDS = 10.0
_MAX_KEPT = 16
_WRITTEN = re.compile(rb".*Writing objects: +\d+% \((\d+)/", re.DOTALL)


class PackSource(Struct, frozen=True):
    # Gives the whole pack, or a git that writes it and lasts as long as the stack.
    begin: Callable[[AsyncExitStack], Awaitable[bytes | Git]]
    # Explains a git that has failed.
    damage: Callable[[Git], Awaitable[Failure]]


class Packs:
    def __init__(self, spool_dir: Path) -> None:
        self._spool_dir: Path | None = spool_dir
        self._builds: dict[Hashable, _Build] = {}

    @asynccontextmanager
    async def open(
        self, key: Hashable | None, source: PackSource, progress: Progress
    ) -> AsyncIterator[Body]:
        """Ready once the start is there, so that no target waits while git counts.

        Without a key, the pack is this caller's alone.
        """
        if key is not None:
            self._forget_idle()
            build = self._builds.get(key)
            if build is None or build.unshareable:
                build = self._builds[key] = _Build(self._spool_dir)
            try:
                async with build.joined(source):
                    if build.claim():
                        yield build.body(source, progress)
                        return
            finally:
                # Otherwise each retry would fill the disk again, and fail again.
                if build.outgrew_disk:
                    self._spool_dir = None
        async with (build := _Build(None)).joined(source):
            yield build.body(source, progress)

    def _forget_idle(self) -> None:
        idle = [key for key, build in self._builds.items() if not build.users]
        for age, key in enumerate(reversed(idle)):
            if age >= _MAX_KEPT or self._builds[key].left_at + _KEEP_SECONDS < trio.current_time():
                del self._builds[key]


class _Build:
    def __init__(self, spool_dir: Path | None) -> None:
        self.users = 0
        self.left_at = 0.0
        # Of no use to anyone who comes later.
        self.unshareable = False
        self.outgrew_disk = False
        self._spool_dir = spool_dir
        self._stack = AsyncExitStack()
        self._lock = trio.Lock()
        self._git: Git | None = None
        self._start = b""
        self._started = False
        self._ended = False
        self._failure: Failure | None = None
        self._spool: Spool | None = None
        # For each piece in the spool: its offset, its size, and the objects written by its end.
        self._pieces: list[tuple[int, int, int]] = []

    @asynccontextmanager
    async def joined(self, source: PackSource) -> AsyncIterator[None]:
        self.users += 1
        try:
            async with self._lock:
                if not self._started:
                    await self._make_start(source)
            yield
        finally:
            self.users -= 1
            self.left_at = trio.current_time()
            if not self.users:
                self.unshareable |= not self._is_whole
                await self._stack.aclose()

    def claim(self) -> bool:
        """With no room for a spool, git's output can go to one reader only."""
        if self._is_whole or self._spool:
            return True
        first = not self.unshareable
        self.unshareable = True
        return first

    def body(self, source: PackSource, progress: Progress) -> Body:
        if self._is_whole:
            return Body(self._start)
        taken = 0

        async def more() -> bytes:
            nonlocal taken
            if self._spool is None:
                piece, progress.objects_sent = await self._from_git(source), self._objects_written()
            else:
                piece, progress.objects_sent = await self._from_spool(taken, source, self._spool)
            taken += 1
            return piece

        return Body(self._start, more)

    @property
    def _is_whole(self) -> bool:
        return self._started and self._git is None

    async def _make_start(self, source: PackSource) -> None:
        """If it is cancelled, the next user goes on from where it was."""
        if self._git is None:
            made = await source.begin(self._stack)
            if isinstance(made, bytes):
                self._start = made
            else:
                self._start, self._git = b"", made
        while self._git and len(self._start) < WHOLE_BYTES:
            self._start += await self._from_git(source)
            if self._ended:
                self._git = None
        if self._git and self._spool_dir:
            self._spool = await Spool.create(self._spool_dir)
            if self._spool:
                self._stack.callback(self._spool.close)
        self._started = True

    async def _from_git(self, source: PackSource) -> bytes:
        assert self._git
        if self._failure is None:
            try:
                piece = await self._git.read()
                if not piece and await self._git.status() != 0:
                    raise await source.damage(self._git)
                self._ended = not piece
                return piece
            except Failure as failure:
                self._failure, self.unshareable = failure, True
        raise self._failure

    async def _from_spool(self, index: int, source: PackSource, spool: Spool) -> tuple[bytes, int]:
        """The piece with that index, and the number of objects written by its end."""
        if index == len(self._pieces):
            async with self._lock:
                # Another reader may have fetched the piece while this one waited for the lock.
                if index == len(self._pieces):
                    piece = await self._from_git(source)
                    await self._keep(piece, spool)
                    return piece, self._pieces[index][2]
        offset, size, objects = self._pieces[index]
        return await read_at(spool.file, offset, size), objects

    async def _keep(self, piece: bytes, spool: Spool) -> None:
        offset = spool.size
        try:
            # git gives each piece once, so a cancelled reader must still store it for the others.
            with trio.CancelScope(shield=True):
                await spool.append(piece)
        except Failure as failure:
            self._failure, self.unshareable, self.outgrew_disk = failure, True, True
            raise
        self._pieces.append((offset, len(piece), self._objects_written()))

    def _objects_written(self) -> int:
        match = _WRITTEN.match(self._git.stderr) if self._git else None
        return int(match[1]) if match else 0
