"""Cuts a history into chunks that each fit a budget of bytes."""

from collections.abc import Sequence

from msgspec import Struct


class Chunk(Struct):
    """Commits whose parents are all in this chunk, in an earlier chunk, or on the target."""

    # The commits with no child in the chunk. There can be several, so a chunk can end on both
    # sides of a merge.
    tips: set[bytes] = set()
    commits: int = 0
    # The size of its objects on the source's disk. A pack of them is about as large.
    size: int = 0


class Chunker:
    """Takes commits, parents first. Only a chunk of a single commit is ever over the budget."""

    def __init__(self, budget: int, max_tips: int) -> None:
        self.chunks = [Chunk()]
        self._budget = budget
        self._max_tips = max_tips

    def add(self, commit: bytes, parents: Sequence[bytes], size: int) -> None:
        """Add a commit. `size` includes the objects that the commit is the first to need."""
        last = self.chunks[-1]
        is_full = last.size + size > self._budget or len(last.tips) == self._max_tips
        if last.commits and is_full:
            last = Chunk()
            self.chunks.append(last)
        last.tips.difference_update(parents)
        last.tips.add(commit)
        last.commits += 1
        last.size += size
