"""Makes one push: packs, sends, and counts."""

from collections.abc import Sequence, Set
from contextlib import AsyncExitStack

import trio

from mirrord.errors import ConnectionLost
from mirrord.gitwire.advertisement import Advertisement
from mirrord.gitwire.push import ReportReader, encode_commands, needs_pack
from mirrord.model import Body, Update
from mirrord.repo.objects import Objects
from mirrord.sync.seat import Seat
from mirrord.sync.survey import Link

# Well under the silence after which a kept connection is given up. A target that is slower gains
# nothing from the shortcut, and would get its push twice.
_BRISK = 2.0


class Courier:
    def __init__(self, link: Link, objects: Objects, seat: Seat) -> None:
        self.bytes_sent = 0
        self._link = link
        self._objects = objects
        self._seat = seat

    async def push(
        self,
        updates: Sequence[Update],
        haves: Set[bytes],
        seen: Advertisement,
        *,
        unseen: bool = False,
    ) -> ReportReader:
        """Gives a complete report, or raises ConnectionLost. `unseen`: `seen` is a memory."""
        remote, progress = self._link.remote, self._seat.progress
        try:
            async with AsyncExitStack() as stack:
                pack, progress.phase = Body(b""), "packing"
                progress.objects = progress.objects_sent = 0
                if needs_pack(updates):
                    wants = {update.new for update in updates if update.new}
                    packing = self._objects.pack(wants, haves, seen.capabilities, progress)
                    pack = await stack.enter_async_context(packing)
                if pack.more:
                    self._seat.run_long()
                    # A round trip is nothing beside a large upload in vain.
                    if unseen and not seen.refs.items() <= (await remote.advertise()).refs.items():
                        raise ConnectionLost("the target has changed")
                return await self._send(updates, pack, seen.capabilities)
        finally:
            progress.phase = "comparing"

    async def _send(
        self, updates: Sequence[Update], pack: Body, offered: frozenset[bytes]
    ) -> ReportReader:
        progress, began = self._seat.progress, trio.current_time()
        progress.phase, progress.bytes_sent = "sending", 0

        def counted(piece: bytes) -> bytes:
            self.bytes_sent += len(piece)
            progress.bytes_sent += len(piece)
            progress.bytes_per_second = int(
                progress.bytes_sent / max(0.5, trio.current_time() - began)
            )
            return piece

        async def more() -> bytes:
            assert pack.more
            return counted(await pack.more())

        request = Body(
            counted(encode_commands(updates, offered) + pack.start), more if pack.more else None
        )
        report, lost = ReportReader(updates, offered), ConnectionLost("it sent no report")
        self._seat.count_push()
        try:
            await self._link.remote.push(request, report)
        except ConnectionLost as error:
            lost = error
        self._link.brisk = bool(pack.more) or trio.current_time() - began < _BRISK
        if report.complete:
            return report
        raise ConnectionLost(f"its last words were: {report.words}") if report.words else lost
