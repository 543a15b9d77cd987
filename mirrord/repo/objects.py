"""A source's objects: which exist, which descend from which, and packs of them.

git is pointed at the objects from an empty repository of the daemon's own. So it never sees the
source's config, which can name commands to run, nor its replace refs and grafts, which would make
a rewind look like a fast-forward. Objects of another user are parsed only by a confined git,
never in the process that holds the secrets.
"""

import os
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence, Set
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from pathlib import Path
from typing import TypeVar

import trio

from mirrord.errors import SourceDamaged
from mirrord.gitwire.pack import encode_pack
from mirrord.model import Body, Progress, Repository
from mirrord.repo import confinement
from mirrord.repo.locate import is_trusted
from mirrord.repo.nearby import Nearby, TooFar
from mirrord.repo.packs import Maker, Packs
from mirrord.repo.process import Git, start_git
from mirrord.text import quote

T = TypeVar("T")


class Workshop:
    """What all readers of objects share."""

    def __init__(self, state_dir: Path, patience: float) -> None:
        self.patience = patience
        self.packs = Packs(state_dir)
        self.empty_repo = state_dir / "empty.git"
        for folder in ("refs", "objects"):
            (self.empty_repo / folder).mkdir(parents=True, exist_ok=True)
        head = self.empty_repo / "HEAD"
        if not head.exists() or not head.read_bytes():
            head.write_text("ref: refs/heads/unused\n")

    @contextmanager
    def objects(self, repo: Repository, *, shared: bool) -> Iterator["Objects"]:
        """`shared`: other mirrors may ask for the same packs."""
        with ExitStack() as closing:
            yield Objects(repo, self, shared, closing)


class Objects:
    def __init__(
        self, repo: Repository, workshop: Workshop, shared: bool, closing: ExitStack
    ) -> None:
        self._repo = repo
        self._folder = repo.path + b"/objects"
        self._workshop = workshop
        self._shared = shared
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

    def pack(
        self, wants: Set[bytes], haves: Set[bytes], offered: frozenset[bytes], progress: Progress
    ) -> AbstractAsyncContextManager[Body]:
        # --all-progress shows that git is alive, and ends it by SIGPIPE if the daemon is killed.
        args = ["pack-objects", "--revs", "--stdout", "--all-progress"]
        args += ["--delta-base-offset"] if b"ofs-delta" in offered else []
        args += [] if b"no-thin" in offered else ["--thin"]
        needed = sorted(wants - haves)

        async def begin(stack: AsyncExitStack) -> bytes | Git:
            if not needed:
                return encode_pack([])
            if whole := await self._in_process(lambda nearby: nearby.pack(needed, haves)):
                return whole
            revisions = [*needed, *(b"^" + have for have in await self._kinds_of(haves))]
            return await stack.enter_async_context(self._git(args, b"\n".join(revisions) + b"\n"))

        key = (self._repo, *args, *needed, frozenset(haves)) if self._shared else None
        return self._workshop.packs.open(key, Maker(begin, self._damage), progress)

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
            "GIT_DIR": str(self._workshop.empty_repo),
            "GIT_OBJECT_DIRECTORY": os.fsdecode(self._folder),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        async with start_git(
            args, env, patience=self._workshop.patience, stdin=stdin, confined_to=self._confined_to
        ) as git:
            yield git

    def _open_own_folders(self) -> list[int]:
        scratch = os.open(self._workshop.empty_repo, os.O_PATH)
        self._closing.callback(os.close, scratch)
        stores = confinement.open_object_stores(self._folder, self._repo.owner, self._closing)
        return [scratch, *stores]

    async def _damage(self, git: Git) -> SourceDamaged:
        if await trio.Path(os.fsdecode(self._repo.path), "shallow").exists():
            return SourceDamaged("the source is a shallow clone; run `git fetch --unshallow` in it")
        lines = git.complaints.replace(b"\r", b"\n").split(b"\n")
        said = quote(b"\n".join(line for line in lines if line.startswith((b"error", b"fatal"))))
        return SourceDamaged(f"git cannot read the source's objects: {said or 'it was killed'}")
