"""The socket's requests, and the views that answer them.

A request carries paths as bytes. A view carries text that is safe to print.
"""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct, defstruct

from mirrord.model.body import Pointer
from mirrord.model.journal import ChangeAction, SourceTraits
from mirrord.model.mirror import COMMAND_OPTIONS, KeyType, Options
from mirrord.model.outcome import Behind, Change, Coverage, Problem, Progress, Result
from mirrord.model.refs import Action, Refs
from mirrord.model.restore_test import RestoreProgress, Verdict
from mirrord.model.source_files import SourceFiles
from mirrord.model.target_record import TargetRecord


class OfRule(Struct, frozen=True):
    """Selects the mirrors of a rule, including those that it has retired."""

    rule: str


MirrorId = Annotated[int, Meta(ge=0, le=2**63 - 1)]
RepoPath = Annotated[bytes, Meta(max_length=4096)]
RefName = Annotated[bytes, Meta(min_length=1, max_length=4096)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# A repository, by its path or by one of its mirrors.
Source = MirrorId | RepoPath
# A mirror, a repository's mirrors, a rule's, or every mirror that the caller manages.
Selection = MirrorId | RepoPath | OfRule | None
State = Literal["synced", "pending", "running", "retrying", "partial", "held", "failed", "disabled"]

# The fields of `Options` that a command may set. None leaves an option as it is.
if TYPE_CHECKING:  # mypy cannot follow a class that is made at run time
    OptionChanges = Struct
else:
    OptionChanges = defstruct(
        "OptionChanges",
        [(option.name, option.type | None, None) for option in COMMAND_OPTIONS],
        module=__name__,
        frozen=True,
        forbid_unknown_fields=True,
    )


class MirrorChanges(Struct, frozen=True, forbid_unknown_fields=True):
    """What `add` or `set` changes. None leaves a value as it is. `repr` hides the secrets."""

    url: str | None = None
    username: str | None = None
    token: str | None = None
    key_type: KeyType | None = None
    new_key: bool = False
    # Only for a named credential: the content of a private key's file, and its passphrase.
    key_file: bytes | None = None
    passphrase: bytes | None = None
    # One or several keys. An empty string forgets the pinned ones.
    host_key: str | None = None
    credential: str | None = None
    # A certificate and its key, in PEM. An empty string removes them.
    client_cert: str | None = None
    # The age identity itself.
    recovery_key: str | None = None
    # A rule does not go through the socket, and passes its whole `Options` here.
    options: OptionChanges = OptionChanges()

    def __repr__(self) -> str:
        return "MirrorChanges(...)"


class Message(Struct, frozen=True, kw_only=True, tag_field="op", tag=str.lower):
    """The base of all requests. A request's `op` is its class's name in lower case."""

    v: int = 1
    # Asks the daemon to say how far it has got, until it replies.
    with_tallies: bool = False


class Notify(Message, frozen=True):
    """Says that a repository may have changed. This is the only request without a reply."""

    repo: RepoPath
    # Installed hooks do not send this field.
    by_hook: bool = True


class Add(Message, frozen=True):
    repo: RepoPath
    changes: MirrorChanges


class Set(Message, frozen=True):
    mirror: MirrorId
    changes: MirrorChanges


class Enable(Message, frozen=True):
    mirror: MirrorId
    enabled: bool


class EnableMany(Message, frozen=True):
    """Enables or disables a rule, or everything. The result is the mirrors that have changed."""

    selection: OfRule | None
    enabled: bool


class Remove(Message, frozen=True):
    mirror: MirrorId


class Status(Message, frozen=True):
    selection: Selection = None


class Log(Message, frozen=True):
    mirror: MirrorId


class Sync(Message, frozen=True):
    selection: Selection
    wait: bool = False


class Compare(Message, frozen=True):
    selection: Selection


class VerifyRestore(Message, frozen=True):
    """As Compare, with restore tests. The replies are RestoreTestUpdates, and then None."""

    selection: Selection


class Approve(Message, frozen=True):
    """Without `digest`, asks for the held plan. With that plan's digest, approves exactly it."""

    mirror: MirrorId
    digest: str | None = None
    rescue: bool = True


class ApproveMany(Message, frozen=True):
    """Approves plans by their mirrors and digests. The result has the reason for each refusal."""

    plans: list[tuple[MirrorId, str]]
    rescue: bool = True


class HeldPlans(Message, frozen=True):
    """Asks for the held plan of each of a rule's enabled mirrors that has one."""

    selection: OfRule


class SiteHold(Message, frozen=True):
    """Asks what the site-wide hold has stopped. With `end`, ends the hold if it stops nothing."""

    end: bool = False


class Rescued(Message, frozen=True):
    """Lists the rescued refs. With `drop`, also deletes them from the target."""

    mirror: MirrorId
    drop: bool = False


class Move(Message, frozen=True):
    old: RepoPath
    new: RepoPath


class History(Message, frozen=True):
    """Asks for a page of a source's changes, newest first."""

    source: Source
    ref: RefName | None = None
    # In seconds since the epoch.
    since: Annotated[float, Meta(ge=0, le=2**40)] = 0
    # Counts back through the repositories that were at the path before the present one.
    earlier: Count = 0
    # The `next` of the previous page.
    before: Count = 2**63 - 1


class Drops(Message, frozen=True):
    """Asks for a page of the rewinds and deletions of a rule's sources, or of all, newest first."""

    selection: OfRule | None = None
    # These are as in `History`.
    since: Annotated[float, Meta(ge=0, le=2**40)] = 0
    before: Count = 2**63 - 1


class Forget(Message, frozen=True):
    source: Source


class DescribeLatest(Message, frozen=True):
    """Asks how to restore a source from the targets of these mirrors of it."""

    mirrors: Annotated[list[MirrorId], Meta(min_length=1)]


class Draft(Struct, frozen=True):
    """The drop-in RULE.toml before it is written, and a token before it is stored."""

    rule: Annotated[str, Meta(pattern=r"^[\w.-]{1,80}\Z")]
    text: str
    username: str | None = None
    token: str | None = None
    # Whether the rule's recovery key counts as stored. A dry run of setup does not store it.
    has_recovery_key: bool = False

    def __repr__(self) -> str:
        return "Draft(...)"


class RuleTarget(Struct, frozen=True):
    """The target that a rule gives to a path. It stands for a mirror that was lost."""

    # A draft stands for the URL of `restore --from`, which no rule in force has.
    rule: str | Draft
    repo: RepoPath


class ListRuleTargets(Message, frozen=True):
    """Asks the rule's forge for the targets that have no mirror. Of a draft, for all."""

    rule: str | Draft


class DescribeUnknown(Message, frozen=True):
    """Asks how to restore a source of which mirrord has no record."""

    target: RuleTarget


class DescribePast(Message, frozen=True):
    """Asks how to restore a source, or one ref of it, as it was `at` (ms since the epoch)."""

    source: Source
    at: Count
    ref: RefName | None = None
    earlier: Count = 0


Describe = DescribeLatest | DescribeUnknown | DescribePast


class ReadKept(Message, frozen=True):
    """Asks for a file of kept history. The result is a length, and that many bytes follow."""

    journal: Count
    name: str


class Fetch(Message, frozen=True):
    """After the reply, the connection leads to the upload-pack of the mirror's target."""

    mirror: MirrorId | RuleTarget


class FetchLfs(Message, frozen=True):
    """Asks for LFS objects from the mirror's target. The replies are LfsPieces, and then None."""

    mirror: MirrorId | RuleTarget
    pointers: list[Pointer]


class OpenSnapshots(Message, frozen=True):
    """After the reply, the daemon decrypts files of the mirror's snapshots on this connection.

    Each further message is a length, MANIFEST or PIECE, and a file. Its result is that of
    `Key.open_manifest` or `Key.decrypt`, and None for another source's file.
    """

    mirror: MirrorId


MANIFEST, PIECE = b"m", b"p"


class Restored(Message, frozen=True):
    """Says that the repository at this path replaces the one with that directory id."""

    repo: RepoPath
    directory_id: str | None


class Concerns(Message, frozen=True):
    """Asks for problems that belong to no single mirror. Only an administrator gets any."""

    check_key: bool = False


class IsHeard(Message, frozen=True):
    """Asks whether an alert channel or a heartbeat is set. Only an administrator can get False."""


class SendAlert(Message, frozen=True):
    """Sends a test alert to each channel, or only to an Apprise URL that is not set yet."""

    url: str | None = None

    def __repr__(self) -> str:
        return "SendAlert(...)"


class SetCredential(Message, frozen=True):
    """Creates or replaces a named credential. With no token or command, it gets an SSH key."""

    name: str
    changes: MirrorChanges
    token_command: Annotated[bytes, Meta(max_length=4096)] | None = None


class StoreRecoveryKey(Message, frozen=True):
    """Seals a recovery key, so that a rule can name it by its recipient."""

    identity: str

    def __repr__(self) -> str:
        return "StoreRecoveryKey(...)"


class RemoveCredential(Message, frozen=True):
    name: str


class ListCredentials(Message, frozen=True):
    pass


class Rules(Message, frozen=True):
    repo: RepoPath | None = None


class Reload(Message, frozen=True):
    dry_run: bool = False


class KeyState(Message, frozen=True):
    """Asks where the secret key comes from.

    This also finishes a rekey: if the daemon has loaded the new key, the old key stops working.
    """


class Rekey(Message, frozen=True):
    new_key: str
    # The content of the key file that will be replaced. It must be one of this daemon's keys.
    replaces: bytes | None

    def __repr__(self) -> str:
        return "Rekey(...)"


class Backup(Message, frozen=True):
    """Asks for a copy of the database. The result is a length, and that many bytes follow."""


class DescribeDaemon(Message, frozen=True):
    """Asks whom the daemon runs as, and where its drop-ins go."""


class CheckDraft(Message, frozen=True):
    """Checks a draft against the other settings. Nothing connects to the target."""

    draft: Draft


class TryLogin(Message, frozen=True):
    """Logs in to one of a draft's targets, and changes nothing there."""

    draft: Draft


class PreviewDraft(Message, frozen=True):
    """Asks what a reload with this draft would publish where."""

    draft: Draft


class RestoreSettings(Message, frozen=True):
    """Carries a piece of `SavedSettings` in msgpack, since they may not fit into one request.

    The last request has the draft through which they were fetched, and restores them.
    """

    offset: Count
    piece: bytes
    draft: Draft | None = None

    def __repr__(self) -> str:
        return "RestoreSettings(...)"


AdminRequest = (
    SetCredential
    | StoreRecoveryKey
    | RemoveCredential
    | ListCredentials
    | Rules
    | Reload
    | SiteHold
    | KeyState
    | Rekey
    | Backup
    | DescribeDaemon
    | CheckDraft
    | TryLogin
    | PreviewDraft
    | RestoreSettings
    | SendAlert
)
Request = (
    Notify
    | Add
    | Set
    | Enable
    | EnableMany
    | Remove
    | Move
    | Status
    | Log
    | Sync
    | Compare
    | VerifyRestore
    | Approve
    | ApproveMany
    | HeldPlans
    | Rescued
    | History
    | Drops
    | Forget
    | DescribeLatest
    | ListRuleTargets
    | DescribeUnknown
    | DescribePast
    | ReadKept
    | Fetch
    | FetchLfs
    | OpenSnapshots
    | Restored
    | Concerns
    | IsHeard
    | AdminRequest
)


class MirrorView(Struct):
    id: int
    repo: str
    url: str
    auth: str
    enabled: bool
    state: State
    attempts: int
    lag_seconds: float
    last_attempt_at: str | None
    last_success_at: str | None
    next_attempt_at: str | None
    error: Problem | None
    refs_behind: tuple[Behind, ...]
    public_key: str | None
    host_key: str | None
    username: str
    options: Options
    refs: Coverage | None
    # Set while an attempt runs.
    progress: Progress | None = None
    credential: str | None = None
    rule: str | None = None
    # The mirror does not sync, because its rule no longer produces it.
    retired: bool = False
    # Whether a hook has reported a push. `missed`: the sweep finds changes that no hook reported.
    hook: Literal["heard", "unheard", "missed"] = "unheard"
    # Whether inotify reports the source's changes, so that they need no hook.
    watched: bool = False
    # Whether the source is marked public, and whether anyone can read the target, where known.
    source_public: bool | None = None
    target_public: bool | None = None
    # Set while a sync is due but no attempt has started.
    waiting_for: str | None = None
    # The client certificate's subject, expiry date and digest.
    client_cert: str | None = None
    # What a clone of the target gets, if that is not the source's default branch.
    default_branch_note: str | None = None
    # The target needs a login, but its forge lets every account read it.
    target_internal: bool = False
    # What the mirror leaves out by default; see policy/refs/omissions.py.
    omissions: tuple[str, ...] = ()
    # Whether the last finished restore test passed, and when it ended. None before the first.
    restorable: bool | None = None
    last_restore_test_at: str | None = None
    # What restore tests have found since one last passed.
    damage: tuple[Problem, ...] = ()
    # Why a later test could not finish.
    restore_test_error: Problem | None = None
    restore_test_overdue: bool = False
    # The SSH key that the mirror goes on with, until the target accepts `public_key`.
    old_public_key: str | None = None
    # The public half of an encrypted mirror's recovery key.
    recipient: str | None = None


class AttemptView(Struct, frozen=True):
    started_at: str
    seconds: float
    result: Result
    error: Problem | None
    changes: tuple[Change, ...]
    change_count: int
    bytes_sent: int


class SyncView(Struct, frozen=True):
    mirror: MirrorView
    # The awaited attempt; None if the request did not wait, or the mirror was disabled first.
    attempt: AttemptView | None = None


class StepView(Struct, frozen=True):
    ref: str
    action: Action
    verdict: str
    reason: str
    old: str | None
    new: str | None


class PlanView(Struct, frozen=True):
    id: int
    url: str
    # None if the comparison itself failed.
    in_sync: bool | None
    steps: tuple[StepView, ...] = ()
    error: Problem | None = None
    # Identifies a held plan in an Approve request.
    digest: str | None = None
    source_public: bool | None = None
    target_public: bool | None = None
    # Set if a clone of the target does not get the source's default branch.
    default_branch: Problem | None = None


class RestoreTestView(Struct, frozen=True):
    result: Verdict
    # The damage that was found, and then why the test could not finish.
    errors: list[Problem]
    refs: int
    lfs_objects: int
    kept_changes: int
    notes: list[str]


class RestoredPlanView(PlanView, frozen=True, kw_only=True):
    restore_test: RestoreTestView


class RestoreTestUpdate(Struct, frozen=True):
    """The test that is under way, which is the `number`th of `total`."""

    mirror: int
    number: int
    total: int
    progress: RestoreProgress
    # Only the last update has these.
    plans: list[RestoredPlanView] = []


class SiteHoldView(Struct, frozen=True):
    is_on: bool
    plans: list[PlanView]


class RescuedView(Struct, frozen=True):
    ref: str
    original: str
    id: str
    rescued_at: str


class ChangeView(Struct, frozen=True, omit_defaults=True):
    at: str
    ref: str
    old: str | None
    new: str | None
    # unknown: the source has gone before mirrord could tell a fast-forward from a rewind.
    action: ChangeAction | Literal["unknown"]
    # What the change dropped can be restored from state_dir and the enabled mirrors' targets.
    kept: bool
    # Set for a rewind or deletion that is not kept.
    why_not_kept: str | None = None


class HistoryPage(Struct, frozen=True):
    repo: str
    begins_at: str
    changes: list[ChangeView]
    next: int | None


class DropView(ChangeView, frozen=True, kw_only=True):
    repo: str
    of_default_branch: bool


class DropsPage(Struct, frozen=True):
    drops: list[DropView]
    next: int | None


class ForgetView(Struct, frozen=True):
    repo: str
    changes: int
    bytes: int
    mirrors: list[int]


class TargetView(TargetRecord, frozen=True, kw_only=True):
    mirror: int | RuleTarget
    # The confirmed refs are known to need no LFS object.
    has_no_lfs: bool = False
    # Some LFS objects were not sent.
    lacks_lfs: bool = False


class SourceView(Struct, frozen=True):
    """What a restore needs to know. Unlike other views, it has names and paths as they are."""

    path: bytes
    directory_id: str | None
    traits: SourceTraits
    refs: Refs
    # The most complete comes first.
    targets: list[TargetView]
    # The values that the source has dropped.
    former_values: list[bytes] = []
    # Its kept history: the bundles, newest first, and the file of each LFS object.
    journal: int = 0
    bundles: list[str] = []
    kept_lfs: dict[str, str] = {}
    # Its config, hooks and description, as last recorded. None if there is no record.
    files: SourceFiles | None = None
    # For a past moment: the source has since changed or deleted some of `refs`.
    is_superseded: bool = False


class RuleTargetsView(Struct, frozen=True):
    targets: list[RuleTarget]
    # The names on the forge that fit the rule's URL, but no path that it matches.
    unplaced: list[str]


class LfsPiece(Struct, frozen=True):
    oid: str
    # None ends the object.
    data: bytes | None
    error: str | None = None
    # Set if the error is about the object itself, so that another try would not help.
    fault: Literal["absent", "too_long"] | None = None


class CredentialView(Struct, frozen=True):
    name: str
    auth: str
    username: str
    public_key: str | None
    mirrors: int
    token_command: str | None = None
    # How many of them still have a key that this one has replaced.
    mirrors_with_old_key: int = 0


class PlacementView(Struct, frozen=True):
    """What one rule does with one repository."""

    rule: str
    repo: str
    action: Literal["add", "change", "keep", "covered", "retire", "refuse", "none"]
    url: str | None
    mirror: int | None
    reason: str
    # Set in a dry run, where known.
    source_public: bool | None = None
    target_public: bool | None = None


class RuleView(Struct, frozen=True):
    name: str
    root: str
    match: tuple[str, ...]
    skip: tuple[str, ...]
    url: str
    credential: str | None
    mirrors: int
    refused: tuple[PlacementView, ...]
    encrypt: bool = False
    # False if its new mirrors start disabled.
    enabled: bool = True


class ReloadView(Struct, frozen=True):
    file: str | None
    changed: tuple[str, ...]
    # Settings that changed in the file, but apply only after a restart.
    needs_restart: tuple[str, ...]
    placements: tuple[PlacementView, ...]
    drop_ins: tuple[str, ...] = ()


class DaemonView(Struct, frozen=True):
    uid: int
    gids: list[int]
    # It runs as the system's mirrord.service.
    is_service: bool
    # None if its settings file is a device, such as /dev/null.
    drop_in_directory: bytes | None
    has_lfs_store: bool


class DraftView(Struct, frozen=True):
    # What allow_networks lacks for the rule's hosts.
    networks: list[str]
    # The named credential has the draft's token and user already.
    token_is_stored: bool


class LoginView(Struct, frozen=True):
    accepted: bool
    # Why not; or, after a login, what else is wrong with the target that was tried.
    problem: Problem | None
    host_key: str | None = None
    fingerprint: str | None = None
    # The target that was tried is missing, and mirrord would make it as private.
    creates_private: bool = False
    # For an encrypted rule: the ids of the sources that have snapshots on that target.
    source_ids: list[str] = []


class PreviewView(Struct, frozen=True):
    # Those of all rules, since one reload applies them all.
    placements: list[PlacementView]
    # Why the daemon cannot read sources of the draft's rule.
    unreadable: list[Problem]


class RestoredSettingsView(Struct):
    # The credentials that were added, and those of them that have got the draft's login.
    credentials: list[str]
    renewed: list[str] = []
    # How many mirrors were added, and why others were not.
    mirrors: int = 0
    missing: list[Behind] = []
    needs_restart: tuple[str, ...] = ()


class SentAlert(Struct, frozen=True):
    channel: str
    # None if the channel has accepted the alert.
    error: str | None


class KeyView(Struct, frozen=True):
    source: Literal["variable", "systemd", "file"]
    file: bytes
    # Whether an earlier key can still decrypt the secrets.
    unfinished: bool
