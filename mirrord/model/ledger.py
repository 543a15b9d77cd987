"""What mirrord remembers about each target.

`Notes` and all that it holds is stored as msgpack, so the names of its fields never change.
"""

from collections.abc import Mapping
from typing import Literal, TypeVar

from msgspec import Struct

from mirrord.model.codes import Code, Fault
from mirrord.model.refs import Refs, Step, Update

K = TypeVar("K")
V = TypeVar("V")

# Signs of loss, each as a hold's code and the name of a ref that would be dropped.
Causes = frozenset[tuple[Code, bytes]]


class Hold(Struct, frozen=True):
    code: Code
    # (code, ref) for each sign of loss. The hold lasts while any of these refs is to be dropped.
    causes: Causes
    steps: tuple[Step, ...] = ()
    # Of a hold on everything: the other such holds that apply, and the source's folder.
    also: tuple[Code, ...] = ()
    folder: str | None = None

    @property
    def codes(self) -> tuple[Code, ...]:
        return self.code, *self.also


class Approval(Struct, frozen=True):
    updates: dict[bytes, Update]
    # The signs of loss that were known when it was given.
    causes: Causes
    first_contact: bool
    not_to_rescue: frozenset[bytes]


class Rejection(Struct, frozen=True):
    update: Update
    code: Code
    reason: str
    at: float
    # False when the ref only shared a push with whichever one the target objected to.
    singled_out: bool = True
    # It took a large upload to find out, so pushes on top of it wait for the retry too.
    costly: bool = False


class OversizedCommit(Struct, frozen=True):
    """Why the target will not take a commit, which was costly to find out."""

    reason: str
    at: float


class LfsCheck(Struct, frozen=True):
    """Every LFS object under the confirmed refs is on the target, unless `faults` has some."""

    # When all of history was last gone through.
    at: float
    in_use: bool = False
    # The code and the reason, by oid. Only the first few hundred are kept.
    faults: dict[str, Fault] = {}
    # When each of those was turned down after a costly upload.
    refused_at: dict[str, float] = {}
    # Confirmed tips that were out of scope then, and so were not gone through.
    skipped: frozenset[bytes] = frozenset()


class Visibility(Struct, frozen=True):
    """What is known about who can read a mirror's source and its target."""

    # None: it cannot be told, or has not been asked yet.
    target_public: bool | None = None
    # The time of the last audit, and the source's mark, when the target was last asked.
    asked_for: tuple[float, str] | None = None
    was_marked: bool = False
    by_rule: bool = False
    # A person has let this source go to a public target.
    approved: bool = False
    # It synced under a release that did not ask the target.
    synced_unchecked: bool = False


class OpenUpdate(Struct, frozen=True, gc=False):
    """An update that was sent, and that no reading of the target has shown yet."""

    # When its push ended; None while it is being sent.
    ended_at: float | None
    acknowledged: bool = False
    # An earlier push of the same update got no answer.
    repeated: bool = False


class Notes(Struct, frozen=True):
    """What the safety rules remember about one target. Stored, so fields are only ever added."""

    contacted: bool = False
    packed_refs_losses: int = 0
    hold: Hold | None = None
    approval: Approval | None = None
    refusals: dict[bytes, Rejection] = {}
    dropped_at: dict[bytes, float] = {}
    # The target's capabilities, if the confirmed refs can stand in for a reading of it.
    capabilities: frozenset[bytes] | None = None
    # The size that pushes keep under since the target refused a larger one, and until when.
    push_limit: tuple[int, float] | None = None
    obstacles: dict[bytes, OversizedCommit] = {}
    # The folder of this mirror's temporary refs, once it has made any.
    step_prefix: bytes | None = None
    lfs: LfsCheck | None = None
    # The id of the source's folder. None: the first that shares history with the ledger.
    folder: str | None = None
    visibility: Visibility | None = None
    # Symbolic refs that were found by their behaviour, each with the ref behind it.
    symrefs: dict[bytes, bytes] = {}


class Entry(Struct, frozen=True):
    """A change to a Ledger. A value of None removes its key."""

    confirmed: dict[bytes, bytes | None] = {}
    sent: dict[tuple[bytes, bytes], float | None] = {}
    former: dict[tuple[bytes, bytes], float | None] = {}
    notes: Notes | None = None
    open: dict[Update, OpenUpdate | None] = {}
    possible_symrefs: dict[bytes, Literal[True] | None] = {}
    # The target had been filled, and was found empty.
    emptied: bool = False
    pushed_at: float | None = None


class Ledger(Struct):
    """Tells mirrord's own work on a target from anyone else's."""

    # Values seen on the target that mirrord wrote, or that equalled the source's.
    confirmed: Refs = {}
    # (name, id) recorded before a push and not seen on the target since, with the time.
    sent: dict[tuple[bytes, bytes], float] = {}
    # (name, id) that were confirmed and have been replaced since, with the time, oldest first.
    former: dict[tuple[bytes, bytes], float] = {}
    notes: Notes = Notes()
    open: dict[Update, OpenUpdate] = {}
    # Confirmed refs that mirrord did not create, and that have always shared another ref's id.
    possible_symrefs: dict[bytes, Literal[True]] = {}
    # When the target last acknowledged a push.
    pushed_at: float = 0

    def is_ordinary(self, name: bytes) -> bool:
        """Whether the ref is known not to have been symbolic when it was confirmed."""
        return name in self.confirmed and name not in self.possible_symrefs

    def owns(self, name: bytes, value: bytes | None) -> bool:
        return value is not None and (
            self.confirmed.get(name) == value
            or (name, value) in self.sent
            or (name, value) in self.former
        )

    def apply(self, entry: Entry) -> None:
        _merge(self.confirmed, entry.confirmed)
        _merge(self.sent, entry.sent)
        _merge(self.former, entry.former)
        _merge(self.open, entry.open)
        _merge(self.possible_symrefs, entry.possible_symrefs)
        self.pushed_at = entry.pushed_at or self.pushed_at
        self.notes = entry.notes or self.notes


def _merge(table: dict[K, V], changes: Mapping[K, V | None]) -> None:
    for key, value in changes.items():
        table.pop(key, None)
        if value is not None:
            table[key] = value
