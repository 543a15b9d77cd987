"""Runs commands on a target. It logs in when that is needed, and again if the connection dies."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

import trio

from mirrord.errors import AnswerIncomplete, ConnectionLost, Failure
from mirrord.gitwire.reader import Reader
from mirrord.model.body import Body
from mirrord.policy.net.pins import Pins
from mirrord.policy.net.url import Url
from mirrord.text import quote
from mirrord.transport import errors
from mirrord.transport.dialer import Dialer
from mirrord.transport.ssh.asyncio_bridge import Bridge
from mirrord.transport.ssh.connection import Command, Session, log_in
from mirrord.transport.ssh.stall import StallTimer, stall_timeout

T = TypeVar("T")

# The most that is read from a command that prints an LFS login or gitolite's list.
_MAX_OUTPUT = 4 * 2**20


class Commands:
    def __init__(
        self,
        url: Url,
        jump: Url | None,
        keys: list[bytes],
        host_key: str | None,
        dialer: Dialer,
        bridge: Bridge,
    ) -> None:
        # The private keys, in the order in which they are offered.
        self.keys = keys
        # See `Remote.host_key`.
        self.host_key = host_key
        self.session: Session | None = None
        # See `Remote.before_login`.
        self.before_login: Callable[[], Awaitable[None]] | None = None
        self._url = url
        self._jump = jump
        self._dialer = dialer
        self._bridge = bridge
        self._starting = trio.Lock()

    def close(self) -> None:
        if self.session:
            self.session.close()
            self.session = None

    async def output_of(self, command_line: str) -> tuple[bytes, bytes]:
        """Run a command with no input, and return its stdout and stderr."""
        command, stdout = await self._run(command_line, {}), b""
        try:
            with self.stall_timeout():
                with suppress(ConnectionLost):  # it has ended already
                    await command.write(b"", last=True)
                while len(stdout) < _MAX_OUTPUT and (data := await command.read()):
                    stdout += data
        finally:
            command.close()
        return stdout, command.stderr

    async def start(
        self, command_line: str, env: dict[str, str], greeting: Reader, may_reconnect: bool = True
    ) -> Command:
        """Run a command, and feed its first message to `greeting`. The caller closes it."""
        command = await self.open(command_line, env, may_reconnect)
        try:
            with self.stall_timeout() as timer:
                await _read(command, greeting, timer)
            if not greeting.done:
                raise errors.from_ssh(quote(command.stderr))
        except BaseException:
            command.close()
            raise
        return command

    async def open(self, command_line: str, env: dict[str, str], may_reconnect: bool) -> Command:
        async with self._starting:
            if self.session and not may_reconnect:
                with self.stall_timeout():
                    return await self.session.start(command_line, env)
            return await self._run(command_line, env)

    async def _run(self, command_line: str, env: dict[str, str]) -> Command:
        return await self.on_connection(lambda session: session.start(command_line, env))

    async def on_connection(self, start: Callable[[Session], Awaitable[T]]) -> T:
        """Start a channel on the present connection, or on a new connection if that is dead."""
        if self.session:
            with trio.move_on_after(self._dialer.stale_after), suppress(ConnectionLost):
                return await start(self.session)
            self.close()
        if self.before_login:
            await self.before_login()
        pinned, keys = Pins.parse(self.host_key), tuple(self.keys)
        session = await log_in(self._bridge, self._dialer, self._url, self._jump, pinned, keys)
        self.session, self.host_key = session, session.pins.text
        with self.stall_timeout():
            return await start(session)

    async def exchange(
        self,
        command: Command,
        request: Body,
        answer: Reader,
        after_each: Callable[[], Awaitable[None]] | None = None,
        *,
        last: bool = True,
        patience: int = 1,
    ) -> None:
        """Send a request, and feed `answer`. `last` means that no request follows.

        `after_each` runs after each piece of the answer, and before the next is read.
        Once the request is sent, the stall timeout is multiplied by `patience`.

        It reads while it writes, because a target that rejects a push says why and stops
        reading.
        """
        failures: list[Exception] = []

        async def write() -> None:
            try:
                if request.before_start:
                    await request.before_start()
                await command.write(request.start, last=last and not request.more)
                while request.more:
                    with timer.paused():
                        piece = await request.more()
                    await command.write(piece, last=last and not piece)
                    timer.reset()
                    if not piece:
                        break
                timer.reset(patience)
            except ConnectionLost:
                return  # the reading side gets the reason
            except Exception as failure:
                failures.append(failure)
                both.cancel_scope.cancel()

        with self.stall_timeout() as timer:
            async with trio.open_nursery() as both:
                both.start_soon(write)
                try:
                    await _read(command, answer, timer, after_each)
                except (Failure, trio.BrokenResourceError) as failure:
                    failures.append(failure)
                both.cancel_scope.cancel()
        if failures:
            raise failures[0]
        if not answer.done:
            raise AnswerIncomplete

    def stall_timeout(self) -> AbstractContextManager[StallTimer]:
        return stall_timeout(self._dialer.stall_timeout)


async def _read(
    command: Command,
    reader: Reader,
    timer: StallTimer,
    after_each: Callable[[], Awaitable[None]] | None = None,
) -> None:
    while not reader.done and (data := await command.read()):
        reader.feed(data)
        if after_each:
            with timer.paused():
                await after_each()
        timer.reset()
