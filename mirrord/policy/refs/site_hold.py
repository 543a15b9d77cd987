"""The site-wide hold: when many sources drop their default branch, no mirror drops anything.

One such drop is everyday work. Many within an hour look like an intruder, or a script gone wrong.

- A source counts when a mirror first plans to rewind or delete its default branch, even if another
  hold stops that. With only encrypted mirrors, which are never held, it counts at its snapshot.
- The hold begins when at least MIN_SOURCES sources, and at least 1/SHARE of all sources, have
  counted within WINDOW seconds. It stays on while it stops the drops of any enabled mirror.
- Each mirror that it stops has a hold with the cause `site_hold`, under the rules of holds.py.
- Only an administrator can approve such a hold. Once all are approved, the count restarts.
"""

from collections.abc import Sequence

from mirrord.model.codes import Code
from mirrord.model.ledger import Hold
from mirrord.model.outcome import Problem
from mirrord.model.refs import Step
from mirrord.policy.refs import holds
from mirrord.policy.refs.inputs import PlanInputs

WINDOW = 3600.0
MIN_SOURCES = 10
SHARE = 10

PROBLEM = Problem(
    Code.SITE_HOLD,
    "many repositories rewound or deleted their default branch within an hour, so all further "
    "rewinds and deletions on plain targets are held",
    "The first ones were not held, nor are encrypted snapshots; `mirrorctl history --all` shows "
    "them all, and how to undo them. "
    "An administrator sees what is held, and may allow it, with `mirrorctl approve`.",
)


def are_many(dropping: int, sources: int) -> bool:
    """Whether the hold begins, if so many of the sources have dropped their default branch."""
    return dropping >= max(MIN_SOURCES, sources / SHARE)


def is_cause_of(hold: Hold | None) -> bool:
    return hold is not None and any(code == Code.SITE_HOLD for code, _ in hold.causes)


def stops(hold: Hold | None) -> bool:
    """Whether approving the site-wide hold also approves this mirror's hold.

    It does not approve a hold on everything, because that may publish a source or wipe the wrong
    target.
    """
    return is_cause_of(hold) and not holds.holds_everything(hold)


def may_concern(steps: Sequence[Step]) -> bool:
    """Whether these steps include a drop that the site-wide hold would stop."""
    return any(step.drops and step.verdict not in ("ignore", "leave") for step in steps)


def drops_default_branch(steps: Sequence[Step], inputs: PlanInputs) -> bool:
    """Whether the source has dropped its default branch, and this mirror has not counted that."""
    notes, source = inputs.ledger.notes, inputs.source
    names = {source.default_branch}
    # Switching HEAD must not hide the loss of the former default branch. A rename loses nothing.
    former = notes.head.followed if notes.head else None
    if former and inputs.target.get(former) != source.refs.get(source.default_branch or b""):
        names.add(former)
    counted = [step.update for step in notes.hold.steps] if notes.hold else []
    counted += [rejection.update for rejection in notes.rejections.values()]
    return any(
        step.drops
        and step.verdict in ("send", "rescue", "hold")
        and inputs.ledger.owns(step.update.name, step.update.old)
        and not holds.is_approved(step, inputs)
        and not any((u.name, u.old) == (step.update.name, step.update.old) for u in counted)
        for step in steps
        if step.update.name in names
    )
