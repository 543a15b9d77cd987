"""Finds the target's symbolic refs, so that mirrord leaves them alone.

receive-pack does not mark a symref, and a push to a symref changes the ref that it points to.
There are three ways to find one: ask upload-pack (`ask`), provoke a rejection that names it
(`no_op_updates`), or see two refs change together (`learn_from_round`).
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from mirrord.gitwire.symrefs import named_in_rejection
from mirrord.model.ledger import Ledger
from mirrord.model.refs import BRANCHES, Refs, Step, Update
from mirrord.policy.refs.inputs import PlanInputs
from mirrord.text import readable
from mirrord.transport.remote import Remote

# Only git itself and GitHub's receive-pack name their symrefs. JGit names only HEAD, and rejects no
# push for treating a symref and its ref differently.
_REVEALING_AGENTS = (b"agent=git/", b"agent=github/")


def reveals_symrefs(capabilities: Iterable[bytes]) -> bool:
    """Whether the target can be made to name its symrefs."""
    return any(capability.startswith(_REVEALING_AGENTS) for capability in capabilities)


class TargetSymrefs:
    """What is known about one target's symrefs. Lasts as long as the cached connection."""

    def __init__(self, known: Mapping[bytes, bytes]) -> None:
        self._points_to = dict(known)
        self._ordinary: set[bytes] = set()
        # Names asked about in this attempt, and whether the target answered.
        self._asked: dict[bytes, bool] = {}

    @property
    def known(self) -> dict[bytes, bytes]:
        """Each symbolic ref, with the ref that it points to."""
        return dict(self._points_to)

    def begin_attempt(self) -> None:
        self._asked = {}

    def among(self, target: Refs) -> Collection[bytes]:
        """Return the known symrefs. Forget any whose id now differs from its ref's.

        If the target hides that ref, only its answer in this attempt counts.
        """
        self._points_to = {
            symref: ref
            for symref, ref in self._points_to.items()
            if target.get(symref) == target.get(ref)
            or (ref not in target and self._asked.get(symref))
        }
        return self._points_to.keys()

    def in_doubt(self, steps: Iterable[Step], target: Refs, ledger: Ledger) -> set[bytes]:
        """Return the refs that may be symbolic, and that the target must be asked about.

        A symref has the id of the ref that it points to. So a ref whose id another ref has is
        checked: always if it is deleted or rewound, and only once if it is fast-forwarded. The
        target may hide that other ref, so all other drops are checked too, except for a rewind of
        mirrord's own value. That moves a hidden ref only as each fast-forward before it has.
        """
        unasked = [
            step
            for step in steps
            if step.update.old and step.verdict != "ignore" and step.update.name not in self._asked
        ]
        due = [step for step in unasked if step.drops or step.update.name not in self._ordinary]
        holders = Counter(target.values()) if due else Counter()
        suspects = [
            step
            for step in due
            if holders[step.update.old or b""] > 1
            or (step.drops and not _rewinds_own_value(step.update, ledger))
        ]
        doubtful = {step.update.name for step in suspects}
        if dropped := {step.update.old for step in suspects if step.drops}:
            # Refs with the same id are checked too: a push to a symref may have moved the dropped
            # ref.
            doubtful.update(name for name, value in target.items() if value in dropped)
        return doubtful - self._asked.keys()

    async def ask(self, remote: Remote, names: Collection[bytes]) -> set[bytes]:
        """Ask the target about these refs, and return those that are symbolic."""
        answers = await remote.symrefs(names)
        self._asked.update((name, name in answers) for name in names)
        found = {name: ref for name, ref in answers.items() if ref}
        self._points_to.update(found)
        self._ordinary.update(name for name in names if name not in found)
        return set(found)

    def no_op_updates(
        self, drops: Iterable[Update], pushed: Sequence[Update], inputs: PlanInputs
    ) -> list[Update]:
        """Return updates that change nothing, to send with drops that may hit a symref.

        They are for a target that did not answer `ask`. There is one for each ref that a dropped
        ref might point to. If it does point there, git rejects both updates and names them.

        The target's hooks see these updates, so few are sent. Deleting a ref that was known to be
        ordinary adds none for mirrored refs. If it has become a symref since, the mirrored ref is
        deleted with it, and is then sent again.
        """
        unsure, unsure_of_mirrored = defaultdict(set), set()
        for update in drops if inputs.reveals_symrefs else ():
            if not self._asked.get(update.name):
                unsure[update.old].add(_namespace(update.name))
                if update.new or not inputs.ledger.is_ordinary(update.name):
                    unsure_of_mirrored.add(update.old)
        busy = {update.name for update in pushed} | self._points_to.keys()
        return [
            Update(name, value, value)
            for name, value in (inputs.target.items() if unsure else ())
            if value in unsure
            and name not in busy
            and _namespace(name) in {BRANCHES, *unsure[value]}
            and (
                value in unsure_of_mirrored
                or not (inputs.ledger.owns(name, value) and inputs.scope.covers(name))
            )
        ]

    def learn_from_round(
        self, accepted: Iterable[Update], before: PlanInputs, after: Refs
    ) -> list[bytes]:
        """Notice refs that have changed along with a pushed one, and return their names.

        Such a pair is one ref under two names. On a target that can name its symrefs, only
        deletions are examined.
        """
        target, source = before.target, before.source
        pushed = {
            (u.old, u.new): u.name
            for u in accepted
            if u.old and target.get(u.name) == u.old and not (u.new and before.reveals_symrefs)
        }
        names, changed_along = {update.name for update in accepted}, []
        for name, old in target.items() if pushed else ():
            pushed_ref = pushed.get((old, after.get(name)))
            if (
                pushed_ref is None
                or name in names
                or (name not in after and name not in source.refs)
            ):
                continue
            changed_along.append(name)
            if name not in after or name == source.default_branch:
                self._points_to[pushed_ref] = name
            else:
                self._points_to[name] = pushed_ref
        return changed_along

    def learn_from_rejection(self, output: str, pushed: Iterable[Update]) -> bool:
        """Note the symrefs that a rejection names, and return whether any of them is new."""
        if not (named := named_in_rejection(output)):
            return False
        names = {readable(update.name): update.name for update in pushed}
        found = {names[a]: names[ref] for a, ref in named.items() if a in names and ref in names}
        new_symrefs = found.keys() - self._points_to.keys()
        self._points_to.update(found)
        return bool(new_symrefs)


def _rewinds_own_value(drop: Update, ledger: Ledger) -> bool:
    return drop.new is not None and ledger.owns(drop.name, drop.old)


def _namespace(name: bytes) -> bytes:
    return b"/".join(name.split(b"/", 2)[:2]) + b"/"
