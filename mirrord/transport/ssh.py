"""git's protocol over SSH: one command for each push, on a connection that is kept."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import trio

from mirrord.errors import ConnectionLost, Failure
from mirrord.gitwire import pktline, symrefs
from mirrord.gitwire.advertisement import Advertisement, AdvertisementReader
from mirrord.gitwire.push import ReportReader
from mirrord.gitwire.reader import Reader
from mirrord.model import Body
from mirrord.policy.url import Url
from mirrord.text import quote
from mirrord.transport import refusals
from mirrord.transport.bridge import Bridge
from mirrord.transport.dialer import Dialer
from mirrord.transport.remote import timed_out
from mirrord.transport.ssh_session import Command, Session


def shell_quoted(path: str) -> str:
    """Exactly as git does it, since git-shell and gitolite parse this form and no other."""
    return "'" + path.replace("'", "'\\''").replace("!", "'\\!'") + "'"


class SshRemote:
    stateless = False

    def __init__(
        self, url: Url, private_key: bytes, host_key: str | None, dialer: Dialer, bridge: Bridge
    ) -> None:
        self.host_key = host_key
        self._url = url
        self._private_key = private_key
        self._dialer = dialer
        self._bridge = bridge
        self._session: Session | None = None
        # A receive-pack that has listed its refs, and waits for commands.
        self._waiting: Command | None = None
        self._lists_refs = True

    async def advertise(self) -> Advertisement:
        await self.rest()
        reader = AdvertisementReader()
        self._waiting = await self._start("git-receive-pack", {}, reader)
        return reader.advertisement

    async def push(self, request: Body, report: ReportReader) -> None:
        if self._waiting is None:
            await self.advertise()
        assert self._waiting
        command, self._waiting = self._waiting, None
        try:
            await self._exchange(command, request, report)
        finally:
            command.close()
            report.overhear(command.stderr)

    async def symrefs(self, names: Collection[bytes]) -> dict[bytes, bytes | None]:
        if not self._lists_refs:
            return {}
        greeting, listing = symrefs.VersionReader(), symrefs.SymrefReader(names)
        try:
            command = await self._start("git-upload-pack", {"GIT_PROTOCOL": "version=2"}, greeting)
        except Failure as failure:
            if not refusals.bars_reading(failure):
                raise
            self._lists_refs = False
            return {}
        try:
            self._lists_refs = greeting.lists_refs
            if self._lists_refs:
                await self._exchange(command, Body(symrefs.encode_request(names)), listing)
        finally:
            command.close(pktline.FLUSH)
        return listing.found

    async def rest(self) -> None:
        if self._waiting:
            self._waiting.close(pktline.FLUSH)
            self._waiting = None

    async def aclose(self) -> None:
        await self.rest()
        if self._session:
            self._session.close()
            self._session = None

    async def _start(self, service: str, env: dict[str, str], greeting: Reader) -> Command:
        command = await self._run(f"{service} {shell_quoted(self._url.path)}", env)
        try:
            with self._watchdog() as alive:
                await _read(command, greeting, alive)
            if not greeting.done:
                raise refusals.from_ssh(quote(command.stderr))
        except BaseException:
            command.close()
            raise
        return command

    async def _run(self, line: str, env: dict[str, str]) -> Command:
        if self._session:
            with trio.move_on_after(self._dialer.stale_after), suppress(ConnectionLost):
                return await self._session.start(line, env)
            await self.aclose()
        session = Session(self._bridge, self.host_key)
        await session.connect(self._url, self._private_key, self._dialer)
        self._session, self.host_key = session, session.host_key
        with self._watchdog():
            return await session.start(line, env)

    async def _exchange(self, command: Command, request: Body, answer: Reader) -> None:
        """Reads while it writes: a target that refuses says why, and stops reading."""
        failures: list[Failure] = []

        async def write() -> None:
            try:
                await command.write(request.start, last=not request.more)
                while request.more:
                    piece = await request.more()
                    await command.write(piece, last=not piece)
                    alive()
                    if not piece:
                        break
            except ConnectionLost:
                return  # the reader hears the reason
            except Failure as failure:
                failures.append(failure)
                both.cancel_scope.cancel()

        with self._watchdog() as alive:
            async with trio.open_nursery() as both:
                both.start_soon(write)
                try:
                    await _read(command, answer, alive)
                except Failure as failure:
                    failures.append(failure)
                both.cancel_scope.cancel()
        if failures:
            raise failures[0]
        if not answer.done:
            raise ConnectionLost("its answer stopped short")

    @contextmanager
    def _watchdog(self) -> Iterator[Callable[[], None]]:
        """Ends the block when nothing has called the given function for stall_timeout."""
        limit = self._dialer.stall_timeout

        def alive() -> None:
            scope.deadline = trio.current_time() + limit

        with trio.move_on_after(limit) as scope:
            yield alive
        if scope.cancelled_caught:
            raise timed_out(limit)


async def _read(command: Command, reader: Reader, alive: Callable[[], None]) -> None:
    while not reader.done and (data := await command.read()):
        reader.feed(data)
        alive()
