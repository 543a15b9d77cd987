"""Serves the socket. No client can take more than its share, or harm another's request.

A connection counts against one of three shares: while its request is read, while it waits for a
target, or while any other request is answered. A hook needs only the first share, and the other
two can never take all connections.
"""

import io
import os
import select
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import cast

import structlog
import trio
from msgspec.structs import replace

from mirrord import tally
from mirrord.concurrency import together
from mirrord.control import framing
from mirrord.control.messages import (
    Compare,
    Fetch,
    FetchLfs,
    Notify,
    OpenSnapshots,
    Request,
    Sync,
    VerifyRestore,
)
from mirrord.daemon.admin.permissions import Peer, identify
from mirrord.daemon.api.accepting import accept_forever
from mirrord.daemon.requester import Conversation, Requester
from mirrord.errors import BadInput, ExpectedError, Failure, internal_error
from mirrord.model.codes import Code

log = structlog.get_logger()

# In each share. A hook holds its connection for a millisecond, so this is far above any need.
MAX_CONNECTIONS_PER_USER = 128
REQUEST_TIMEOUT = 5.0
REPLY_TIMEOUT = 30.0


class _Share:
    def __init__(self, what: str, per_user: int, overall: int) -> None:
        self._what, self._per_user, self._overall = what, per_user, overall
        self._held = Counter[int]()

    @contextmanager
    def held_by(self, uid: int) -> Iterator[None]:
        """Raises a Failure if there is no room."""
        for who, held, most in (
            ("a user", self._held[uid], self._per_user),
            ("all users together", self._held.total(), self._overall),
        ):
            if held >= most:
                limit = f"{who} may have {most} {self._what}"
                raise Failure(Code.TOO_MANY_CONNECTIONS, limit, "Try again when some have ended.")
        self._held[uid] += 1
        try:
            yield
        finally:
            self._held[uid] -= 1


class SocketServer:
    def __init__(
        self,
        answer: Callable[[Peer, Request], Awaitable[object]],
        admin_gid: Callable[[], int | None],
        max_connections: int,
        stall_timeout: Callable[[], float],
    ) -> None:
        """`answer` returns a result, an open file to send, or for a fetch a Conversation."""
        self._stall_timeout = stall_timeout
        self._answer = answer
        self._admin_gid = admin_gid
        self._max_connections = most = max_connections
        per_user, overall = min(MAX_CONNECTIONS_PER_USER, most // 4), most * 3 // 8
        self._reading = _Share("connections with no request", MAX_CONNECTIONS_PER_USER, most)
        self._waiting = _Share("requests that wait for targets", per_user, overall)
        self._answering = _Share("requests under way", per_user, overall)

    async def serve(self, listener: socket.socket) -> None:
        await accept_forever(listener, self._serve_one, self._max_connections)

    async def _serve_one(self, stream: trio.SocketStream) -> None:
        peer = identify(stream, self._admin_gid())
        with suppress(trio.BrokenResourceError):  # the client left
            try:
                with self._reading.held_by(peer.uid):
                    request = await _receive_request(stream)
                if isinstance(request, Notify):
                    await self._answer(peer, request)
                elif isinstance(request, Fetch | FetchLfs | OpenSnapshots | VerifyRestore):
                    with self._waiting.held_by(peer.uid):
                        await self._converse(stream, peer, request)
                elif isinstance(request, Compare) or (isinstance(request, Sync) and request.wait):
                    with self._waiting.held_by(peer.uid):
                        await _send(stream, await self._answer_unless_left(stream, peer, request))
                else:
                    with self._answering.held_by(peer.uid):
                        await _send(stream, await self._encoded_answer(stream, peer, request))
            except ExpectedError as failure:
                await _send(stream, framing.encode_failure(failure))

    async def _converse(self, stream: trio.SocketStream, peer: Peer, request: Request) -> None:
        conversation = cast(Conversation, await self._answer(peer, request))
        await conversation(Requester(stream, self._stall_timeout()))

    async def _answer_unless_left(
        self, stream: trio.SocketStream, peer: Peer, request: Request
    ) -> bytes | None:
        """Answer a request that only waits for targets. The wait ends if the client hangs up."""
        reply = None
        async with trio.open_nursery() as either:
            either.start_soon(_cancel_on_hangup, stream, either.cancel_scope)
            reply = await self._encoded_answer(stream, peer, request)
            either.cancel_scope.cancel()
        return reply

    async def _encoded_answer(
        self, stream: trio.SocketStream, peer: Peer, request: Request
    ) -> bytes | None:
        try:
            answer = partial(self._answer, peer, request)
            result = await (_with_tallies(stream, answer) if request.with_tallies else answer())
            if not isinstance(result, io.BufferedReader):
                return framing.encode_result(result)
        except ExpectedError as failure:
            return framing.encode_failure(failure)
        except Exception as error:
            log.exception("internal_error", request=type(request).__name__)
            return framing.encode_failure(internal_error(error))
        await _send_file(stream, result)
        return None


async def _with_tallies(
    stream: trio.SocketStream, answer: Callable[[], Awaitable[object]]
) -> object:
    """Return the answer. Until it is ready, send the latest tally of its work at intervals."""
    # The tally, and when its counting began.
    latest: tuple[tally.Tally, float] | None = None
    result, sending = None, trio.CancelScope()

    def note(new: tally.Tally | None) -> None:
        nonlocal latest
        latest = (new, time.monotonic() - new.seconds) if new else None

    async def work() -> None:
        nonlocal result
        with tally.listening(note):
            result = await answer()
        sending.cancel()

    async def send() -> None:
        # A client that leaves must not cancel a change that it has asked for.
        with sending, suppress(trio.BrokenResourceError):
            while True:
                await trio.sleep(tally.INTERVAL)
                # A writable socket takes a small message whole, so cancelling cannot cut one off.
                if (found := latest) and _is_writable(stream):
                    present = replace(found[0], seconds=time.monotonic() - found[1])
                    await stream.send_all(framing.encode_tally(present))

    await together(work, send)
    return result


def _is_writable(stream: trio.SocketStream) -> bool:
    poll = select.poll()
    poll.register(stream.socket.fileno(), select.POLLOUT)
    return bool(poll.poll(0))


async def _send(stream: trio.SocketStream, reply: bytes | None) -> None:
    if reply:
        with trio.move_on_after(REPLY_TIMEOUT):
            await stream.send_all(reply)


async def _send_file(stream: trio.SocketStream, file: io.BufferedReader) -> None:
    with file:
        piece = framing.encode_result(os.fstat(file.fileno()).st_size)
        while piece:
            with trio.move_on_after(REPLY_TIMEOUT) as stall:
                await stream.send_all(piece)
            piece = (
                b"" if stall.cancelled_caught else await trio.to_thread.run_sync(file.read, 2**20)
            )


async def _receive_request(stream: trio.SocketStream) -> Request:
    with trio.move_on_after(REQUEST_TIMEOUT):
        length = framing.request_length(await _receive(stream, framing.HEADER_BYTES))
        return framing.decode_request(await _receive(stream, length))
    raise BadInput(Code.BAD_MESSAGE, f"no whole request arrived within {REQUEST_TIMEOUT:g} s")


async def _receive(stream: trio.SocketStream, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := await stream.receive_some(size - len(data))):
            raise BadInput(Code.BAD_MESSAGE, "the request is incomplete")
        data += piece
    return bytes(data)


async def _cancel_on_hangup(stream: trio.SocketStream, work: trio.CancelScope) -> None:
    # The delay lets a sync be queued even if the client leaves at once.
    await trio.sleep(1)
    with suppress(trio.BrokenResourceError):
        await stream.receive_some(1)
    work.cancel()
