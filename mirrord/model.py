"""The values that every layer shares. Ref names are bytes; object ids are hex, as bytes."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, TypeVar

from msgspec import Struct

K = TypeVar("K")
V = TypeVar("V")

Refs = dict[bytes, bytes]
Divergent = Literal["rescue", "keep", "overwrite"]
KeyType = Literal["ed25519", "rsa"]
Hash = Literal["sha1", "sha256"]
Action = Literal["create", "forward", "rewind", "delete"]
Result = Literal["synced", "partial", "held", "error"]
# private: it lacks git-daemon-export-ok, on a server that gives that file to public repositories.
PublicMark = Literal["public", "private", "unmarked"]

BRANCHES = b"refs/heads/"
TAGS = b"refs/tags/"
# Ends the id of a folder whose file system offers no birth time and no file handle.
BY_INODE_ALONE = "inode"


class Problem(Struct, frozen=True):
    code: str
    message: str
    hint: str = ""


class Options(Struct, frozen=True):
    """Which refs a mirror covers, and what it does about other people's work on the target."""

    only: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    divergent: Divergent = "rescue"
    lfs: bool = True
    # The target may be public, whatever the source's mark.
    publish: bool = False
    # Of a rule: only for repositories that are marked public.
    public_only: bool = False


class Rule(Struct, frozen=True):
    """Gives a mirror to each matching repository under `root`."""

    name: str
    root: bytes
    url: str
    match: tuple[str, ...] = ("**",)
    skip: tuple[str, ...] = ()
    credential: str | None = None
    # With these two, `credential` is the rule's own, and follows the file.
    username: str | None = None
    token_file: bytes | None = None
    key_type: KeyType | None = None
    host_key: str | None = None
    options: Options = Options()


class Credential(Struct, frozen=True):
    """One secret for many mirrors. Each of them holds a copy, sealed for its own host."""

    name: str
    auth: Literal["token", "ssh"]
    username: str
    sealed_secret: str
    public_key: str | None


class Repository(Struct, frozen=True):
    id: int
    path: bytes
    owner: int
    inode: int


class Mirror(Struct, frozen=True):
    id: int
    repo: Repository
    url: str
    auth: Literal["token", "ssh"]
    username: str
    sealed_secret: str
    public_key: str | None
    host_key: str | None
    enabled: bool
    credential_worked: bool
    options: Options
    # The named credential that its secret came from.
    credential: str | None = None
    rule: str | None = None
    # Set while its rule no longer yields it: whether it was enabled before.
    retired: bool | None = None
    # The path that its repository had before it last moved.
    moved_from: bytes | None = None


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


class Body(Struct, frozen=True):
    """Bytes to send, of any size."""

    start: bytes
    # Gives the next piece, and nothing at the end. None when `start` is all.
    more: Callable[[], Awaitable[bytes]] | None = None
    # Of a body with `more`, where that is known beforehand.
    length: int | None = None


class Pointer(Struct, frozen=True):
    """Names a Git LFS object."""

    oid: str
    size: int


class Progress(Struct):
    """Of the push under way."""

    phase: Literal["comparing", "pacing", "packing", "sending", "lfs"] = "comparing"
    objects: int = 0
    objects_sent: int = 0
    bytes_sent: int = 0
    bytes_per_second: int = 0


class Step(Struct, frozen=True):
    """A difference between source and target, and what the planner decided about it."""

    update: Update
    action: Action
    # rescue: save the old value first. wait: a deletion must make room first.
    # hold: needs approval. leave: stays behind. ignore: stays, and nothing is wrong.
    verdict: Literal["send", "rescue", "wait", "hold", "leave", "ignore"] = "send"
    reason: str = ""
    code: str = ""

    @property
    def drops(self) -> bool:
        return self.action in ("rewind", "delete")


class Hold(Struct, frozen=True):
    code: str
    # (code, ref) for each sign of loss. The hold lasts while any of these refs is to be dropped.
    causes: frozenset[tuple[str, bytes]]
    steps: tuple[Step, ...] = ()
    # Of a hold on everything: the other such holds that apply, and the source's folder.
    also: tuple[str, ...] = ()
    folder: str | None = None

    @property
    def codes(self) -> tuple[str, ...]:
        return self.code, *self.also


class Approval(Struct, frozen=True):
    updates: dict[bytes, Update]
    # The signs of loss that were known when it was given.
    causes: frozenset[tuple[str, bytes]]
    first_contact: bool
    not_to_rescue: frozenset[bytes]


class Rejection(Struct, frozen=True):
    update: Update
    code: str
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
    faults: dict[str, tuple[str, str]] = {}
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
        self.notes = entry.notes or self.notes


def _merge(table: dict[K, V], changes: Mapping[K, V | None]) -> None:
    for key, value in changes.items():
        table.pop(key, None)
        if value is not None:
            table[key] = value


class Behind(Struct, frozen=True):
    ref: str
    reason: str


class Change(Struct, frozen=True):
    ref: str
    old: str | None
    new: str | None


class Coverage(Struct, frozen=True):
    """How much of the source a finished comparison found on the target."""

    mirrored: int = 0
    left_out: int = 0
    # Mirrored once, out of scope now, and still on the target.
    stranded: int = 0
    behind: int = 0
    rescued: int = 0


class Outcome(Struct, frozen=True):
    result: Result
    problem: Problem | None = None
    behind: tuple[Behind, ...] = ()
    changes: tuple[Change, ...] = ()
    # None when the attempt ended before it could compare.
    coverage: Coverage | None = None
    bytes_sent: int = 0
    retry_after: float = 0
    credential_refused: bool = False
    # Seconds until a retry that is due for its own reasons. This attempt then counts as none.
    retest_in: float | None = None
    # Part of a large transfer arrived, and need not be sent again.
    progressed: bool = False
    # Rises with each rescue, as text: the time of the newest, and how many have that time.
    rescue_mark: str | None = None
    # Seconds until the target is to be read again, since the fate of a push is open.
    reread_in: float | None = None
    # Such a rereading has changed nothing, so the outcome before it stands.
    nothing_new: bool = False
