"""Accepts connections, a bounded number at a time."""

import socket
from collections.abc import Awaitable, Callable

import trio

from mirrord.daemon.logs import logging_failures

_PAUSE_AFTER_FAILURE = 1.0


async def accept_forever(
    listener: socket.socket, serve: Callable[[trio.SocketStream], Awaitable[None]], most: int
) -> None:
    """Call `serve` for each connection, and close the connection afterwards.

    While `most` are open, further ones wait in the kernel's backlog. There they cost the daemon no
    file, and lose nothing that they have sent.
    """
    accepting = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
    room = trio.Semaphore(most)

    async def serve_one(stream: trio.SocketStream) -> None:
        with stream.socket, logging_failures():
            await serve(stream)
        room.release()

    async with accepting, trio.open_nursery() as connections:
        while True:
            await room.acquire()
            with logging_failures():
                connections.start_soon(serve_one, await accepting.accept())
                continue
            room.release()
            await trio.sleep(_PAUSE_AFTER_FAILURE)
