"""The target's symbolic refs. receive-pack does not mark them, and a change to one hits the ref
behind it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from mirrord.gitwire.symrefs import named_in_refusal
from mirrord.model.refs import BRANCHES, Refs, Step, Update
from mirrord.policy.refs.inputs import PlanInputs
from mirrord.text import readable
from mirrord.transport.remote import Remote

# git itself and GitHub's receive-pack. JGit names only HEAD as symbolic, and refuses no push for
# treating an alias and its ref differently.
_REVEALING_AGENTS = (b"agent=git/", b"agent=github/")


def reveals_symrefs(capabilities: Iterable[bytes]) -> bool:
    return any(capability.startswith(_REVEALING_AGENTS) for capability in capabilities)


class TargetSymrefs:
    """Lasts as long as the kept connection."""

    def __init__(self, known: Mapping[bytes, bytes]) -> None:
        self._points_to = dict(known)
        self._ordinary: set[bytes] = set()
        # Names asked about in this attempt, and whether the target answered.
        self._asked: dict[bytes, bool] = {}

    @property
    def known(self) -> dict[bytes, bytes]:
        """Each symbolic ref, with the ref behind it."""
        return dict(self._points_to)

    def begin_attempt(self) -> None:
        self._asked = {}

    def among(self, target: Refs) -> Collection[bytes]:
        """An alias whose id has parted from its ref's is one no longer."""
        self._points_to = {
            symref: ref
            for symref, ref in self._points_to.items()
            if target.get(symref) == target.get(ref)
        }
        return self._points_to.keys()

    def in_doubt(self, steps: Iterable[Step], target: Refs) -> set[bytes]:
        """Before a loss, always ask. Before a fast-forward, only about a new name with a twin."""
        unasked = [
            step
            for step in steps
            if step.update.old and step.verdict != "ignore" and step.update.name not in self._asked
        ]
        new = [s.update for s in unasked if not s.drops and s.update.name not in self._ordinary]
        holders = Counter(target.values()) if new else Counter()
        doubtful = {update.name for update in new if holders[update.old or b""] > 1}
        if dropped := {step.update.old for step in unasked if step.drops}:
            # Their twins too: a push to an alias may be what moved them.
            doubtful.update(name for name, value in target.items() if value in dropped)
        return doubtful - self._asked.keys()

    async def ask(self, remote: Remote, names: Collection[bytes]) -> set[bytes]:
        """Returns those that turn out to be aliases."""
        answers = await remote.symrefs(names)
        self._asked.update({name: name in answers for name in names})
        found = {name: ref for name, ref in answers.items() if ref}
        self._points_to.update(found)
        self._ordinary.update(name for name in names if name not in found)
        return set(found)

    def no_op_updates(
        self, drops: Iterable[Update], pushed: Sequence[Update], inputs: PlanInputs
    ) -> list[Update]:
        """For a target that cannot list its aliases: updates that change nothing, one for each ref
        that a drop might be an symref of. If it is one, git refuses both and names them.

        The target's hooks see these. So the deletion of a ref that was ordinary gets none for the
        refs that are mirrored: should it have become an symref since, they are sent again.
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

        Such a pair is one ref under two names. A target that can name its symbolic refs shows this
        only after a deletion.
        """
        target, source = before.target, before.source
        pushed = {
            (u.old, u.new): u.name
            for u in accepted
            if u.old and target.get(u.name) == u.old and not (u.new and before.reveals_symrefs)
        }
        names, followers = {update.name for update in accepted}, []
        for name, old in target.items() if pushed else ():
            leader = pushed.get((old, after.get(name)))
            if leader is None or name in names or (name not in after and name not in source.refs):
                continue
            followers.append(name)
            if name not in after or name == source.default_branch:
                self._points_to[leader] = name
            else:
                self._points_to[name] = leader
        return followers

    def learn_from_rejection(self, output: str, pushed: Iterable[Update]) -> bool:
        """Whether the target's refusal named an alias that was not known."""
        if not (named := named_in_refusal(output)):
            return False
        names = {readable(update.name): update.name for update in pushed}
        found = {names[a]: names[ref] for a, ref in named.items() if a in names and ref in names}
        news = found.keys() - self._points_to.keys()
        self._points_to.update(found)
        return bool(news)


def _namespace(name: bytes) -> bytes:
    return b"/".join(name.split(b"/", 2)[:2]) + b"/"
