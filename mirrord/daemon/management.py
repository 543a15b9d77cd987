"""Adding, changing and removing mirrors. A mirror is changed only while no attempt runs on it."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog
import trio
from msgspec.structs import replace

from mirrord.control.messages import Choices
from mirrord.daemon import access
from mirrord.daemon.access import Peer
from mirrord.daemon.choices import draft
from mirrord.daemon.links import Links
from mirrord.daemon.scheduler import Scheduler
from mirrord.daemon.watcher import Watcher
from mirrord.errors import Failure, NotFound
from mirrord.model import Mirror, Repository
from mirrord.policy.url import parse_url
from mirrord.repo import disk
from mirrord.repo.locate import find_git_dir, inode_of, rightful_owner
from mirrord.repo.source import OWNER_CHANGED, Source
from mirrord.store import mirrors
from mirrord.store.database import Database
from mirrord.text import readable, without_credentials
from mirrord.transport.dialer import Dialer
from mirrord.vault import Vault

log = structlog.get_logger()


class Management:
    def __init__(
        self,
        db: Database,
        vault: Vault,
        dialer: Dialer,
        scheduler: Scheduler,
        watcher: Watcher,
        links: Links,
    ) -> None:
        self._db = db
        self._vault = vault
        self._dialer = dialer
        self._scheduler = scheduler
        self._watcher = watcher
        self._links = links

    async def add(self, peer: Peer, path: bytes, choices: Choices) -> int:
        await self._dialer.check(parse_url(choices.url or ""))
        found = await disk.on_own_thread(lambda: _find(peer, path))
        checked = await trio.to_thread.run_sync(draft, choices, None)
        await Source(found).read()
        await trio.to_thread.run_sync(self._check_key, await self._db.run(mirrors.load_all, 100))

        def build(mirror_id: int, repo: Repository) -> Mirror:
            if rightful_owner(repo) != found.owner:
                raise Failure(
                    OWNER_CHANGED,
                    "this path still has mirrors from when another user owned it",
                    "An administrator must remove them, or confirm them with `mirrorctl enable`.",
                )
            return checked.build(mirror_id, repo, self._vault, None)

        mirror = await self._db.run(mirrors.add, found, build, self._scheduler.clock())
        self._watcher.track(mirror.repo)
        self._scheduler.wake([mirror.id], thorough=True)
        log.info(
            "mirror_added",
            mirror=mirror.id,
            repo=readable(found.path),
            url=mirror.url,
            uid=peer.uid,
        )
        return mirror.id

    async def change(self, peer: Peer, mirror_id: int, choices: Choices) -> None:
        # Checked first, so that a mistake does not cost a running attempt its progress.
        before = await access.fetch(self._db, peer, mirror_id)
        if choices.url is not None:
            await self._dialer.check(parse_url(choices.url))
        checked = await trio.to_thread.run_sync(draft, choices, before)
        async with self.holding(peer, mirror_id) as old:
            if old != before:
                checked = await trio.to_thread.run_sync(draft, choices, old)
            new = await trio.to_thread.run_sync(checked.build, old.id, old.repo, self._vault, old)
            now = self._scheduler.clock()
            await self._db.run(mirrors.update, new, now, new_target=new.url != old.url)
        await self._db.wipe_removed_secrets(new=new.sealed_secret != old.sealed_secret)
        log.info("mirror_changed", mirror=mirror_id, url=new.url, uid=peer.uid)

    async def enable(self, peer: Peer, mirror_id: int, enabled: bool) -> None:
        async with self.holding(peer, mirror_id) as mirror:
            if enabled and peer.is_admin:
                await self._confirm_owner(mirror.repo)
            changed, now = replace(mirror, enabled=enabled), self._scheduler.clock()
            await self._db.run(mirrors.update, changed, now, new_target=False)
        log.info("mirror_enabled" if enabled else "mirror_disabled", mirror=mirror_id, uid=peer.uid)

    async def remove(self, peer: Peer, mirror_id: int) -> None:
        async with self.holding(peer, mirror_id) as mirror:
            if await self._db.run(mirrors.remove, mirror):
                self._watcher.forget(mirror.repo)
        await self._db.wipe_removed_secrets(new=True)
        log.info("mirror_removed", mirror=mirror_id, url=mirror.url, uid=peer.uid)

    @asynccontextmanager
    async def holding(self, peer: Peer, mirror_id: int) -> AsyncIterator[Mirror]:
        """Stop the mirror's attempt and drop its kept connection, for the length of the block."""
        await access.select(self._db, peer, mirror_id)
        async with self._scheduler.paused(mirror_id):
            await self._links.drop(mirror_id)
            yield await access.fetch(self._db, peer, mirror_id)

    def _check_key(self, others: list[Mirror]) -> None:
        """Under a wrong key, the new secret would be lost as soon as the right one is back."""
        for other in others:
            try:
                self._vault.credential_of(other)
                return
            except Failure as failure:
                if failure.problem.code != "wrong_secret_key":
                    raise
        if others:
            raise Failure(
                "wrong_secret_key",
                "the secret key is not the one that the other mirrors were added with",
                "Put that one back. If it is lost, first give a mirror a new credential with "
                "`mirrorctl set`, or remove them all.",
            )

    async def _confirm_owner(self, repo: Repository) -> None:
        try:
            status = await disk.on_own_thread(lambda: os.stat(repo.path))
        except OSError:
            return
        if status.st_uid != repo.owner:
            await self._watcher.accept_owner(
                self._watcher.track(repo), status.st_uid, inode_of(status)
            )
            self._watcher.notify(repo.path)


def _find(peer: Peer, path: bytes) -> Repository:
    try:
        if os.path.isabs(path) and (git_dir := find_git_dir(path)):
            status = os.stat(git_dir)
            if peer.is_admin or status.st_uid == peer.uid:
                return Repository(0, git_dir, status.st_uid, inode_of(status))
    except (OSError, ValueError):
        pass  # the same answer as for any other path that is not the peer's repository
    raise NotFound(
        "not_found",
        f"the repository {without_credentials(readable(path))} was not found",
        "It must be a git repository that you own, and that the daemon's user may read.",
    )
