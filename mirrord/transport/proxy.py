"""Asks an HTTP proxy for a tunnel (RFC 9110's CONNECT)."""

import base64
import re

import trio

from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.policy.net.proxy import Proxy

_MAX_ANSWER = 16 * 1024


async def tunnel(stream: trio.SocketStream, proxy: Proxy, host: str, port: int) -> None:
    """Make `stream` a tunnel to the host.

    Raises OSError if another address of the target may work, and a Failure if none will.
    """
    destination = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    request = f"CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n".encode()
    if proxy.login:
        request += b"Proxy-Authorization: Basic %s\r\n" % base64.b64encode(proxy.login)
    answer = b""
    try:
        await stream.send_all(request + b"\r\n")
        # A byte at a time, since an SSH server's greeting follows at once.
        while not answer.endswith((b"\n\r\n", b"\n\n")) and len(answer) < _MAX_ANSWER:
            if not (byte := await stream.receive_some(1)):
                raise trio.BrokenResourceError
            answer += byte
    except trio.BrokenResourceError:
        raise OSError("the proxy hung up") from None
    # The proxy's text is never shown, since it may echo the password.
    match = re.match(rb"HTTP/1\.[01] (\d{3})", answer)
    status = int(match[1]) if match and len(answer) < _MAX_ANSWER else 0
    if status in (401, 407):
        raise Failure(
            Code.PROXY_AUTH_FAILED,
            f"the proxy refused its user name or password (HTTP {status})",
            "Set proxy to http://USER:PASSWORD@HOST:PORT.",
        )
    if status == 0:
        raise Failure(
            Code.PROXY_REFUSED, "the proxy does not speak HTTP", "Check the proxy setting."
        )
    if 300 <= status < 500:
        raise Failure(
            Code.PROXY_REFUSED,
            f"the proxy does not allow a tunnel to {destination} (HTTP {status})",
            "Allow that port on the proxy. If it allows hosts by name, list them in "
            "proxy_resolves; for a host that needs no proxy, see no_proxy.",
        )
    if status >= 500:
        raise OSError(f"the proxy cannot reach it (HTTP {status})")
