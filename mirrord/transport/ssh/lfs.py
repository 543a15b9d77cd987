"""Git LFS over SSH alone: git-lfs-transfer, with one command for each upload under way."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import trio

from mirrord.errors import ConnectionLost
from mirrord.gitwire import lfs, pktline
from mirrord.gitwire.reader import Reader
from mirrord.model.body import Body, Pointer
from mirrord.transport import errors
from mirrord.transport.remote import UPLOADS_AT_ONCE, Upload
from mirrord.transport.ssh.connection import Command

Exchange = Callable[[Command, Body, Reader], Awaitable[None]]


class SshLfs:
    """An `LfsServer` over SSH. It keeps a pool of commands, each for one request at a time."""

    def __init__(
        self, start: Callable[[Reader, bool], Awaitable[Command]], exchange: Exchange
    ) -> None:
        """`start` runs git-lfs-transfer, and feeds its greeting to the reader.

        Its second argument says whether it may open a new connection for that.
        """
        self._commands = trio.CapacityLimiter(1)
        self._max_commands = UPLOADS_AT_ONCE
        self._start = start
        self._exchange = exchange
        self._idle: list[Command] = []

    async def connect(self, *, spare: bool = False) -> None:
        """Add a command to the pool. A `spare` is not worth a new connection."""
        greeting = lfs.TransferReader()
        command = await self._start(greeting, not spare)
        if b"version=1" not in greeting.head:
            command.close()
            raise errors.no_lfs("its git-lfs-transfer does not speak version 1")
        self._idle.append(command)
        await self._request(Body(lfs.encode_lines(["version 1"]) + pktline.FLUSH), batch=True)

    async def wanted(self, pointers: Sequence[Pointer]) -> dict[Pointer, Upload | str]:
        mentioned, uploads = set(), {}
        for oid, _, action, *details in await self._batch(pointers):
            mentioned.add(oid)
            if action == "upload":
                uploads[oid] = [d for d in details if d.startswith(("id=", "token="))]
        # Start all commands now. Behind running uploads, a start would be slow enough to look like
        # a dead connection.
        while len(self._idle) < min(len(uploads), self._max_commands):
            try:
                await self.connect(spare=True)
            except ConnectionLost:
                self._max_commands = len(
                    self._idle
                )  # the server allows no more, as with MaxSessions
        self._commands.total_tokens = max(1, len(self._idle))
        wanted: dict[Pointer, Upload | str] = {}
        for pointer in pointers:
            if pointer.oid in uploads:
                wanted[pointer] = partial(self._upload, pointer, uploads[pointer.oid])
            elif pointer.oid not in mentioned:
                wanted[pointer] = "it is left out of the answer"
        return wanted

    async def available(self, pointers: Sequence[Pointer]) -> set[Pointer]:
        listed = {tuple(line[:3]) for line in await self._batch(pointers)}
        return {p for p in pointers if (p.oid, str(p.size), "download") in listed}

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().close(lfs.encode_lines(["quit"]) + pktline.FLUSH)

    async def _batch(self, pointers: Sequence[Pointer]) -> list[list[str]]:
        """Ask about the objects. Returns each answer's fields: oid, size, action and details."""
        head = lfs.encode_lines(["batch", "transfer=ssh", "hash-algo=sha256"])
        listed = lfs.encode_lines(f"{pointer.oid} {pointer.size}" for pointer in pointers)
        answer = await self._request(
            Body(head + pktline.DELIMITER + listed + pktline.FLUSH), batch=True
        )
        return [[*line.decode("latin-1").split(), "", "", ""] for line in answer.body]

    async def _upload(
        self, pointer: Pointer, details: list[str], content: Callable[[], Body]
    ) -> None:
        read, ended = content().more, False

        async def more() -> bytes:
            nonlocal ended
            if ended or read is None:
                return b""
            piece = await read()
            ended = not piece
            return lfs.encode_data(piece) or pktline.FLUSH

        def head(verb: str) -> bytes:
            return lfs.encode_lines([f"{verb} {pointer.oid}", f"size={pointer.size}", *details])

        secrets = tuple(d.partition("=")[2].encode() for d in details if d.startswith("token="))
        async with self._commands:
            await self._request(Body(head("put-object") + pktline.DELIMITER, more), secrets)
            await self._request(Body(head("verify-object") + pktline.FLUSH), secrets)

    async def _request(
        self, request: Body, secrets: tuple[bytes, ...] = (), *, batch: bool = False
    ) -> lfs.TransferReader:
        """Send a request on an idle command. Raises a Failure unless the status is 200."""
        while not self._idle:
            await self.connect()
        command, answer = self._idle.pop(), lfs.TransferReader()
        answer.secrets = tuple(filter(None, secrets))
        try:
            await self._exchange(command, request, answer)
            if answer.status != 200:
                text = answer.show(b"\n".join(answer.body))
                raise errors.from_lfs(answer.status, text, "", batch=batch)
        except BaseException:
            # It may have answered in the middle of a request.
            command.close()
            raise
        self._idle.append(command)
        return answer
