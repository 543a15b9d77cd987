"""When deletions and rewinds look like an accident, and so wait for a person."""

from collections.abc import Iterator, Sequence

from mirrord.model import BRANCHES, TAGS, Hold, Step
from mirrord.policy.situation import Situation

FIRST_CONTACT = "first_contact"
MASS_WINDOW = 3600.0
MASS_MINIMUM = 10


def is_approved(step: Step, at: Situation) -> bool:
    """An approval covers the same loss or a smaller one, never a greater."""
    approval = at.ledger.notes.approval
    shown = approval.updates.get(step.update.name) if approval else None
    if shown is None or shown.old != step.update.old:
        return False
    return shown.new in (None, step.update.new) or (shown.new, step.update.new) in at.facts.forward


def judge(steps: Sequence[Step], at: Situation) -> Hold | None:
    notes = at.ledger.notes
    drops = [step for step in steps if step.drops and step.verdict == "send"]
    unapproved = {step.update.name for step in drops if not is_approved(step, at)}
    if not notes.contacted and _may_be_the_wrong_target(drops, unapproved, at):
        return Hold(FIRST_CONTACT, frozenset())

    found = [(code, names & unapproved) for code, names in _signs_of_loss(steps, drops, at)]
    if notes.hold:
        # Time, new refs and damage change what the rules would find; only a return ends a hold.
        still_dropped = {s.update.name for s in steps if s.drops and s.verdict != "ignore"}
        found.insert(0, (notes.hold.code, still_dropped & notes.hold.triggers))
    standing = [(code, names) for code, names in found if names]
    if not standing:
        return None
    return Hold(standing[0][0], frozenset().union(*(names for _, names in standing)))


def recently_dropped(dropped_at: dict[bytes, float], now: float) -> dict[bytes, float]:
    return {name: when for name, when in dropped_at.items() if abs(now - when) < MASS_WINDOW}


def _may_be_the_wrong_target(drops: Sequence[Step], unapproved: set[bytes], at: Situation) -> bool:
    owns = at.ledger.owns
    if any(s.update.name in unapproved and not owns(s.update.name, s.update.old) for s in drops):
        return True
    approval = at.ledger.notes.approval
    if not at.target or (approval and approval.first_contact):
        return False
    return not any(
        value in at.facts.present or owns(name, value) for name, value in at.target.items()
    )


def _signs_of_loss(
    steps: Sequence[Step], drops: Sequence[Step], at: Situation
) -> Iterator[tuple[str, set[bytes]]]:
    if not drops:
        return
    own = [step.update for step in drops if at.ledger.owns(step.update.name, step.update.old)]
    yield "source_lost_work", {u.name for u in own if u.old not in at.facts.present}

    deleted = {step.update.name for step in drops if step.action == "delete"}
    created = {s.update.name for s in steps if s.action == "create" and s.verdict == "send"}
    remaining = (at.target.keys() - deleted - at.scope.symbolic) | created
    if not any(name.startswith(BRANCHES) for name in remaining):
        yield "no_branch_left", {name for name in deleted if name.startswith(BRANCHES)}

    earlier = recently_dropped(at.ledger.notes.dropped_at, at.now)
    for kind in (BRANCHES, TAGS):
        now = {step.update.name for step in drops if step.update.name.startswith(kind)}
        lost = now | {name for name in earlier if name.startswith(kind)}
        if len(lost) >= MASS_MINIMUM:
            held_before = lost | {name for name in at.target if name.startswith(kind)}
            if 2 * len(lost) > len(held_before):
                yield "mass_removal", now

    # git never removes this file, and without it every packed ref reads as deleted.
    if at.ledger.notes.had_packed_refs and not at.source.has_packed_refs:
        yield "packed_refs_lost", {update.name for update in own}
