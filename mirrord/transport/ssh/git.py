"""git's protocol over SSH: one command for each push, on a connection that is reused."""

import ssl
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing, nullcontext, suppress

import trio

from mirrord.errors import ConnectionLost, Failure
from mirrord.gitwire import fetch, gitolite, pktline, symrefs
from mirrord.gitwire.advertisement import Advertisement, AdvertisementReader
from mirrord.gitwire.lfs import Operation
from mirrord.gitwire.push import ReportReader
from mirrord.gitwire.reader import Reader
from mirrord.gitwire.symrefs import VersionReader
from mirrord.model.body import Body
from mirrord.model.codes import Code
from mirrord.model.journal import HEAD
from mirrord.model.refs import Refs
from mirrord.policy.net.url import Url
from mirrord.text import quote
from mirrord.transport import errors
from mirrord.transport.dialer import Dialer
from mirrord.transport.https import visibility
from mirrord.transport.remote import LfsServer, Receive, Remote, Sink
from mirrord.transport.ssh.asyncio_bridge import Bridge
from mirrord.transport.ssh.commands import Commands
from mirrord.transport.ssh.connection import Command, Session
from mirrord.transport.ssh.lfs_choice import LfsChoice
from mirrord.transport.ssh.shell import shell_quoted
from mirrord.transport.ssh.stall import StallTimer

_VERSION_2 = {"GIT_PROTOCOL": "version=2"}
# After an upload, a target may be silent for this many stall timeouts while it checks the pack.
# The keepalives end the wait after one stall timeout if the connection is dead.
_REPORT_PATIENCE = 6


class SshRemote:
    """A `Remote` over SSH."""

    stateless = False

    def __init__(
        self,
        url: Url,
        private_key: bytes,
        host_key: str | None,
        dialer: Dialer,
        bridge: Bridge,
        tls: ssl.SSLContext,
        jump: Url | None = None,
        old_key: bytes = b"",
    ) -> None:
        self._url = url
        # During a rotation, the old key is known to work.
        keys = [old_key, private_key] if old_key else [private_key]
        self._commands = Commands(url, jump, keys, host_key, dialer, bridge)
        # During a rotation: whether the target lets the new key push. None until that is tried.
        self._accepts_new_key: bool | None = None if old_key else False
        self._dialer = dialer
        self._tls = tls
        # A receive-pack that has listed its refs, and waits for commands.
        self._waiting: Command | None = None
        self._waiting_since = 0.0
        # Whether that receive-pack has waited between attempts, so its connection may have died.
        self._has_been_idle = False
        # Whether the target answers `ls-refs`, until it is seen not to.
        self._lists_refs = True

    @property
    def host_key(self) -> str | None:
        return self._commands.host_key

    @property
    def is_connected(self) -> bool:
        return self._session is not None and self._session.is_open

    async def take_connection(self, idle: Remote) -> None:
        assert isinstance(idle, SshRemote) and idle._session
        own, other = self._commands, idle._commands
        session, other.session = other.session, None
        await self.aclose()
        own.session, own.host_key = session, own.host_key or other.host_key
        await idle.make_idle()

    def before_login(self, wait: Callable[[], Awaitable[None]]) -> None:
        self._commands.before_login = wait

    @property
    def is_prepared(self) -> bool:
        return self._waiting is not None and not self._waiting.ended

    async def prepare(self) -> Advertisement | None:
        reading = None if self.is_prepared else await self.advertise()
        self._has_been_idle = True
        return reading

    async def is_public(self) -> bool | None:
        return await visibility.is_public(self._url, self._dialer, self._tls)

    async def check_exists(self) -> None:
        may_reconnect = await self._check_with_gitolite()
        command_line, greeting = self._git("upload-pack"), symrefs.VersionReader()
        try:
            command = await self._commands.start(command_line, _VERSION_2, greeting, may_reconnect)
        except Failure as failure:
            raise errors.for_upload_pack(failure) from None
        command.close(pktline.FLUSH)

    async def advertise(self) -> Advertisement:
        """The first call during a rotation tries the new key.

        The old one is offered next in the same login, so that no login fails and counts towards a
        ban. Some servers let any key log in, or a key that may only read, and refuse the command.
        """
        if self._accepts_new_key is not None:
            return await self._advertise()
        await self.aclose()
        self._accepts_new_key = False
        self._commands.keys.reverse()
        try:
            reading = await self._advertise()
        except Failure as failure:
            used_new_key = self._session and self._session.took_first_key
            if not used_new_key or failure.problem.code == Code.TIMEOUT:
                raise
            await self.aclose()
            self._commands.keys.reverse()
            return await self._advertise()
        assert self._session
        hosts = filter(None, (self._session, self._session.via))
        self._accepts_new_key = all(host.took_first_key for host in hosts)
        return reading

    async def accepts_new_key(self) -> bool:
        if self._accepts_new_key is None:
            with suppress(Failure):
                await self.advertise()
            await self.make_idle()
        return bool(self._accepts_new_key)

    async def _advertise(self) -> Advertisement:
        await self.make_idle()
        reader = AdvertisementReader()
        try:
            self._waiting = await self._commands.start(self._git("receive-pack"), {}, reader)
        except errors.DeniedOrAbsent as ambiguous:
            raise errors.resolve_ambiguity(ambiguous, readable=await self._may_read()) from None
        self._waiting_since, self._has_been_idle = trio.current_time(), False
        return reader.advertisement

    async def push(self, request: Body, report: ReportReader) -> None:
        # Packing may have taken longer than the target, or a firewall, is willing to wait.
        waited = trio.current_time() - self._waiting_since
        if self._waiting is None or self._waiting.ended or waited > self._dialer.stale_after:
            await self.advertise()
        assert self._waiting and self._session
        command, self._waiting = self._waiting, None
        keepalive = self._session.proving_alive(self._dialer.stale_after)
        try:
            with keepalive if self._has_been_idle else nullcontext():
                await self._commands.exchange(command, request, report, patience=_REPORT_PATIENCE)
        finally:
            command.close()
            report.add_output(command.stderr)

    async def symrefs(self, names: Collection[bytes]) -> dict[bytes, bytes | None]:
        listing = symrefs.SymrefReader(names)
        if self._lists_refs:
            await self._ls_refs(names, VersionReader(), listing)
        return listing.found

    async def list_refs(self, prefix: bytes) -> Refs:
        listing = symrefs.PrefixReader(prefix)
        if self._lists_refs:
            await self._ls_refs([prefix], symrefs.PrefixGreeting(listing), listing)
        return listing.found

    async def head(self) -> bytes | None:
        listing = symrefs.SymrefReader([HEAD])
        greeting = await self._ls_refs([HEAD], VersionReader(), listing)
        return listing.found.get(HEAD, b"") if greeting.lists_refs else greeting.head

    async def _ls_refs(
        self, names: Collection[bytes], greeting: VersionReader, listing: Reader
    ) -> VersionReader:
        """Feed `listing`, and return upload-pack's greeting. Both are empty if it is barred."""
        try:
            command = await self._commands.start(self._git("upload-pack"), _VERSION_2, greeting)
        except Failure as failure:
            if not errors.bars_reading(failure):
                raise
            self._lists_refs = False
            return symrefs.VersionReader()
        try:
            self._lists_refs = greeting.lists_refs
            if self._lists_refs:
                request = symrefs.encode_request(names, greeting.object_format)
                await self._commands.exchange(command, Body(request), listing)
        finally:
            command.close(pktline.FLUSH)
        return greeting

    async def relay_fetch(self, receive: Receive, send: Sink) -> None:
        try:
            may_reconnect = await self._check_with_gitolite()
        except errors.AccessDenied:
            # gitolite's `info` is turned off. A restore must work even so, and skips the check.
            may_reconnect = True
        command = await self._commands.open(self._git("upload-pack"), _VERSION_2, may_reconnect)
        answers, has_answered = fetch.AnswerFilter(), False

        async def pass_requests(timer: StallTimer) -> None:
            with suppress(
                ConnectionLost, trio.BrokenResourceError
            ):  # the reading side gets the reason
                while data := await receive():
                    await command.write(data, last=False)
                    timer.reset()
                # git closes its side before it reads the pack.
                await command.write(b"", last=True)

        failure: Exception | None = None
        with closing(command), self._commands.stall_timeout() as timer:
            async with trio.open_nursery() as both:
                try:
                    while data := await command.read():
                        with timer.paused():
                            await send(answers.feed(data))
                        if not has_answered:
                            both.start_soon(pass_requests, timer)
                        has_answered = True
                    if not has_answered:
                        failure = errors.for_upload_pack(errors.from_ssh(quote(command.stderr)))
                except (Failure, trio.BrokenResourceError) as error:
                    failure = error
                both.cancel_scope.cancel()
        if failure:
            raise failure

    async def lfs(self, operation: Operation) -> LfsServer:
        await self.make_idle()
        return await LfsChoice(self._url, self._commands, self._dialer, self._tls).open(operation)

    async def output_of(self, command_line: str) -> tuple[bytes, bytes]:
        return await self._commands.output_of(command_line)

    async def make_idle(self) -> None:
        if self._waiting:
            self._waiting.close(pktline.FLUSH)
            self._waiting = None

    async def aclose(self) -> None:
        await self.make_idle()
        self._commands.close()

    @property
    def _session(self) -> Session | None:
        return self._commands.session

    async def _check_with_gitolite(self) -> bool:
        """Raise a Failure if the server is gitolite and does not list the repository.

        Asking gitolite for a missing repository can create it, so this comes first. Returns whether
        the next command may use a new connection.
        """
        await self.make_idle()
        if self._session and self._session.is_not_gitolite:
            return True
        try:
            stdout, stderr = await self.output_of(gitolite.info_command(self._url.path))
        except ConnectionLost:
            if self._session is None:
                raise
            # A server that refuses to start `info` is not gitolite. If it was the connection that
            # broke, the next command must fail too.
            return False
        if gitolite.UNKNOWN_COMMAND in stderr:
            raise errors.read_denied("gitolite's info command is turned off")
        if gitolite.lists(stdout, self._url.path) is False:
            raise errors.absent("gitolite does not list it for this key")
        if self._session:
            self._session.is_not_gitolite = gitolite.is_other_program(stdout, stderr)
        return True

    async def _may_read(self) -> bool:
        try:
            command = await self._commands.start(
                self._git("upload-pack"), {}, symrefs.VersionReader()
            )
        except errors.DeniedOrAbsent:
            return False
        command.close(pktline.FLUSH)
        return True

    def _git(self, service: str) -> str:
        return f"git-{service} {shell_quoted(self._url.path)}"
