"""When a sync looks like an accident, and so waits for a person."""

from collections.abc import Iterator, Sequence

from mirrord.model.codes import Code
from mirrord.model.ledger import Hold
from mirrord.model.refs import BRANCHES, TAGS, Step
from mirrord.policy.refs.inputs import PlanInputs

_GRAVEST_FIRST = (
    Code.SOURCE_LOST_WORK,
    Code.NO_BRANCH_LEFT,
    Code.PACKED_REFS_LOST,
    Code.MASS_REMOVAL,
)
MASS_WINDOW = 3600.0
MASS_MINIMUM = 10


def holds_everything(hold: Hold | None) -> bool:
    return hold is not None and hold.code in (
        Code.FIRST_CONTACT,
        Code.SOURCE_REPLACED,
        Code.WOULD_PUBLISH,
    )


def is_approved(step: Step, inputs: PlanInputs) -> bool:
    """An approval covers the same loss or a smaller one, never a greater."""
    approval = inputs.ledger.notes.approval
    shown = approval.updates.get(step.update.name) if approval else None
    if shown is None or shown.old != step.update.old:
        return False
    return (
        shown.new in (None, step.update.new) or (shown.new, step.update.new) in inputs.facts.forward
    )


def judge(steps: Sequence[Step], inputs: PlanInputs) -> Hold | None:
    notes = inputs.ledger.notes
    drops = [step for step in steps if step.drops and step.verdict == "send"]
    approved = {step.update.name for step in drops if is_approved(step, inputs)}
    signs = [(code, name) for code, names in _signs_of_loss(steps, drops, inputs) for name in names]

    # An approval answers the signs that were known then. Being one of many is no new harm.
    known = notes.approval.causes if notes.approval else frozenset()
    causes = [
        (code, name)
        for code, name in signs
        if name not in approved or not (code == Code.MASS_REMOVAL or (code, name) in known)
    ]
    if notes.hold and Code.FIRST_CONTACT not in notes.hold.codes:
        # Time, new refs and damage change what the rules would find; only a return ends a hold.
        still_dropped = {s.update.name for s in steps if s.drops and s.verdict != "ignore"}
        causes += [(code, name) for code, name in notes.hold.causes if name in still_dropped]
    own = {s.update.name for s in drops if inputs.ledger.owns(s.update.name, s.update.old)}
    applies = {
        Code.SOURCE_REPLACED: inputs.facts.other_folder
        or (inputs.facts.other_history and own - approved),
        Code.WOULD_PUBLISH: inputs.would_publish,
        Code.FIRST_CONTACT: not notes.contacted
        and _may_be_the_wrong_target(drops, approved, inputs),
    }
    if codes := [code for code, found in applies.items() if found]:
        return Hold(codes[0], frozenset(causes), also=tuple(codes[1:]), folder=inputs.source.folder)
    if not causes:
        return None
    return Hold(min((code for code, _ in causes), key=_GRAVEST_FIRST.index), frozenset(causes))


def keeps_a_branch(deleted: set[bytes], inputs: PlanInputs) -> bool:
    return any(
        name.startswith(BRANCHES) and name not in deleted and name not in inputs.scope.symbolic
        for name in inputs.target
    )


def recently_dropped(dropped_at: dict[bytes, float], now: float) -> dict[bytes, float]:
    return {name: when for name, when in dropped_at.items() if abs(now - when) < MASS_WINDOW}


def _may_be_the_wrong_target(
    drops: Sequence[Step], approved: set[bytes], inputs: PlanInputs
) -> bool:
    # A value in `sent` is from a first push that landed just before a crash.
    theirs = (s.update for s in drops if (s.update.name, s.update.old) not in inputs.ledger.sent)
    if any(update.name not in approved for update in theirs):
        return True
    approval = inputs.ledger.notes.approval
    if not inputs.target or (approval and approval.first_contact):
        return False
    return not any(
        value in inputs.facts.present or inputs.ledger.owns(name, value)
        for name, value in inputs.target.items()
    )


def _signs_of_loss(
    steps: Sequence[Step], drops: Sequence[Step], inputs: PlanInputs
) -> Iterator[tuple[Code, set[bytes]]]:
    if not drops:
        return
    own = [step.update for step in drops if inputs.ledger.owns(step.update.name, step.update.old)]
    yield Code.SOURCE_LOST_WORK, {u.name for u in own if u.old not in inputs.facts.present}

    deleted = {step.update.name for step in drops if step.action == "delete"}
    # A branch that can only come after a deletion may be refused, when it is too late.
    coming = (s.update.name for s in steps if s.action == "create" and s.verdict != "wait")
    if not keeps_a_branch(deleted, inputs) and not any(
        name.startswith(BRANCHES) for name in coming
    ):
        yield Code.NO_BRANCH_LEFT, {name for name in deleted if name.startswith(BRANCHES)}

    earlier = recently_dropped(inputs.ledger.notes.dropped_at, inputs.now)
    # What came after a hold began is judged apart from what caused it.
    hold = inputs.ledger.notes.hold
    held = (
        {name for _, name in hold.causes}
        if hold and Code.FIRST_CONTACT not in hold.codes
        else set()
    )
    for kind in (BRANCHES, TAGS):
        now = {step.update.name for step in drops if step.update.name.startswith(kind)} - held
        lost = now | {name for name in earlier if name.startswith(kind)}
        if len(lost) >= MASS_MINIMUM:
            held_before = lost | {name for name in inputs.target if name.startswith(kind)}
            if 2 * len(lost) > len(held_before):
                yield Code.MASS_REMOVAL, now

    # git never removes this file, and without it every packed ref reads as deleted.
    if inputs.ledger.notes.packed_refs_losses != inputs.source.packed_refs_losses:
        yield Code.PACKED_REFS_LOST, {update.name for update in own}
