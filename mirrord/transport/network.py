"""Makes the right Remote for a mirror, and owns what all of them share."""

import ssl
from pathlib import Path

from mirrord.config import Settings
from mirrord.errors import BadInput
from mirrord.model import Mirror
from mirrord.policy.url import Url, parse_url
from mirrord.text import readable
from mirrord.transport import visibility
from mirrord.transport.bridge import Bridge
from mirrord.transport.dialer import Dialer
from mirrord.transport.http import HttpRemote
from mirrord.transport.remote import Remote
from mirrord.transport.ssh import SshRemote


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    tls = ssl.create_default_context()
    if ca_file:
        try:
            tls.load_verify_locations(ca_file)
        except OSError as error:
            cause = f"cannot load ca_file {readable(str(ca_file))}: {error.strerror}"
            raise BadInput("bad_setting", cause, "It must hold PEM certificates.") from None
    return tls


class Network:
    def __init__(self) -> None:
        self._bridge = Bridge()

    def apply(self, settings: Settings, tls: ssl.SSLContext) -> None:
        """For the Remotes that are made from now on."""
        self.dialer, self._tls = Dialer(settings), tls

    def remote(self, mirror: Mirror, secret: bytes) -> Remote:
        url = parse_url(mirror.url)
        if url.scheme == "ssh":
            return SshRemote(url, secret, mirror.host_key, self.dialer, self._bridge, self._tls)
        return HttpRemote(url, mirror.username, secret, self.dialer, self._tls)

    async def is_public(self, url: Url) -> bool | None:
        """As `Remote.is_public`, for a URL that has no mirror yet."""
        return await visibility.is_public(url, self.dialer, self._tls)

    def close(self) -> None:
        self._bridge.close()
