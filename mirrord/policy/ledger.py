"""What each reading of the target, and each push, adds to the ledger."""

from collections.abc import Sequence

from msgspec.structs import replace

from mirrord.model import Approval, Entry, Notes, Step
from mirrord.policy import holds
from mirrord.policy.plan import Plan
from mirrord.policy.situation import Situation

# A push whose connection was cut can still land, once the target's hooks finish.
_LATE_ARRIVAL = 86400.0


def after_reading(plan: Plan, at: Situation) -> Entry:
    ledger = at.ledger
    if plan.hold and plan.hold.code == holds.FIRST_CONTACT:
        return Entry(notes=replace(ledger.notes, hold=plan.hold))

    confirmed: dict[bytes, bytes | None] = dict.fromkeys(ledger.confirmed.keys() - at.target.keys())
    for name, value in at.target.items() - ledger.confirmed.items():
        if (name, value) in ledger.sent or (
            at.source.refs.get(name) == value and at.scope.covers(name)
        ):
            confirmed[name] = value
    arrived = {key for key in ledger.sent if at.target.get(key[0]) == key[1]}
    expired = {key for key, when in ledger.sent.items() if at.now - when > _LATE_ARRIVAL}

    notes = ledger.notes
    open_names = {step.update.name for step in plan.steps}
    in_sync = all(step.verdict == "ignore" for step in plan.steps)
    notes = replace(
        notes,
        # A target that has taken nothing yet is still a stranger, however often it was read.
        contacted=notes.contacted or bool(arrived) or in_sync,
        had_packed_refs=at.source.has_packed_refs
        or (notes.had_packed_refs and bool(at.source.damage)),
        hold=plan.hold,
        approval=_still_needed(notes.approval, open_names),
        refusals={name: r for name, r in notes.refusals.items() if name in open_names},
        dropped_at=holds.recently_dropped(notes.dropped_at, at.now),
    )
    return Entry(confirmed, dict.fromkeys(arrived | expired), notes)


def before_sending(steps: Sequence[Step], at: Situation) -> Entry:
    """Written first, so that no crash can make mirrord's own push look like a stranger's."""
    sending = [step for step in steps if step.verdict == "send"]
    dropped = {s.update.name: at.now for s in sending if s.drops and not holds.is_approved(s, at)}
    notes = at.ledger.notes
    return Entry(
        sent={(s.update.name, s.update.new): at.now for s in sending if s.update.new},
        notes=replace(notes, dropped_at=notes.dropped_at | dropped),
    )


def approving(notes: Notes, *, rescue: bool) -> Notes:
    """Let through exactly what the present hold lists."""
    assert notes.hold is not None
    earlier = notes.approval
    approval = Approval(
        updates=(earlier.updates if earlier else {})
        | {step.update.name: step.update for step in notes.hold.steps},
        first_contact=notes.hold.code == holds.FIRST_CONTACT,
        rescue=rescue,
    )
    return replace(notes, hold=None, approval=approval, dropped_at={})


def _still_needed(approval: Approval | None, open_names: set[bytes]) -> Approval | None:
    if approval is None:
        return None
    updates = {name: update for name, update in approval.updates.items() if name in open_names}
    return replace(approval, updates=updates) if updates else None
