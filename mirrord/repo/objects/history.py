"""Walks the history that a target lacks. `revisions` is always the input for `git rev-list`.

git's output is read a line at a time, so memory does not grow with the number of objects.
"""

from collections.abc import Collection, Set

from mirrord.gitwire.push import MAX_COMMANDS
from mirrord.policy.push.chunk import Chunk, Chunker
from mirrord.repo.git.object_commands import ObjectCommands, lines

_PARENTS_FIRST = ("rev-list", "--stdin", "--topo-order", "--reverse", "--parents")


async def divide(git: ObjectCommands, revisions: bytes, budget: int) -> list[Chunk]:
    """Cut the history into chunks of at most `budget` bytes, oldest first."""
    chunker = Chunker(budget, MAX_COMMANDS)
    # git lists each commit, then the objects that the commit is the first to need. These two
    # describe the commit being listed: its id followed by its parents, and its size so far.
    commit: list[bytes] = []
    size = 0

    def take(line: bytes) -> None:
        nonlocal commit, size
        object_size, kind, *ids = line.split()
        if kind == b"missing":
            return  # packing reports the damage
        if kind == b"commit":
            if commit:
                chunker.add(commit[0], commit[1:], size)
                size = 0
            commit = ids
        size += int(object_size)

    listing = [*_PARENTS_FIRST, "--objects", "--in-commit-order", "--no-object-names"]
    shape = "--batch-check=%(objectsize:disk) %(objecttype) %(objectname) %(rest)"
    async with (
        git.run(listing, revisions) as names,
        git.run(["cat-file", "--buffer", shape], names) as sizes,
    ):
        await sizes.each_line(take)
    if not commit:
        return [Chunk(size=size)]
    chunker.add(commit[0], commit[1:], size)
    return chunker.chunks


async def containing(
    git: ObjectCommands, revisions: bytes, wants: Set[bytes], commits: Collection[bytes]
) -> dict[bytes, bytes]:
    """Map each of `wants` whose history has one of `commits` to the first such commit."""
    brings: dict[bytes, bytes] = {}

    def take(line: bytes) -> None:
        commit, *parents = line.split()
        inherited = next((brings[parent] for parent in parents if parent in brings), None)
        if inherited or commit in commits:
            brings[commit] = inherited or commit

    async with git.run(_PARENTS_FIRST, revisions) as walk:
        await walk.each_line(take)
    peeling = ["cat-file", "--buffer", "--batch-check=%(objectname)"]
    async with git.run(peeling, lines(want + b"^{}" for want in wants)) as answers:
        peeled = zip(wants, (await answers.read_all()).splitlines(), strict=False)
    return {want: brings[commit] for want, commit in peeled if commit in brings}


async def among(git: ObjectCommands, revisions: bytes, commits: Set[bytes]) -> set[bytes]:
    """Return those of `commits` that are in the history."""
    found: set[bytes] = set()

    def take(commit: bytes) -> None:
        if commit in commits:
            found.add(commit)

    async with git.run(["rev-list", "--stdin"], revisions) as walk:
        await walk.each_line(take)
    return found
