"""Asks whether a repository is public: whether it can be read with no credential.

An answer is True if it lists refs, and False if it asks for a login or denies that the repository
exists. A request can also be blocked for another reason, as by a filter against robots. That proves
nothing. It counts as None for an HTTPS target, whose pushes use the same URL, and as a Failure for
an SSH target.
"""

import re
import ssl
from contextlib import AsyncExitStack, aclosing

import httpcore2
from msgspec.structs import replace

from mirrord.errors import AnswerIncomplete, Failure
from mirrord.gitwire.reader import MAX_OUTPUT_BYTES, TargetError
from mirrord.gitwire.symrefs import VersionReader
from mirrord.model.codes import Code
from mirrord.policy.net import forges
from mirrord.policy.net.url import Url
from mirrord.policy.wordings import Meaning, means
from mirrord.transport import errors
from mirrord.transport.dialer import Dialer
from mirrord.transport.https import client

_REFS, _QUERY = "/info/refs", "?service=git-upload-pack"
_HEADERS = [*client.GIT_HEADERS, (b"Git-Protocol", b"version=2")]
_SMART = b"application/x-git-upload-pack-advertisement"
_HTML_START = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_RATE_LIMIT = re.compile(r"rate.?limit|too many", re.IGNORECASE)
_SIGN_IN = re.compile(r"/(_?sign[-_]?in|log[-_]?in|sso|saml2?|oauth2?|authorize)(/|$)", re.I)
_DENIALS = (Code.AUTH_FAILED, Code.TOKEN_EXPIRED, Code.ACCESS_DENIED, Code.TARGET_NOT_FOUND)
# Azure DevOps sends its sign-in page with this status.
_SIGN_IN_STATUS = 203


class _Inconclusive(Failure):
    """The server lists no refs, and does not say that a login is what is missing."""

    def __init__(self, how: str) -> None:
        super().__init__(Code.TARGET_ERROR, f"it blocks the anonymous request ({how})")


class Asker:
    """Asks about one repository after another, on one new connection to each server."""

    def __init__(self, dialer: Dialer, tls: ssl.SSLContext) -> None:
        self._dialer, self._tls = dialer, tls
        self._origins: dict[tuple[str, str, int], client.Origin] = {}

    async def is_public(self, url: Url) -> bool | None:
        """Returns None for an SSH URL with no known HTTPS address."""
        address = forges.https_address(url) if url.scheme == "ssh" else url
        if address is None:
            return None
        if address.origin not in self._origins:
            self._origins[address.origin] = client.Origin(address, self._dialer, self._tls)
        question = _ask if url.scheme == "ssh" else ask
        try:
            return await question(self._origins[address.origin], address, self._dialer, self._tls)
        except Failure as failure:
            if failure.problem.code != Code.CLIENT_CERT_NEEDED:
                raise
            return False

    async def aclose(self) -> None:
        for origin in self._origins.values():
            await origin.aclose()


async def is_public(url: Url, dialer: Dialer, tls: ssl.SSLContext) -> bool | None:
    """Ask about one repository, on a new connection."""
    async with aclosing(Asker(dialer, tls)) as asker:
        return await asker.is_public(url)


async def ask_without_cert(
    with_cert: client.Origin, url: Url, dialer: Dialer, tls: ssl.SSLContext
) -> bool | None:
    """Ask without the mirror's client certificate, since that is a credential too."""

    async def ask_with_cert() -> bool | None:
        return await with_cert.retry_if_stale(lambda: ask(with_cert, url, dialer, tls))

    # Servers have many ways to refuse a client that has no certificate.
    try:
        public = await is_public(url, dialer, tls)
    except Failure as failure:
        if not (answer := await ask_with_cert()):
            return answer
        # Under TLS 1.2, the same handshake has failed without the certificate and passed with it.
        if isinstance(failure, errors.HandshakeRefused):
            return False
        raise
    # If the certificate alone changes the answer, its absence was the reason.
    return False if public is None and await ask_with_cert() is not None else public


async def ask(origin: client.Origin, url: Url, dialer: Dialer, tls: ssl.SSLContext) -> bool | None:
    """Ask on the caller's connection. Raises a Failure if the server fails or asks for a pause."""
    try:
        return await _ask(origin, url, dialer, tls)
    except _Inconclusive:
        return None


async def _ask(origin: client.Origin, url: Url, dialer: Dialer, tls: ssl.SSLContext) -> bool:
    url = replace(url, path=url.path + _REFS)
    async with AsyncExitStack() as closing:
        for _ in range(client.MAX_REDIRECTS + 1):
            async with origin.request("GET", url.path + _QUERY, _HEADERS, None, ()) as response:
                if response.status not in client.REDIRECTS:
                    return await _serves_refs(response, url)
                await client.start_of(response)
            there = client.follow(url, response)
            path = there.path.partition("?")[0]
            if not path.endswith(_REFS):
                if _SIGN_IN.search(path):
                    return False
                raise _Inconclusive("it redirects to a page")
            if there.origin != url.origin:
                origin = await closing.enter_async_context(
                    aclosing(client.Origin(there, dialer, tls))
                )
            url = replace(there, path=path)
    raise Failure(Code.REDIRECTED, "the target redirects in a circle", "Check the URL.")


async def _serves_refs(response: httpcore2.Response, url: Url) -> bool:
    """Whether the response shows that anyone may read the repository."""
    if response.status == _SIGN_IN_STATUS and client.is_html(response):
        return False
    if response.status != 200:
        return await _judge_error(response, url)
    start = b""
    async with aclosing(response.aiter_stream()) as stream:
        async for data in stream:
            start += data
            if len(start) > MAX_OUTPUT_BYTES:
                break
    if client.media_type(response) != _SMART:
        # Anything but a page may be the dumb protocol's list of refs.
        if client.is_html(response) or _HTML_START.match(start):
            raise _Inconclusive("it answers with a page")
        return True
    greeting = VersionReader()
    try:
        greeting.feed(start)
    except TargetError as error:
        # gitolite denies access with status 200 and an error packet.
        if errors.from_ssh(error.text).problem.code in _DENIALS:
            return False
        raise
    if not greeting.done and len(start) <= MAX_OUTPUT_BYTES:
        raise AnswerIncomplete
    return True


async def _judge_error(response: httpcore2.Response, url: Url) -> bool:
    """Whether an error shows a public repository or a private one. Raises if it shows neither."""
    status, (failure, text) = response.status, await client.error_of(response, ())
    # GitHub's rate limit is status 403, for a public repository too.
    if failure.problem.code not in _DENIALS or (status == 403 and _RATE_LIMIT.search(text)):
        raise failure
    if status != 403 or forges.hides_with_403(url):
        return False
    # GitLab checks the protocol only for a client that may read. Any other gets status 401.
    if means(text, Meaning.OTHER_PROTOCOL):
        return True
    raise _Inconclusive("HTTP 403")
