"""Seals secrets with AES-256-GCM.

A sealed secret is `enc1:` and the base64 of a 12-byte nonce, the ciphertext and its tag. The key
is the SHA-256 of the secret key. The associated data names the row, and for a token the host too,
so a secret that is copied to another row, or whose URL is edited in SQL, does not open.
"""

import base64
import hashlib
import os
import secrets
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from mirrord.errors import Failure
from mirrord.model import Mirror
from mirrord.policy.url import Url, parse_url
from mirrord.text import readable

PREFIX = "enc1:"
_NONCE_BYTES = 12


def binding(mirror_id: int, url: Url) -> str:
    purpose = "ssh" if url.scheme == "ssh" else f"{url.scheme}://{url.authority}"
    return f"push_mirror:{mirror_id}:{purpose}"


class Vault:
    """Reads the key file at each use, so `mirrord init` or a restored key needs no restart."""

    def __init__(self, key: str | None, key_file: Path) -> None:
        self._key = key
        self._key_file = key_file

    def seal(self, secret: bytes, bound_to: str) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = self._cipher().encrypt(nonce, secret, bound_to.encode())
        return PREFIX + base64.b64encode(nonce + sealed).decode()

    def open(self, sealed: str, bound_to: str) -> bytes:
        cipher = self._cipher()
        try:
            raw = base64.b64decode(sealed.removeprefix(PREFIX))
            return cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], bound_to.encode())
        except (InvalidTag, ValueError):
            raise Failure(
                "wrong_secret_key",
                "the secret key cannot decrypt this mirror's credential",
                "Put back the secret key that the mirror was added with. If it is lost, give a "
                "new credential: `mirrorctl set <id>` with --token-file or --new-key.",
            ) from None

    def credential_of(self, mirror: Mirror) -> bytes:
        return self.open(mirror.sealed_secret, binding(mirror.id, parse_url(mirror.url)))

    def _cipher(self) -> AESGCM:
        key = (self._key or "").strip() or self._read_key_file()
        return AESGCM(hashlib.sha256(key.encode(errors="surrogateescape")).digest())

    def _read_key_file(self) -> str:
        try:
            key = self._key_file.read_bytes().decode("utf-8-sig", "surrogateescape").strip()
            cause = "it is empty"
        except OSError as error:
            key, cause = "", str(error.strerror)
        if not key:
            raise Failure(
                "no_secret_key",
                f"the daemon has no secret key in {readable(str(self._key_file))}: {cause}",
                "Put the key back there; on a new installation, run `mirrord init`.",
            )
        return key


def create_key_file(path: Path) -> bool:
    """Write a new random key. False if the file was there already."""
    if os.path.lexists(path):
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secrets.token_urlsafe(32) + "\n")
        file.flush()
        os.fsync(file.fileno())
    return True
