"""Walks the history that a target lacks. `revisions` are rev-list's input.

git's output is taken a line at a time, so memory does not grow with the number of objects.
"""

from collections.abc import Collection, Set

from msgspec import Struct

from mirrord.gitwire.push import MAX_COMMANDS
from mirrord.repo.git.object_commands import ObjectCommands, lines

_PARENTS_FIRST = ("rev-list", "--stdin", "--topo-order", "--reverse", "--parents")


class Chunk(Struct):
    """Commits whose parents are all in this stretch, an earlier one, or on the target."""

    # Those with no child in it. So it can end anywhere, also on each side of a merge.
    tips: set[bytes] = set()
    commits: int = 0
    # What its objects take on the source's disk, which is about what a pack of them takes.
    size: int = 0


async def divide(git: ObjectCommands, revisions: bytes, budget: int) -> list[Chunk]:
    listing = [*_PARENTS_FIRST, "--objects", "--in-commit-order", "--no-object-names"]
    shape = "--batch-check=%(objectsize:disk) %(objecttype) %(objectname) %(rest)"
    divider = _Divider(budget)
    async with (
        git.run(listing, revisions) as names,
        git.run(["cat-file", "--buffer", shape], names) as sizes,
    ):
        await sizes.each_line(divider.take)
    return divider.finish()


async def containing(
    git: ObjectCommands, revisions: bytes, wants: Set[bytes], commits: Collection[bytes]
) -> dict[bytes, bytes]:
    brings: dict[bytes, bytes] = {}

    def take(line: bytes) -> None:
        commit, *parents = line.split()
        first = next(filter(None, map(brings.get, parents)), None)
        if first or commit in commits:
            brings[commit] = first or commit

    async with git.run(_PARENTS_FIRST, revisions) as walk:
        await walk.each_line(take)
    peeling = ["cat-file", "--buffer", "--batch-check=%(objectname)"]
    async with git.run(peeling, lines(want + b"^{}" for want in wants)) as answers:
        peeled = zip(wants, (await answers.read_all()).splitlines(), strict=False)
    return {want: brings[commit] for want, commit in peeled if commit in brings}


async def among(git: ObjectCommands, revisions: bytes, commits: Set[bytes]) -> set[bytes]:
    found: set[bytes] = set()
    async with git.run(["rev-list", "--stdin"], revisions) as walk:
        await walk.each_line(lambda commit: found.add(commit) if commit in commits else None)
    return found


class _Divider:
    """Takes the commits parents first, each followed by the objects that it brings."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._chunks = [Chunk()]
        self._commit: list[bytes] = []
        self._size = 0

    def take(self, line: bytes) -> None:
        """`line` is an object's size, type and id, and a commit's parents."""
        size, kind, *ids = line.split()
        if kind == b"missing":
            return  # packing will tell
        if kind == b"commit":
            self._place_commit()
            self._commit = ids
        self._size += int(size)

    def finish(self) -> list[Chunk]:
        self._place_commit()
        return self._chunks

    def _place_commit(self) -> None:
        last = self._chunks[-1]
        if last.commits and (
            last.size + self._size > self._budget or len(last.tips) == MAX_COMMANDS
        ):
            self._chunks.append(last := Chunk())
        last.size += self._size
        if self._commit:
            last.tips.difference_update(self._commit[1:])
            last.tips.add(self._commit[0])
            last.commits += 1
        self._size = 0
