"""Gathers the inputs of a plan from the source and the target, and plans. Writes nothing."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from mirrord.concurrency import compute
from mirrord.errors import Failure, SourceDamaged
from mirrord.gitwire.advertisement import Advertisement
from mirrord.model.codes import Code, Fault
from mirrord.model.ledger import Rejection
from mirrord.model.mirror import Mirror
from mirrord.model.refs import TAGS, Refs, Snapshot, Step, Update
from mirrord.policy import layout
from mirrord.policy.refs.inputs import Facts, PlanInputs, differences
from mirrord.policy.refs.plan import Plan, make_plan
from mirrord.policy.refs.scope import Scope
from mirrord.repo.objects.reader import Objects
from mirrord.sync.session import TargetSession
from mirrord.sync.source_check import is_same_source, replaces_all_history
from mirrord.sync.symrefs import reveals_symrefs
from mirrord.sync.visibility import VisibilityCheck

_HASHES = {"sha1": "SHA-1", "sha256": "SHA-256"}


class Planner:
    """Lasts for one attempt, and caches what it has learned from the source's objects."""

    def __init__(
        self,
        session: TargetSession,
        objects: Objects,
        mirror: Mirror,
        visibility: VisibilityCheck,
        now: float,
    ) -> None:
        self._session = session
        self._objects = objects
        self._mirror = mirror
        self._options = mirror.options
        self._reveals_symrefs = True
        self._visibility = visibility
        self._now = now
        # This is replaced, never changed, so the inputs of an earlier plan never change.
        self.facts = Facts()
        self._checked_ids: set[bytes] = set()
        self._checked_pairs: set[tuple[bytes, bytes]] = set()
        # Whether any plan has had a step that deletes or rewinds a ref.
        self.has_planned_drop = False
        session.symrefs.begin_attempt()

    async def read_target(self) -> Advertisement:
        reading = await self._session.remote.advertise()
        if reading.hash != self._objects.hash:
            theirs, ours = _HASHES[reading.hash], _HASHES[self._objects.hash]
            raise Failure(
                Code.HASH_MISMATCH,
                f"the target is a {theirs} repository, and the source uses {ours}",
                f"git cannot push between the two. Create the target again with {ours}.",
            )
        self._reveals_symrefs = reveals_symrefs(reading.capabilities)
        return reading

    async def is_same_source(self, source: Snapshot) -> bool:
        return await is_same_source(self._session.ledger, source, self._options, self._objects)

    def note_site_hold(self, *, is_on: bool) -> None:
        self.facts = replace(self.facts, site_hold=is_on)

    def note_keeping(self, tried: Mapping[Update, str | None]) -> None:
        """Note the drops that the attempt has tried to keep, each with why it failed, or None."""
        self.facts = replace(self.facts, not_kept={**self.facts.not_kept, **tried})

    async def plan(
        self,
        source: Snapshot,
        target: Refs,
        rejected: Mapping[bytes, Rejection],
        deferred: Mapping[bytes, Fault] = {},
    ) -> tuple[Plan, PlanInputs]:
        """Plan the sync, leaving the `rejected` updates and the `deferred` refs unsent.

        The plan is made again whenever a ref that it would change turns out to be a symref.
        """
        session, size = self._session, len(source.refs) + len(target)
        if self._mirror.rule and self._options.public_only and source.mark != "public":
            cause = f"the source is not marked public, as rule {self._mirror.rule} requires"
            raise Failure(Code.SOURCE_NOT_PUBLIC, cause, "The rule retires this mirror by itself.")
        await compute(
            size, layout.refuse_encrypted_target, target, source.refs, session.ledger.owns
        )
        replaced = not await self.is_same_source(source)
        self.facts = replace(self.facts, other_directory=replaced)
        would_publish = self._visibility.note_plan(source, replaced=replaced)
        while True:
            scope = Scope(self._options, source, session.symrefs.among(target))
            updates = await compute(size, differences, source, target, scope)
            await self._learn_facts(updates, target)
            inputs = PlanInputs(
                source,
                target,
                scope,
                session.ledger,
                self.facts,
                self._options.divergent,
                self._now,
                dict(rejected),
                {**await self._on_top_of_rejected(updates, target, rejected), **deferred},
                would_publish,
                self._reveals_symrefs,
                self._options.keep_on_target,
            )
            if not replaced and await replaces_all_history(updates, inputs, self._objects):
                inputs = replace(inputs, facts=replace(self.facts, other_history=True))
            plan = await compute(size, make_plan, updates, inputs)
            if not await self._finds_symrefs(plan.steps, target):
                self.has_planned_drop |= any(step.drops for step in plan.steps)
                return plan, inputs

    async def _finds_symrefs(self, steps: Sequence[Step], target: Refs) -> bool:
        symrefs = self._session.symrefs
        doubtful = symrefs.in_doubt(steps, target, self._session.ledger)
        return bool(doubtful and await symrefs.ask(self._session.remote, doubtful))

    async def _on_top_of_rejected(
        self, updates: Sequence[Update], target: Refs, rejected: Mapping[bytes, Rejection]
    ) -> dict[bytes, Fault]:
        """Return the refs that would repeat a large upload which failed in an earlier attempt."""
        costly = {r.update.new: r for r in rejected.values() if r.costly and r.at != self._now}
        tips = {tip for tip in costly if tip}
        if not tips:
            return {}
        wants = {u.new for u in updates if u.new and u.new in self.facts.present}
        if not wants:
            return {}
        try:
            brings = await self._objects.containing(wants, set(target.values()), tips)
        except SourceDamaged:
            return {}  # the push will show which refs are damaged
        on_top = ((u.name, costly[brings[u.new]]) for u in updates if u.new and u.new in brings)
        return {
            name: (rejection.code, rejection.reason)
            for name, rejection in on_top
            if name == rejection.update.name or rejection.code != Code.BRANCH_PROTECTED
        }

    async def _learn_facts(self, updates: Sequence[Update], target: Refs) -> None:
        """Find out which ids the source has, and which updates are fast-forwards."""
        notes = self._session.ledger.notes
        approved = notes.approval.updates if notes.approval else {}
        pairs = {(u.old, u.new) for u in updates if not u.name.startswith(TAGS)}
        pairs |= {(approved[u.name].new, u.new) for u in updates if u.name in approved}
        ids = {value for u in updates for value in (u.old, u.new)} | {old for old, _ in pairs}
        if not notes.contacted:
            ids.update(target.values())
        unchecked = set(filter(None, ids)) - self._checked_ids
        if found := await self._objects.present(unchecked):
            self.facts = replace(self.facts, present=self.facts.present | found)
        self._checked_ids |= unchecked

        moves = {(old, new) for old, new in pairs if old and new and old != new}
        present = self.facts.present
        if asked := {pair for pair in moves - self._checked_pairs if present >= set(pair)}:
            self._checked_pairs |= asked
            forward, unreadable = await self._objects.fast_forwards(asked)
            facts = self.facts
            self.facts = replace(
                facts, forward=facts.forward | forward, unreadable=facts.unreadable | unreadable
            )
