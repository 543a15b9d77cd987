"""Makes the right Remote for a mirror, and owns what all of them share."""

import ssl

from mirrord.config import Settings
from mirrord.model.mirror import Mirror
from mirrord.policy.net.url import Url, parse_url
from mirrord.transport.dialer import Dialer
from mirrord.transport.https import visibility
from mirrord.transport.https.git import HttpRemote
from mirrord.transport.remote import Remote
from mirrord.transport.ssh.asyncio_bridge import Bridge
from mirrord.transport.ssh.git import SshRemote


class Remotes:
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
