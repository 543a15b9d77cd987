"""Makes one push: packs while the LFS objects go ahead, sends, and counts."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack

import trio
from msgspec import Struct
from msgspec.structs import replace

from mirrord.errors import ConnectionLost, Failure, GatewayTrouble, LengthRequired
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.push import ReportReader, encode_commands, needs_pack
from mirrord.model.body import Body
from mirrord.model.codes import Code
from mirrord.model.refs import Update
from mirrord.policy.refs import rescue
from mirrord.repo.objects import spool
from mirrord.repo.objects.reader import Objects
from mirrord.sync.concurrency import together
from mirrord.sync.lfs import LfsUploads
from mirrord.sync.planning import TargetSession
from mirrord.sync.push.tracker import PushTracker
from mirrord.sync.slot import Slot

# Well under the silence after which a kept connection is given up. A target that is slower gains
# nothing from the shortcut, and would get its push twice.
_QUICK_ANSWER = 2.0
# If git was silent for this long in the middle of a pack, the target may have tired of waiting.
_PAUSE = 0.5
# After any failure but these and a gateway's, the target is known not to have acted on the push.
_MAY_HAVE_LANDED = (Code.TIMEOUT, Code.TARGET_UNAVAILABLE, Code.BAD_RESPONSE, Code.ANSWER_TOO_LARGE)


class OverLimit(Exception):
    """The pack has outgrown the limit that it was given, and the push was broken off."""


class TargetObjects(Struct):
    """What the target has, by its last reading and by what it has accepted since."""

    seen: Advertisement
    haves: set[bytes]
    # Those that mirrord did not put there, so their LFS objects may be missing.
    lfs_unchecked: set[bytes]

    def add(self, value: bytes) -> None:
        self.haves.add(value)
        self.lfs_unchecked.discard(value)


def wants_of(updates: Sequence[Update]) -> set[bytes]:
    """A rescued value is the target's own."""
    return {u.new for u in updates if u.new and not u.name.startswith(rescue.PREFIX)}


class PackSender:
    def __init__(
        self,
        session: TargetSession,
        objects: Objects,
        lfs: LfsUploads,
        slot: Slot,
        tracker: PushTracker,
    ) -> None:
        # Of the last push.
        self.size = 0
        self._session = session
        self._objects = objects
        self._lfs = lfs
        self._slot = slot
        self.tracker = tracker
        self._paused = False

    async def push(
        self,
        updates: Sequence[Update],
        target: TargetObjects,
        limit: float = math.inf,
        before_streaming: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint,
    ) -> ReportReader:
        """Gives a complete report, or raises ConnectionLost or the target's refusal."""
        try:
            return await self._push(updates, target, limit, before_streaming)
        except (LengthRequired, ConnectionLost, GatewayTrouble) as failure:
            if self._session.needs_finished_packs or not (
                self._paused or isinstance(failure, LengthRequired)
            ):
                raise
        self._session.needs_finished_packs = True
        return await self._push(updates, target, limit, before_streaming)

    async def _push(
        self,
        updates: Sequence[Update],
        target: TargetObjects,
        limit: float,
        before_streaming: Callable[[], Awaitable[None]],
    ) -> ReportReader:
        self.size, self._paused, offered = 0, False, target.seen.capabilities
        try:
            async with AsyncExitStack() as stack:
                pack = await self._prepare(updates, target, stack)
                if len(pack.start) > limit:
                    raise OverLimit
                if pack.more:
                    self._slot.run_long()
                    await before_streaming()
                request = self._request(encode_commands(updates, offered), pack, limit)
                if pack.more and self._session.needs_finished_packs:
                    finished = spool.finished(request, self._objects.spool_dir)
                    request = await stack.enter_async_context(finished)
                return await self._send(updates, request, offered)
        finally:
            self._slot.progress.phase = "comparing"

    async def _prepare(
        self, updates: Sequence[Update], target: TargetObjects, stack: AsyncExitStack
    ) -> Body:
        pack, progress, wants = Body(b""), self._slot.progress, wants_of(updates)
        progress.phase, progress.objects, progress.objects_sent = "packing", 0, 0
        covered = target.haves - target.lfs_unchecked if target.lfs_unchecked else target.haves

        async def start_packing() -> None:
            nonlocal pack
            packing = self._objects.pack(wants, target.haves, target.seen.capabilities, progress)
            pack = await stack.enter_async_context(packing)

        if needs_pack(updates):
            await together(start_packing, lambda: self._lfs.send_before_refs(wants, covered))
            progress.objects = int.from_bytes(pack.start[8:12])
            progress.objects_sent = 0 if pack.more else progress.objects
        return pack

    def _request(self, commands: bytes, pack: Body, limit: float) -> Body:
        packed = len(pack.start)

        async def more() -> bytes:
            nonlocal packed
            assert pack.more
            asked = trio.current_time()
            try:
                piece = await pack.more()
            finally:
                self._paused |= trio.current_time() - asked > _PAUSE
            packed += len(piece)
            if packed > limit:
                raise OverLimit
            return piece

        return Body(commands + pack.start, more if pack.more else None)

    async def _send(
        self, updates: Sequence[Update], request: Body, offered: frozenset[bytes]
    ) -> ReportReader:
        report, lost = ReportReader(updates, offered), ConnectionLost("it sent no report")
        began, whole, turned_down = trio.current_time(), request.more is None, False

        async def more() -> bytes:
            nonlocal whole
            assert request.more
            piece = await request.more()
            whole = not piece
            return piece

        self._slot.begin_transfer("sending")
        self._slot.count_push()
        try:
            body = request if whole else replace(request, more=more)
            await self._session.remote.push(self._slot.counted(body), report)
        except ConnectionLost as error:
            lost = error
        except Failure as failure:
            in_doubt = isinstance(failure, GatewayTrouble)
            turned_down = not in_doubt and failure.problem.code not in _MAY_HAVE_LANDED
            raise
        finally:
            self.size = request.length or self._slot.progress.bytes_sent
            if report.complete:
                self.tracker.note_push(updates, report.refusals())
            elif whole and not turned_down:
                self.tracker.note_push(updates, None)
        self._session.answers_quickly = (
            bool(request.more) or trio.current_time() - began < _QUICK_ANSWER
        )
        if report.complete:
            return report
        raise ConnectionLost(f"its last words were: {report.words}") if report.words else lost
