"""SSH keys. A private key exists only in memory, and sealed in the database."""

import re

import asyncssh

from mirrord.errors import BadInput
from mirrord.model.codes import Code
from mirrord.model.mirror import KeyType

# GitLab asks for at least 2048 bits, and CodeCommit takes at most 16384.
_RSA_BITS = 3072

# The private key, and the line that goes into the target's deploy keys.
KeyPair = tuple[bytes, str]


def generate_key(kind: KeyType) -> KeyPair:
    if kind == "rsa":
        key = asyncssh.generate_private_key("ssh-rsa", key_size=_RSA_BITS)
    else:
        key = asyncssh.generate_private_key("ssh-ed25519")
    return key.export_private_key(), public_line(key)


def type_of(public_key: str | None) -> KeyType:
    return "rsa" if public_key and public_key.startswith("ssh-rsa ") else "ed25519"


def public_line(key: asyncssh.SSHKey) -> str:
    """The public key as `TYPE BASE64`, with no comment."""
    return " ".join(key.export_public_key().decode().split()[:2])


def normal_host_key(typed: str) -> str:
    """Extract `TYPE BASE64` from a line of a .pub file, known_hosts or ssh-keyscan."""
    found = re.findall(r"((?:ssh|ecdsa)-[\w@.-]+)\s+(AAAA\S+)", typed)
    try:
        [(kind, data)] = found
        return public_line(asyncssh.import_public_key(f"{kind} {data}"))
    except ValueError:
        raise BadInput(
            Code.BAD_HOST_KEY,
            "the host key must be exactly one public key, as 'TYPE BASE64'",
            "`ssh-keyscan -t ed25519 HOST` prints one. A fingerprint is not enough.",
        ) from None


def fingerprint(line: str) -> str:
    return f"{line.split(maxsplit=1)[0]} {asyncssh.import_public_key(line).get_fingerprint()}"
