"""Work on a target that is not a sync: comparing, and listing or deleting rescued refs.

None of it creates a missing repository.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from mirrord.errors import ConnectionLost, Failure
from mirrord.gitwire.push import ReportReader, encode_commands, in_batches
from mirrord.model.body import Body, Pointer
from mirrord.model.codes import Code
from mirrord.model.fixes import SYNC
from mirrord.model.ledger import LfsCheck
from mirrord.model.mirror import Mirror
from mirrord.model.outcome import Behind, Outcome, Problem
from mirrord.model.refs import Refs, Snapshot, Update
from mirrord.policy import default_branch
from mirrord.policy.refs import open_updates, summary
from mirrord.policy.refs.copies import RESCUED, Copy, listed_in
from mirrord.policy.refs.inputs import PlanInputs
from mirrord.policy.refs.plan import Plan
from mirrord.repo.objects.reader import Objects
from mirrord.steady_clock import SteadyClock
from mirrord.sync import lfs
from mirrord.sync.planning import Planner
from mirrord.sync.push import temporary_refs
from mirrord.sync.session import TargetSession
from mirrord.sync.visibility import VisibilityCheck
from mirrord.text import readable
from mirrord.transport import errors
from mirrord.transport.remote import Remote

_DROPPED_HISTORY = Problem.of(
    Code.DROPPED_HISTORY_KEPT,
    "this temporary ref holds history that the source has dropped",
    ("To delete it, ", SYNC, ". The target must let refs under refs/mirrord/tmp/ be deleted."),
)
_LFS_ABSENT = Problem.of(
    Code.LFS_NOT_ON_TARGET, "the target's LFS server does not have it", ("To send it, ", SYNC, ".")
)


class Comparison(Struct, frozen=True):
    plan: Plan
    outcome: Outcome
    # None for an encrypted mirror, to which that does not matter.
    source_public: bool | None
    target_public: bool | None
    # Set if a clone of the target does not get the source's default branch.
    default_branch: Problem | None


async def compare(
    mirror: Mirror,
    session: TargetSession,
    objects: Objects,
    source: Snapshot,
    now: float,
    clock: SteadyClock,
    timeout: float,
    *,
    is_site_held: bool,
    note_login: Callable[[], None],
) -> Comparison:
    """Work out what a sync would do. Writes nothing. `timeout` is stall_timeout.

    `note_login` is called as soon as the target has accepted the credential for pushes.
    """
    await check_exists(session.remote, session.ledger.notes.contacted)
    visibility = VisibilityCheck(session, objects, mirror, now, asked=True)
    planner = Planner(session, objects, mirror, visibility, now)
    planner.note_site_hold(is_on=is_site_held)
    target = (await planner.read_target()).refs
    note_login()
    await visibility.ask_if_due(source, target)
    plan, inputs = await planner.plan(source, target, {})
    sent = open_updates.resumed(session.ledger.open, clock.started, clock())
    still_open = open_updates.still_open(sent, target, session.ledger, clock(), timeout)
    unproven = await temporary_refs.unproven_refs(still_open, inputs, objects)
    dropped = await _with_dropped_history(mirror, objects, inputs)
    absent: list[Behind] = []
    if mirror.options.lfs:
        inputs, absent = await _ask_about_lfs(session.remote, objects, inputs)
    outcome = summary.summarise(plan, inputs, mirror, (), unproven)
    outcome = _with_behind(_with_behind(outcome, _DROPPED_HISTORY, dropped), _LFS_ABSENT, absent)
    return Comparison(
        plan,
        outcome,
        source.mark == "public",
        visibility.known(source).target_public,
        await _about_head(mirror, session, source, target),
    )


async def list_rescued(
    remote: Remote, *, drop: bool, contacted: bool, push_options: Sequence[str]
) -> list[Copy]:
    """Return the target's rescued refs. With `drop`, also delete them.

    `contacted`: the ledger shows that the target has been synced to.
    """
    await check_exists(remote, contacted)
    reading = await remote.advertise()
    copies = listed_in(reading.refs, RESCUED)
    for deletions in in_batches([Update(copy.ref, copy.value, None) for copy in copies if drop]):
        answer = ReportReader(deletions, reading.capabilities)
        commands = encode_commands(deletions, reading.capabilities, push_options)
        await remote.push(Body(commands), answer)
        if not answer.complete:
            raise ConnectionLost("it sent no report")
        for name, reason in answer.rejections().items():
            raise Failure(
                Code.REF_REJECTED,
                f"the target will not delete {readable(name)}: {reason} {answer.output}",
            )
    if drop and copies:
        left = (await remote.advertise()).refs.keys() & {copy.ref for copy in copies}
        if left:
            cause = f"the target reported success, but still shows {readable(min(left))}"
            raise Failure(Code.REF_REJECTED, cause)
    return copies


async def _about_head(
    mirror: Mirror, session: TargetSession, source: Snapshot, target: Refs
) -> Problem | None:
    if not (branch := default_branch.wanted(source, target)):
        return None
    head, ledger = await session.remote.head(), session.ledger
    if not (message := default_branch.describe(head, branch)):
        return None
    # Someone else's choice is only mentioned, and needs no fix.
    is_fault = default_branch.should_follow(head, ledger, source, mirror.repo)
    if mirror.repo.has_work_tree and not is_fault:
        return None
    hint = "To have mirrord set the default branch, ", SYNC, ". If it cannot, set it on the target."
    return Problem.of(Code.DEFAULT_BRANCH_DIFFERS, message, hint if is_fault else "")


async def check_exists(remote: Remote, contacted: bool) -> None:
    """Raise if the repository is missing. Call this first: a reading can create a repository."""
    try:
        await remote.check_exists()
    except Failure as failure:
        problem = failure.problem
        if problem.code == Code.TARGET_NOT_FOUND or not errors.bars_reading(failure):
            raise
        if contacted:
            return  # the target accepts pushes and serves no fetches
        if problem.code != Code.ACCESS_DENIED:
            raise
        raise Failure(
            problem.code,
            f"mirrord cannot tell whether the repository exists: {problem.message}",
            (*problem.hint_parts, " If the target allows only pushes, ", SYNC, "."),
        ) from None


async def _with_dropped_history(
    mirror: Mirror, objects: Objects, inputs: PlanInputs
) -> list[Behind]:
    """Return the temporary refs that hold history which the source has dropped."""
    prefix = temporary_refs.prefix_for(mirror, inputs.ledger.notes)
    refs = temporary_refs.listed_in(inputs.target, prefix, inputs.ledger)
    dropped = await temporary_refs.outside_history(
        refs, temporary_refs.mirrored_tips(inputs), objects
    )
    return [Behind(readable(name), _DROPPED_HISTORY.message) for name in sorted(dropped)]


async def _ask_about_lfs(
    remote: Remote, objects: Objects, inputs: PlanInputs
) -> tuple[PlanInputs, list[Behind]]:
    """Return `inputs` with its LFS faults updated, and the other objects that the target lacks."""
    if not (found := await _mirrored_pointers(objects, inputs)):
        return inputs, []
    notes = inputs.ledger.notes
    check = notes.lfs or LfsCheck(inputs.now)
    try:
        stored = await lfs.stored_on(remote, list(found))
    except Failure as failure:
        unknown = {p.oid: lfs.describe_fault(path, failure.problem) for p, path in found.items()}
        faults, absent = check.faults or unknown, []
    else:
        arrived = {pointer.oid for pointer in stored}
        faults = {oid: fault for oid, fault in check.faults.items() if oid not in arrived}
        absent = [
            Behind(f"lfs:{pointer.oid}", lfs.describe_fault(path, _LFS_ABSENT)[1])
            for pointer, path in found.items()
            if pointer not in stored and pointer.oid not in faults
        ]
    notes = replace(notes, lfs=replace(check, faults=faults))
    return replace(inputs, ledger=replace(inputs.ledger, notes=notes)), absent


async def _mirrored_pointers(objects: Objects, inputs: PlanInputs) -> dict[Pointer, bytes]:
    """Return the LFS pointers in the history that is mirrored, each with a path.

    History in which the syncs have found no pointer is not searched again.
    """
    check, searched = inputs.ledger.notes.lfs, set[bytes]()
    if check and not check.in_use:
        searched = set(inputs.ledger.confirmed.values()) - check.skipped
    tips = {
        value
        for name, value in inputs.target.items()
        if value not in searched
        and inputs.scope.covers(name)
        and (inputs.source.refs.get(name) == value or inputs.ledger.owns(name, value))
    }
    return await objects.pointers(await objects.present(tips), searched)


def _with_behind(outcome: Outcome, kind: Problem, behind: list[Behind]) -> Outcome:
    """Add findings to the outcome. Only a comparison reports these, since a sync fixes them."""
    if not behind:
        return outcome
    listed = (*outcome.behind, *behind)[: summary.MAX_LISTED]
    # In a comparison, target_busy only means that there are refs to send.
    if outcome.problem and outcome.problem.code != Code.TARGET_BUSY:
        return replace(outcome, behind=listed)
    problem = replace(kind, message=summary.headline(behind[0], len(behind)))
    return replace(outcome, result="partial", problem=problem, behind=listed)
