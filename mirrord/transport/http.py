"""git's smart HTTP protocol (gitprotocol-http). The token goes to the URL's own origin only."""

import base64
import math
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from urllib.parse import urljoin

import httpcore2
import trio

from mirrord.errors import BadInput, ConnectionLost, Failure, ProtocolViolation
from mirrord.gitwire import symrefs
from mirrord.gitwire.advertisement import Advertisement, AdvertisementReader
from mirrord.gitwire.push import AGENT, ReportReader
from mirrord.gitwire.reader import MAX_KEPT_WORDS, Reader, redacted
from mirrord.model import Body
from mirrord.policy.url import Url, parse_url
from mirrord.transport import refusals
from mirrord.transport.dialer import Dialer
from mirrord.transport.remote import timed_out
from mirrord.transport.wire import GuardedBackend

_RECEIVE, _UPLOAD = "git-receive-pack", "git-upload-pack"
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5


class HttpRemote:
    host_key: str | None = None
    stateless = True

    def __init__(
        self, url: Url, username: str, token: bytes, dialer: Dialer, tls: ssl.SSLContext
    ) -> None:
        self._url = url
        self._path = url.path
        self._stall_timeout = dialer.stall_timeout
        self._stale_after = dialer.stale_after
        login = base64.b64encode(username.encode() + b":" + token)
        self._authorization = b"Basic " + login
        self._secrets = (login, token)
        self._lists_refs: bool | None = None
        self._resting = False
        self._pool = httpcore2.AsyncConnectionPool(
            ssl_context=tls, network_backend=GuardedBackend(url, dialer, tls)
        )

    async def advertise(self) -> Advertisement:
        kept = self._resting
        reader = AdvertisementReader()
        try:
            await self._discover(_RECEIVE, reader)
        except ConnectionLost:
            if not kept:
                raise
            # The target closed the kept connection just as we used it.
            reader = AdvertisementReader()
            await self._discover(_RECEIVE, reader)
        return reader.advertisement

    async def push(self, request: Body, report: ReportReader) -> None:
        await self._call(_RECEIVE, request, report)

    async def symrefs(self, names: Collection[bytes]) -> dict[bytes, bytes | None]:
        listing = symrefs.SymrefReader(names)
        try:
            if self._lists_refs is None:
                await self._discover(_UPLOAD, greeting := symrefs.VersionReader())
                self._lists_refs = greeting.lists_refs
            if self._lists_refs:
                await self._call(_UPLOAD, Body(symrefs.encode_request(names)), listing)
        except Failure as failure:
            if not refusals.bars_reading(failure):
                raise
            self._lists_refs = False
        return listing.found

    async def rest(self) -> None:
        self._resting = True

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _discover(self, service: str, reader: Reader) -> None:
        path = self._url.path
        for _ in range(_MAX_REDIRECTS + 1):
            async with self._request(f"{path}/info/refs?service={service}", service) as response:
                if response.status not in _REDIRECTS:
                    await self._read(response, f"{service}-advertisement", reader)
                    self._path = path
                    return
                await _start_of(response)
                path = self._redirected(path, _header(response, b"location"))
        raise Failure("redirected", "the target redirects in a circle", "Check the URL.")

    async def _call(self, service: str, body: Body, reader: Reader) -> None:
        async with self._request(f"{self._path}/{service}", service, body) as response:
            await self._read(response, f"{service}-result", reader)

    def _redirected(self, path: str, location: bytes) -> str:
        here = f"{self._url.scheme}://{self._url.authority}{path}/info/refs"
        try:
            address = urljoin(here, location.decode("latin-1")).partition("?")[0]
            there = parse_url(address.removesuffix("/info/refs"))
        except (BadInput, ValueError):
            raise Failure("redirected", "the target redirects to an unusable address") from None
        shown = redacted(there.text.encode(), self._secrets)
        if there.origin != self._url.origin:
            raise Failure(
                "redirected",
                f"the target redirects to {shown}; the token is not sent to another host or port",
                "If the repository has moved there: `mirrorctl set <id> --url URL --token-file F`.",
            )
        if not address.endswith("/info/refs"):
            raise Failure(
                "redirected",
                f"the target redirects to {shown}, which is not a repository",
                "Check the URL and the token: this is often a sign-in page.",
            )
        return there.path

    @asynccontextmanager
    async def _request(
        self, target: str, service: str, body: Body | None = None
    ) -> AsyncIterator[httpcore2.Response]:
        headers = [
            (b"Host", self._url.authority.encode()),
            # Some forges serve git's protocol only to an agent that starts so.
            (b"User-Agent", b"git/2.0 (%s)" % AGENT),
            (b"Authorization", self._authorization),
            (b"Cache-Control", b"no-cache"),
        ]
        if service == _UPLOAD:
            headers.append((b"Git-Protocol", b"version=2"))
        if body:
            headers.append((b"Content-Type", f"application/x-{service}-request".encode()))
            headers.append((b"Accept", f"application/x-{service}-result".encode()))
        url = httpcore2.URL(
            scheme=self._url.scheme, host=self._url.host, port=self._url.port, target=target
        )
        # Only a small request, since an upload may rightly take longer.
        doubtful, self._resting = self._resting and not (body and body.more), False
        try:
            with trio.move_on_after(self._stale_after if doubtful else math.inf) as silence:
                async with (
                    aclosing(_pieces(body or Body(b""))) as pieces,
                    self._pool.stream(
                        "POST" if body else "GET",
                        url,
                        headers=headers,
                        content=(pieces if body.more else body.start) if body else None,
                    ) as response,
                ):
                    silence.deadline = math.inf
                    yield response
            if silence.cancelled_caught:
                raise ConnectionLost("the kept connection has gone silent")
        except httpcore2.TimeoutException:
            raise timed_out(self._stall_timeout) from None
        except (httpcore2.NetworkError, httpcore2.RemoteProtocolError) as error:
            raise ConnectionLost(redacted(str(error).encode(), self._secrets)) from None

    async def _read(self, response: httpcore2.Response, kind: str, reader: Reader) -> None:
        content_type = _header(response, b"content-type").partition(b";")[0].strip().lower()
        if response.status != 200:
            said = await _start_of(response)
            raise refusals.from_http(
                response.status,
                "" if content_type == b"text/html" else redacted(said, self._secrets),
                _header(response, b"retry-after").decode("latin-1"),
            )
        if content_type != f"application/x-{kind}".encode():
            shown = redacted(content_type, self._secrets)
            raise ProtocolViolation(f"its content type is '{shown}'")
        reader.secrets = self._secrets
        async with aclosing(response.aiter_stream()) as stream:
            async for data in stream:
                reader.feed(data)
        if not reader.done:
            raise ConnectionLost("its answer stopped short")


async def _pieces(body: Body) -> AsyncGenerator[bytes]:
    yield body.start
    while body.more and (piece := await body.more()):
        yield piece


async def _start_of(response: httpcore2.Response) -> bytes:
    """The whole lines at the start of a body that may be endless, or cut off."""
    said = b""
    with suppress(httpcore2.NetworkError, httpcore2.RemoteProtocolError):
        async with aclosing(response.aiter_stream()) as stream:
            async for data in stream:
                said += data
                if len(said) > MAX_KEPT_WORDS:
                    break
            else:
                return said
    return said[:MAX_KEPT_WORDS].rpartition(b"\n")[0]


def _header(response: httpcore2.Response, name: bytes) -> bytes:
    return next((value for key, value in response.headers if key.lower() == name), b"")
