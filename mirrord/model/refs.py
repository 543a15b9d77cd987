"""Refs and their changes. Ref names are bytes; object ids are hex, as bytes."""

from typing import Literal

from msgspec import Struct

from mirrord.model.codes import Code

Refs = dict[bytes, bytes]
Hash = Literal["sha1", "sha256"]
Action = Literal["create", "forward", "rewind", "delete"]
# private: it lacks git-daemon-export-ok, on a server that gives that file to public repositories.
PublicMark = Literal["public", "private", "unmarked"]

BRANCHES = b"refs/heads/"
TAGS = b"refs/tags/"
# Ends the id of a folder whose file system offers no birth time and no file handle.
BY_INODE_ALONE = "inode"


class Snapshot(Struct, frozen=True):
    """A source's refs at one moment."""

    refs: Refs
    symbolic: frozenset[bytes] = frozenset()
    hide_rules: tuple[bytes, ...] = ()
    default_branch: bytes | None = None
    # What could not be read, and why. A key that ends in "/" stands for all refs below it.
    damage: dict[bytes, str] = {}
    has_packed_refs: bool = False
    # How often that file has been seen to vanish.
    packed_refs_losses: int = 0
    hash: Hash = "sha1"
    # The id of the folder that was read.
    folder: str = ""
    mark: PublicMark = "unmarked"


class Update(Struct, frozen=True):
    """One ref's change on the target. None stands for "no such ref"."""

    name: bytes
    old: bytes | None
    new: bytes | None


class Step(Struct, frozen=True):
    """A difference between source and target, and what the planner decided about it."""

    update: Update
    action: Action
    # rescue: save the old value first. wait: a deletion must make room first.
    # hold: needs approval. leave: stays behind. ignore: stays, and nothing is wrong.
    verdict: Literal["send", "rescue", "wait", "hold", "leave", "ignore"] = "send"
    reason: str = ""
    code: Code = Code.NONE

    @property
    def drops(self) -> bool:
        return self.action in ("rewind", "delete")
