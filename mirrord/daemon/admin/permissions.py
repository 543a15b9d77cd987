"""Decides what a client may do, by its user and groups as the kernel reports them."""

import os
import socket
import struct
from collections.abc import Mapping

import trio
from msgspec import Struct

from mirrord.control.messages import OfRule, Selection
from mirrord.errors import Failure, NotFound
from mirrord.model.codes import Code
from mirrord.model.journal import Journal
from mirrord.model.mirror import Mirror, Repository
from mirrord.repo import blocking, progress
from mirrord.repo.identity import Found, identify_directory
from mirrord.repo.locate import find_git_dir, is_trusted, rightful_owner
from mirrord.store import mirrors
from mirrord.store.database import Connection, Database
from mirrord.text import readable, without_credentials

_SO_PEERGROUPS = 59
# The most that Python's getsockopt will fetch: 256 groups.
_GROUPS_BYTES = 1024


class Peer(Struct, frozen=True):
    uid: int
    is_admin: bool


def identify(stream: trio.SocketStream, admin_gid: int | None) -> Peer:
    credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, uid, gid = struct.unpack("iII", credentials)
    in_admin_group = admin_gid is not None and (gid == admin_gid or admin_gid in _groups(stream))
    return Peer(uid, is_trusted(uid) or in_admin_group)


def _groups(stream: trio.SocketStream) -> list[int]:
    try:
        packed = stream.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _GROUPS_BYTES)
    except OSError:
        return []
    return [gid for (gid,) in struct.iter_unpack("I", packed)]


async def managed(db: Database, peer: Peer, selection: Selection) -> list[int]:
    """The chosen mirrors that the peer manages, if there are any."""
    return await _managed_among(peer, await db.run(mirrors.select, selection))


async def _managed_among(peer: Peer, found: Mapping[int, Repository]) -> list[int]:
    def owned() -> list[int]:
        maybe = {i: r for i, r in found.items() if r.owner == peer.uid or is_trusted(r.owner)}
        return [i for i, repo in progress.each(maybe.items()) if rightful_owner(repo) == peer.uid]

    return list(found) if peer.is_admin else await blocking.on_own_thread(owned)


async def select(db: Database, peer: Peer, selection: Selection) -> list[int]:
    """As `managed`, but raises NotFound for none. Other users' mirrors count as not found."""
    ids = await managed(db, peer, selection)
    if not ids and selection is not None:
        raise not_found(selection)
    return ids


async def fetch(db: Database, peer: Peer, mirror_id: int) -> Mirror:
    mirror = await db.run(mirrors.get, mirror_id)
    if mirror and await _managed_among(peer, {mirror_id: mirror.repo}):
        return mirror
    raise not_found(mirror_id)


def require_admin(peer: Peer, to: str) -> None:
    if not peer.is_admin:
        hint = "Those are root, the daemon's user and the members of admin_group."
        raise Failure(Code.NOT_ALLOWED, f"only an administrator may {to}", hint)


def load_to_change(db: Connection, peer: Peer, mirror_id: int) -> Mirror:
    """Load a mirror inside the transaction that changes it. Call `select` before this."""
    if (mirror := mirrors.get(db, mirror_id)) is None:
        raise not_found(mirror_id)
    if not may_manage(peer, mirror):
        require_admin(peer, "change a mirror that has a named credential or comes from a rule")
    return mirror


def may_manage(peer: Peer, mirror: Mirror) -> bool:
    """Whether a peer who may see a mirror may also change it, and read its target.

    A source's owner could otherwise use an administrator's credential on someone else's target.
    """
    return peer.is_admin or not (mirror.credential or mirror.rule or mirror.options.api_credential)


def require_manager(peer: Peer, mirror: Mirror) -> None:
    if not may_manage(peer, mirror):
        require_admin(peer, "read a target through a named credential or a rule")


def may_see(peer: Peer, journal: Journal) -> bool:
    return peer.is_admin or peer.uid == journal.traits.owner


async def find_own(peer: Peer, path: bytes) -> Found:
    """The repository at a path. Another user's repository counts as not found."""

    def find() -> Found | None:
        git_dir = find_git_dir(path) if os.path.isabs(path) and b"\0" not in path else None
        return identify_directory(git_dir) if git_dir else None

    found = await blocking.on_own_thread(find)
    if found and (peer.is_admin or found.repo.owner == peer.uid):
        return found
    raise NotFound(
        Code.NOT_FOUND,
        f"the repository {without_credentials(readable(path))} was not found",
        "It must be a git repository that you own, and that the daemon's user may read.",
    )


def other_owners_mirrors() -> Failure:
    return Failure(
        Code.SOURCE_OWNER_CHANGED,
        "this path still has mirrors from when another user owned it",
        "An administrator must remove them, or confirm them with `mirrorctl enable`.",
    )


def not_found(selection: int | bytes | OfRule) -> NotFound:
    if isinstance(selection, OfRule):
        cause = f"no mirror follows a rule called {readable(selection.rule)}"
        return NotFound(Code.NOT_FOUND, cause, "`mirrorctl rules` lists the rules.")
    what = (
        f"mirror {selection}"
        if isinstance(selection, int)
        else f"a mirror of {readable(selection)}"
    )
    return NotFound(
        Code.NOT_FOUND, f"{what} was not found", "`mirrorctl status` lists your mirrors."
    )
