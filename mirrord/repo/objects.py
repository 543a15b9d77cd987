"""A source's objects: which exist, which descend from which, and packs of them.

git is pointed at the objects from an empty repository of the daemon's own. So it never sees the
source's config, which can name commands to run, nor its replace refs and grafts, which would make
a rewind look like a fast-forward. Objects of another user are parsed only by a confined git,
never in the process that holds the secrets.
"""

import os
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TypeVar

import trio

from mirrord.errors import SourceDamaged
from mirrord.gitwire.pack import encode_pack
from mirrord.model import Body, Repository
from mirrord.repo import confinement
from mirrord.repo.locate import is_trusted
from mirrord.repo.nearby import Nearby, TooFar
from mirrord.repo.process import Git, start_git
from mirrord.text import quote

T = TypeVar("T")


def prepare_scratch(state_dir: Path) -> Path:
    scratch = state_dir / "empty.git"
    for folder in ("refs", "objects"):
        (scratch / folder).mkdir(parents=True, exist_ok=True)
    head = scratch / "HEAD"
    if not head.exists() or not head.read_bytes():
        head.write_text("ref: refs/heads/unused\n")
    return scratch


@contextmanager
def open_objects(repo: Repository, scratch: Path, patience: float) -> Iterator["Objects"]:
    with ExitStack() as closing:
        yield Objects(repo, scratch, patience, closing)


class Objects:
    def __init__(
        self, repo: Repository, scratch: Path, patience: float, closing: ExitStack
    ) -> None:
        self._repo = repo
        self._folder = repo.path + b"/objects"
        self._scratch = scratch
        self._patience = patience
        self._closing = closing
        self._nearby: Nearby | None = None
        self._confined_to: list[int] | None = None
        self._kinds: dict[bytes, bytes | None] = {}

    async def present(self, ids: Collection[bytes]) -> set[bytes]:
        if not ids:
            return set()
        found = await self._in_process(lambda nearby: nearby.present(ids))
        return found if found is not None else set(await self._kinds_of(ids))

    async def descends(self, ancestor: bytes, descendant: bytes) -> bool:
        """Both must be present. Raises SourceDamaged if the history between cannot be read."""
        answer = await self._in_process(lambda nearby: nearby.descends(ancestor, descendant))
        if answer is not None:
            return answer
        if set((await self._kinds_of([ancestor, descendant])).values()) != {b"commit"}:
            return False
        async with self._git(["merge-base", "--is-ancestor", ancestor, descendant]) as git:
            await git.read_all()
            status = await git.status()
        # Some versions answer "no" when they meet a missing commit, and only complain.
        if status != 0 and (status != 1 or git.complaints):
            raise await self._damage(git)
        return status == 0

    @asynccontextmanager
    async def pack(
        self, wants: Collection[bytes], haves: Collection[bytes], offered: frozenset[bytes]
    ) -> AsyncIterator[Body]:
        """Ready once git has begun to write, so that no target waits while it counts."""
        wants = [want for want in wants if want not in haves]
        whole = await self._in_process(lambda n: n.pack(wants, haves)) if wants else encode_pack([])
        if whole is not None:
            yield Body(whole)
            return
        revisions = [*wants, *(b"^" + have for have in await self._kinds_of(haves))]
        # --progress shows that git is alive, and ends it by SIGPIPE if the daemon is killed.
        args = ["pack-objects", "--revs", "--stdout", "--progress"]
        args += ["--delta-base-offset"] if b"ofs-delta" in offered else []
        args += [] if b"no-thin" in offered else ["--thin"]
        async with self._git(args, b"\n".join(revisions) + b"\n") as git:

            async def more() -> bytes:
                piece = await git.read()
                if not piece and await git.status() != 0:
                    raise await self._damage(git)
                return piece

            yield Body(await more(), more)

    async def _kinds_of(self, ids: Collection[bytes]) -> dict[bytes, bytes]:
        """The types of those that exist."""
        if unknown := [object_id for object_id in ids if object_id not in self._kinds]:
            args = ["cat-file", "--buffer", "--batch-check=%(objectname) %(objecttype)"]
            async with self._git(args, b"\n".join(unknown) + b"\n") as git:
                lines = (await git.read_all()).splitlines()
                if await git.status() != 0:
                    raise await self._damage(git)
            for object_id, line in zip(unknown, lines, strict=True):
                kind = line.rpartition(b" ")[2]
                self._kinds[object_id] = None if kind == b"missing" else kind
        return {object_id: found for object_id in ids if (found := self._kinds[object_id])}

    async def _in_process(self, ask: Callable[[Nearby], T]) -> T | None:
        def run() -> T | None:
            try:
                self._nearby = self._nearby or Nearby(self._folder)
                return ask(self._nearby)
            except TooFar:
                return None

        return await trio.to_thread.run_sync(run) if is_trusted(self._repo.owner) else None

    @asynccontextmanager
    async def _git(self, args: Sequence[str | bytes], stdin: bytes = b"") -> AsyncIterator[Git]:
        if not is_trusted(self._repo.owner) and self._confined_to is None:
            self._confined_to = await trio.to_thread.run_sync(self._open_own_folders)
        env = {
            "GIT_DIR": str(self._scratch),
            "GIT_OBJECT_DIRECTORY": os.fsdecode(self._folder),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        async with start_git(
            args, env, patience=self._patience, stdin=stdin, confined_to=self._confined_to
        ) as git:
            yield git

    def _open_own_folders(self) -> list[int]:
        scratch = os.open(self._scratch, os.O_PATH)
        self._closing.callback(os.close, scratch)
        stores = confinement.open_object_stores(self._folder, self._repo.owner, self._closing)
        return [scratch, *stores]

    async def _damage(self, git: Git) -> SourceDamaged:
        if await trio.Path(os.fsdecode(self._repo.path), "shallow").exists():
            return SourceDamaged("the source is a shallow clone; run `git fetch --unshallow` in it")
        lines = git.complaints.replace(b"\r", b"\n").split(b"\n")
        said = quote(b"\n".join(line for line in lines if line.startswith((b"error", b"fatal"))))
        return SourceDamaged(f"git cannot read the source's objects: {said or 'it was killed'}")
