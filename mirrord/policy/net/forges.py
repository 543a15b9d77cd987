"""The HTTPS address of a repository that is named by its SSH URL, on the well-known forges."""

import re
from urllib.parse import quote

from mirrord.policy.net.url import Url, parse_url

_FORGES = (
    *("github.com", "gitlab.com", "bitbucket.org", "codeberg.org", "gitea.com"),
    *("gitee.com", "git.sr.ht", "framagit.org", "salsa.debian.org", "git.launchpad.net"),
)
# From the SSH host to the HTTPS host, where both use the same path.
_HTTPS_HOSTS = {
    **{host: host for host in _FORGES},
    "ssh.github.com": "github.com",
    "altssh.gitlab.com": "gitlab.com",
    "altssh.bitbucket.org": "bitbucket.org",
}
_AZURE_HOSTS = ("ssh.dev.azure.com", "vs-ssh.visualstudio.com")
_AZURE_PATH = re.compile(r"v3/([^/]+/[^/]+)/([^/]+)")


def https_address(ssh: Url) -> Url | None:
    """The HTTPS URL of the same repository, or None if the host is not a known forge.

    The web server of any other host may have nothing to do with its SSH server.
    """
    # Azure's own SSH URLs have %20 for a space, so an escape is left as it is.
    path = quote(ssh.path.strip("/"), safe="/%")
    if host := _HTTPS_HOSTS.get(ssh.host):
        return parse_url(f"https://{host}/{path}")
    if ssh.host in _AZURE_HOSTS and (match := _AZURE_PATH.fullmatch(path)):
        return parse_url(f"https://dev.azure.com/{match[1]}/_git/{match[2]}")
    return None
