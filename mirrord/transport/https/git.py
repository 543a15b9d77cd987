"""git's smart HTTP protocol (gitprotocol-http). The token goes to the URL's own origin only."""

import ssl
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, aclosing
from functools import partial
from typing import TypeVar
from urllib.parse import urljoin

import httpcore2
import trio
from msgspec.structs import replace

from mirrord.errors import AnswerIncomplete, BadInput, ConnectionLost, Failure, ProtocolViolation
from mirrord.gitwire import fetch, symrefs
from mirrord.gitwire.advertisement import Advertisement, AdvertisementReader
from mirrord.gitwire.lfs import Operation
from mirrord.gitwire.push import ReportReader
from mirrord.gitwire.reader import MAX_OUTPUT_BYTES, Reader, redacted
from mirrord.model.body import Body
from mirrord.model.codes import Code
from mirrord.model.fixes import setting
from mirrord.model.refs import Refs
from mirrord.policy.net.url import Url, parse_url
from mirrord.transport import errors
from mirrord.transport.dialer import Dialer
from mirrord.transport.https import client, visibility
from mirrord.transport.https.authorization import Authorization
from mirrord.transport.https.client_cert import CertOffer
from mirrord.transport.https.lfs import Endpoint, HttpLfs
from mirrord.transport.remote import LfsServer, Receive, Remote, Sink

R = TypeVar("R", bound=Reader)
T = TypeVar("T")
# Reads the body of an answer that has the right status and type.
_Consume = Callable[[httpcore2.Response], Awaitable[T]]

_RECEIVE, _UPLOAD = "git-receive-pack", "git-upload-pack"
_EXPECTATION_FAILED = 417


class HttpRemote:
    """A `Remote` over HTTP or HTTPS."""

    host_key: str | None = None
    stateless = True

    def __init__(
        self,
        url: Url,
        authorization: Authorization,
        dialer: Dialer,
        tls: ssl.SSLContext,
        cert: CertOffer | None,
    ) -> None:
        self._url = url
        # The repository's path, after any redirects.
        self._path = url.path
        self._dialer = dialer
        self._tls = tls
        self._cert = cert
        self._authorization = authorization
        self._greeting: symrefs.VersionReader | None = None
        self._origin = client.Origin(url, dialer, tls, cert)
        # Whether the target answers `Expect: 100-continue`, until it is seen not to.
        self._sends_continue = True

    @property
    def is_connected(self) -> bool:
        return self._origin.is_connected

    async def take_connection(self, idle: Remote) -> None:
        assert isinstance(idle, HttpRemote)
        self._origin, idle._origin = idle._origin, self._origin
        self._sends_continue &= idle._sends_continue

    def before_login(self, wait: Callable[[], Awaitable[None]]) -> None:
        pass

    @property
    def is_prepared(self) -> bool:
        return self._origin.is_connected_early

    async def prepare(self) -> None:
        await self._origin.connect_early()

    async def is_public(self) -> bool | None:
        if self._cert:
            return await visibility.ask_without_cert(
                self._origin, self._url, self._dialer, self._tls
            )
        ask = partial(visibility.ask, self._origin, self._url, self._dialer, self._tls)
        return await self._origin.retry_if_stale(ask)

    async def accepts_new_key(self) -> bool:
        return False

    async def check_exists(self) -> None:
        try:
            self._greeting = await self._greet(_UPLOAD, symrefs.VersionReader)
        except Failure as failure:
            raise errors.for_upload_pack(failure) from None

    async def advertise(self) -> Advertisement:
        return (await self._greet(_RECEIVE, AdvertisementReader)).advertisement

    async def push(self, request: Body, report: ReportReader) -> None:
        """Send one push.

        A target is silent while its hooks run, and so is a dead connection. To tell the two apart,
        a small push asks for `100 Continue`, though it does not wait for that before it sends.
        """
        if self._sends_continue and not request.more:
            address = f"{self._path}/{_RECEIVE}"
            async with self._request(address, _RECEIVE, request, expect=True) as response:
                if response.status != _EXPECTATION_FAILED:
                    # An error may come in place of the 100, and does not show that the target never
                    # sends it.
                    self._sends_continue = self._origin.continued or response.status != 200
                    await self._check(response, f"{_RECEIVE}-result")
                    await self._feed(report, response)
                    return
            self._sends_continue = False
        elif self._origin.may_be_stale:
            await self.advertise()  # shows that the connection is alive, or replaces it
        await self._call(_RECEIVE, request, partial(self._feed, report))

    async def symrefs(self, names: Collection[bytes]) -> dict[bytes, bytes | None]:
        return (await self._ls_refs(names, symrefs.SymrefReader(names))).found

    async def list_refs(self, prefix: bytes) -> Refs:
        return (await self._ls_refs([prefix], symrefs.PrefixReader(prefix))).found

    async def _ls_refs(self, names: Collection[bytes], listing: R) -> R:
        try:
            if self._greeting is None:
                self._greeting = await self._greet(_UPLOAD, symrefs.VersionReader)
            if self._greeting.lists_refs:
                request = symrefs.encode_request(names, self._greeting.object_format)
                await self._call(_UPLOAD, Body(request), partial(self._feed, listing))
        except Failure as failure:
            if not errors.bars_reading(failure):
                raise
            self._greeting = symrefs.VersionReader()
        return listing

    async def head(self) -> bytes | None:
        """Without protocol v2, this takes one request and not two."""
        if self._greeting and not self._greeting.lists_refs:
            self._greeting = None  # the target may allow `ls-refs` by now
        try:
            return (await self._greet(_UPLOAD, symrefs.HeadReader, version_2=False)).head
        except Failure as failure:
            if not errors.bars_reading(failure):
                raise
            return None

    async def relay_fetch(self, receive: Receive, send: Sink) -> None:
        answers, has_answered = fetch.AnswerFilter(over_http=True), False

        async def pass_on(response: httpcore2.Response) -> None:
            nonlocal has_answered
            has_answered = True
            answers.secrets = self._authorization.secrets
            async with aclosing(response.aiter_stream()) as stream:
                async for data in stream:
                    await send(answers.feed(data))

        async def greet() -> None:
            if has_answered:  # git has a part of the first answer, so no second one may follow
                raise ConnectionLost("it closed before it had listed its refs")
            await self._discover(_UPLOAD, pass_on)

        try:
            await self._origin.retry_if_stale(greet)
        except Failure as failure:
            raise errors.for_upload_pack(failure) from None
        requests = fetch.Requests(answers.version_2, answers.multi_ack)
        while not requests.ended:
            data = b""
            with trio.move_on_after(self._dialer.stall_timeout):
                data = await receive()
            if not data:
                return
            reply, request = requests.feed(data)
            await send(reply)
            if request:
                await self._call(_UPLOAD, Body(request), pass_on)

    async def lfs(self, operation: Operation) -> LfsServer:
        async def log_in() -> Endpoint:
            url = replace(self._url, path=self._path.removesuffix(".git") + ".git/info/lfs")
            return Endpoint(url, {}, authorization=self._authorization)

        return HttpLfs(log_in, self._dialer, self._tls, self._cert)

    async def make_idle(self) -> None:
        await self._origin.make_idle()

    async def aclose(self) -> None:
        await self._origin.aclose()

    async def _greet(
        self, service: str, new_reader: Callable[[], R], *, version_2: bool = True
    ) -> R:
        return await self._origin.retry_if_stale(
            lambda: self._discover(service, partial(self._feed, new_reader()), version_2=version_2)
        )

    async def _discover(self, service: str, consume: _Consume[T], *, version_2: bool = True) -> T:
        """Get the service's first message, following redirects within the origin."""
        path = self._url.path
        for _ in range(client.MAX_REDIRECTS + 1):
            address = f"{path}/info/refs?service={service}"
            async with self._request(address, service, version_2=version_2) as response:
                if response.status not in client.REDIRECTS:
                    await self._check(response, f"{service}-advertisement")
                    result = await consume(response)
                    self._path = path
                    return result
                await client.start_of(response)
                path = self._redirected(path, client.header(response, b"location"))
        raise Failure(Code.REDIRECTED, "the target redirects in a circle", "Check the URL.")

    async def _call(self, service: str, body: Body, consume: _Consume[object]) -> None:
        async with self._request(f"{self._path}/{service}", service, body) as response:
            await self._check(response, f"{service}-result")
            await consume(response)

    def _redirected(self, path: str, location: bytes) -> str:
        """The repository's path after a redirect. Raises a Failure if it must not be followed."""
        here = f"{self._url.scheme}://{self._url.authority}{path}/info/refs"
        try:
            address = urljoin(here, location.decode("latin-1")).partition("?")[0]
            there = parse_url(address.removesuffix("/info/refs"))
        except (BadInput, ValueError):
            raise Failure(Code.REDIRECTED, "the target redirects to an unusable address") from None
        shown = redacted(there.text.encode(), self._authorization.secrets)
        if there.origin != self._url.origin:
            raise Failure(
                Code.REDIRECTED,
                f"the target redirects to {shown}; the token is not sent to another host or port",
                ("If the repository has moved there, ", setting(url="URL", token_file="FILE"), "."),
            )
        if not address.endswith("/info/refs"):
            raise Failure(
                Code.REDIRECTED,
                f"the target redirects to {shown}, which is not a repository",
                "Check the URL and the token: this is often a sign-in page.",
            )
        return there.path

    def _request(
        self,
        target: str,
        service: str,
        body: Body | None = None,
        *,
        expect: bool = False,
        version_2: bool = True,
    ) -> AbstractAsyncContextManager[httpcore2.Response]:
        headers = list[tuple[bytes, bytes]](client.GIT_HEADERS)
        if service == _UPLOAD and version_2:
            headers.append((b"Git-Protocol", b"version=2"))
        if expect:
            headers.append((b"Expect", b"100-continue"))
        if body:
            headers.append((b"Content-Type", f"application/x-{service}-request".encode()))
            headers.append((b"Accept", f"application/x-{service}-result".encode()))
        method = "POST" if body else "GET"
        return self._authorization.request(
            lambda login: self._origin.request(
                method, target, headers + login, body, self._authorization.secrets
            ),
            repeatable=not (body and body.more),
        )

    async def _check(self, response: httpcore2.Response, kind: str) -> None:
        content_type = client.media_type(response)
        if response.status != 200:
            failure, _ = await client.error_of(response, self._authorization.secrets)
            raise self._authorization.explain(failure)
        if content_type != f"application/x-{kind}".encode():
            shown = redacted(content_type, self._authorization.secrets)
            raise ProtocolViolation(
                f"its content type is '{shown}'",
                "Check that the URL is the repository's clone URL.",
            )

    async def _feed(self, reader: R, response: httpcore2.Response) -> R:
        """What follows the reader's end is read only if it is short, to keep the connection."""
        reader.secrets, surplus = self._authorization.secrets, 0
        async with aclosing(response.aiter_stream()) as stream:
            async for data in stream:
                surplus += len(data) if reader.done else 0
                if surplus > MAX_OUTPUT_BYTES:
                    break
                reader.feed(data)
        if not reader.done:
            raise AnswerIncomplete
        return reader
