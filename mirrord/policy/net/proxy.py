"""The proxy's address, and which hosts are reached without it."""

import re
from collections.abc import Iterable
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from mirrord.errors import BadInput
from mirrord.policy.net.guard import matches
from mirrord.policy.net.url import normal_host

_FORM = re.compile(
    r"(?:http://)?(?:(?!\w+://)(.*)@)?(\[[^\]]*\]|[^:/@]+)(?::(\d{1,5}))?/?", re.IGNORECASE
)


class Proxy(Struct, frozen=True):
    host: str
    port: int
    # USER:PASSWORD, or empty.
    login: bytes

    def __repr__(self) -> str:
        return f"Proxy({self.host}, {self.port})"


def parse_proxy(typed: str) -> Proxy:
    """Parse the proxy setting. Its ValueError never quotes the text, which may have a password."""
    try:
        if (match := _FORM.fullmatch(typed)) and 0 < (port := int(match[3] or 80)) < 65536:
            return Proxy(normal_host(match[2]), port, unquote_to_bytes(match[1] or ""))
    except BadInput:
        pass  # one message for every fault
    raise ValueError("an HTTP proxy, as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")


def is_excepted(host: str, exceptions: Iterable[str]) -> bool:
    """Whether a host name or address matches one of the host patterns or CIDR ranges."""
    ranges = [ip_network(entry) for entry in exceptions if "/" in entry]
    try:
        in_range = any(ip_address(host) in network for network in ranges)
    except ValueError:
        in_range = False
    return in_range or matches(host, exceptions)
