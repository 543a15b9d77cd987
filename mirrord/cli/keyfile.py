"""Writes secret key files. The daemon only reads them, and under systemd it could not do more."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mirrord.files import read_small_file

_MAX_BYTES = 2**20


def new_key() -> str:
    import secrets

    return secrets.token_urlsafe(32)


def create_key_file(path: Path) -> bool:
    """Write a new random key. False if the file was there already."""
    if os.path.lexists(path):
        return False
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        # Whatever the umask: the service's user must reach the settings beside the key.
        path.parent.chmod(0o755)
    _write(path, new_key())
    return True


@contextmanager
def replacing(path: Path, key: str) -> Iterator[tuple[bytes, Path]]:
    """The file gets the key if the block ends well. Gives the old one, and where that is kept.

    All that can be refused is done before the block. A second caller waits for the first.
    """
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield from _replace(path, key)
    finally:
        os.close(folder)


def _replace(path: Path, key: str) -> Iterator[tuple[bytes, Path]]:
    draft = path.with_name(f"{path.name}.new")
    kept = path.with_name(f"{path.name}.until-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}")
    while os.path.lexists(kept):
        kept = kept.with_name(f"{kept.name}+")
    draft.unlink(missing_ok=True)
    try:
        _write(draft, key)
        was = path.stat()
        os.chown(draft, was.st_uid, was.st_gid)
        draft.chmod(stat.S_IMODE(was.st_mode))
        yield read_small_file(path, _MAX_BYTES), kept
        os.link(path, kept)
        draft.replace(path)
        sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(path: Path, key: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(key + "\n")
        file.flush()
        os.fsync(file.fileno())
    sync_folder(path.parent)
