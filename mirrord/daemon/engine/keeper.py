"""Keeps what a source's deletions and rewinds have dropped, once for all of its mirrors.

`Sources` writes each change into the source's journal. A change that may have dropped something
is pending there, until it is found to be a fast-forward, is kept in a bundle, or is given up.

Rules:
1. An attempt calls `keep` before it sends a drop. All other pending changes are settled in the
   background (background_keeping.py), so that fast-forwards wait for nothing, and keeping does not
   depend on a target.
2. A bundle leans only on readable refs that a mirror covers, by their values in the journal. So
   each such value is on a target, and gets a later bundle when it is dropped in its turn.
3. A change is given up only if no mirror covers its ref, or the source no longer has its commits.
   For lack of room it stays pending.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from functools import partial
from itertools import chain
from weakref import WeakValueDictionary

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from mirrord.archive import Archives, NoRoom, oid_in
from mirrord.daemon.engine.environment import CurrentSettings, Environment
from mirrord.daemon.engine.sources import Sources
from mirrord.errors import Failure, SourceDamaged, StoreFailure
from mirrord.gitwire import bundle
from mirrord.model.body import Pointer
from mirrord.model.codes import Code
from mirrord.model.journal import HEAD, Journal, RefChange
from mirrord.model.mirror import Repository
from mirrord.model.refs import Refs, Snapshot, Update, action_of
from mirrord.policy.refs import copies
from mirrord.policy.refs.scope import Scope
from mirrord.repo.objects.reader import Objects
from mirrord.repo.refs.files import EVERYTHING
from mirrord.store import journals, mirrors, ref_changes, repositories
from mirrord.store.database import Connection, Database
from mirrord.sync.concurrency import compute
from mirrord.sync.steady_clock import SteadyClock
from mirrord.text import readable

log = structlog.get_logger()

# A bundle first leans on this many branches only, since loading all refs of a large source is slow.
_FEW_BRANCHES = 200
# If that leaves more commits than this in the bundle, it leans on all refs.
_FEW_COMMITS = 20


class _Source(Struct, frozen=True):
    """A source while one task keeps its history."""

    journal: Journal
    objects: Objects
    # Whether any mirror covers a ref.
    covers: Callable[[bytes], bool]
    has_lfs: bool
    # Why a ref cannot be read. Its value in the journal may be outdated, and on no target.
    damage_at: Callable[[bytes], str | None]


class Keeper:
    def __init__(
        self,
        db: Database,
        settings: CurrentSettings,
        environment: Environment,
        sources: Sources,
    ) -> None:
        self.archives = Archives(settings().state_dir, lambda: settings().history_size)
        self._db = db
        self._settings = settings
        self._environment = environment
        self._sources = sources
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        # By journal: sets of values that did not fit, each with the room that there was.
        self._too_large: dict[int, dict[frozenset[bytes], int]] = {}
        self._steady_clock = SteadyClock(environment.clock())

    async def keep(
        self, repo: Repository, folder: str, drops: Sequence[Update], objects: Objects
    ) -> None:
        """Make sure that what these updates drop from a target is kept. Raises a Failure if not."""
        if not self._settings().keep_history:
            return
        journal = await self._db.run(journals.of_folder, repo.path, folder)
        if journal is None:
            # The mirror has accepted this folder only after the last reading.
            await self._sources.read(self._sources.tracked(repo), math.inf, thorough=True)
            journal = await self._db.run(journals.of_folder, repo.path, folder)
        if journal is None:
            raise Failure(Code.HISTORY_NOT_KEPT, "the source has just been replaced")
        async with self.locked(journal.archive):
            source = await self._open(journal, repo, objects)
            # The work to be dropped may lean on any other pending change, so those go first.
            pending = await self._db.run(ref_changes.pending, journal.id)
            await self._try_settling(source, await self._classify(objects, pending, set(drops)))
            due, bundles = await self._db.run(self._unkept, journal, drops)
            for name, needed in bundles.items():
                if not await self.archives.renew(journal.archive, name, self._now):
                    due += needed
            due = await self._classify(objects, due, known_drops=set(drops))
            present = await objects.present({c.update.old for c in due if c.update.old})
            # The target's own value is there, even if a later one of its ref has been pruned.
            pruned = {change.update.name for change in due if change.update.old not in present}
            extra = [drop for drop in drops if drop.name in pruned]
            await self._write(source, [c for c in due if c.update.old in present], extra)

    async def settle(self, journal_id: int) -> None:
        """Settle a journal's pending changes as far as possible, if its source is there."""
        journal = await self._db.run(journals.get, journal_id)
        tracked = self._sources.repos.get(journal.path) if journal else None
        if not (journal and tracked):
            return
        async with self.locked(journal.archive):
            due = await self._db.run(ref_changes.pending, journal.id)
            is_there = bool(due) and await self._db.run(repositories.has_folder, journal)
            if not is_there:
                return
            opening = self._environment.objects(tracked.repo, journal.traits.hash, False)
            # The source may have gone since its last reading. Its mirrors report that.
            with opening as objects, suppress(SourceDamaged):
                if due := await self._classify(objects, due):
                    await self._try_settling(await self._open(journal, tracked.repo, objects), due)

    async def expire(self) -> None:
        """Delete what is older than keep_history. Then have what is still pending tried again."""
        # A clock that jumps ahead while the daemon runs makes nothing expire early.
        now = min(self._environment.clock(), self._steady_clock())
        keep_history = self._settings().keep_history
        cutoff = now - keep_history if keep_history else self._now + 1
        # A file may be dated in the future, by a clock that was ahead.
        files_cutoff = cutoff if keep_history else math.inf
        oldest_files = {}
        self.archives.recount()
        for archive in await self.archives.names():
            async with self.locked(archive):
                if oldest := await self.archives.expire(archive, files_cutoff):
                    oldest_files[archive] = oldest
        times = round(now * 1000), round(cutoff * 1000)
        await self._db.run_unsynced(journals.expire, *times, oldest_files)
        self._sources.note_unsettled(await self._db.run(ref_changes.journals_with_pending))

    def locked(self, archive: str) -> trio.Lock:
        """The lock for changing an archive, and the pending changes of its journal."""
        return self._locks.setdefault(archive, trio.Lock())

    @property
    def _now(self) -> float:
        """What is kept under a clock that was set back must not expire once that is put right."""
        return max(self._environment.clock(), self._steady_clock())

    async def _open(self, journal: Journal, repo: Repository, objects: Objects) -> _Source:
        options = {each.options for each in await self._db.run(mirrors.of_repository, repo.id)}
        hidden = Snapshot({}, hide_rules=journal.traits.hide_rules)
        scopes = [Scope(each, hidden) for each in options]
        tracked = self._sources.tracked(repo)
        reading = tracked.recent or tracked.journaled or (await self._sources.peek(repo))[1]
        return _Source(
            journal,
            objects,
            lambda name: any(scope.covers(name) for scope in scopes),
            any(each.lfs for each in options) and await objects.lfs_files.may_exist(),
            # Damage to all refs stops every drop. Leaning on none would pack the whole history.
            (Snapshot({}) if EVERYTHING in reading.damage else reading).damage_at,
        )

    def _unkept(
        self, db: Connection, journal: Journal, drops: Sequence[Update]
    ) -> tuple[list[RefChange], dict[str, list[RefChange]]]:
        """Find what these drops need: the changes that have no bundle yet, and the bundles.

        A target may lag, so the value that it loses can be an ancestor of the one that the source
        dropped.
        """
        due, bundles = [], defaultdict(list)
        for drop in drops:
            assert drop.old
            since = ref_changes.since_it_had(db, journal.id, drop.name, drop.old)
            if not since:
                # The source dropped it before the journal begins. It is listed as of now.
                ref_changes.add(db, journal, [drop], round(self._environment.clock() * 1000))
                since = ref_changes.since_it_had(db, journal.id, drop.name, drop.old)
            for change in since:
                if change.bundle:
                    bundles[change.bundle].append(change)
                elif change.action != "forward" and change.update.old:
                    due.append(change)
                if change.action in ("rewind", "delete") and change.update.old == drop.old:
                    break
        return due, bundles

    async def _classify(
        self, objects: Objects, changes: list[RefChange], known_drops: Set[Update] = frozenset()
    ) -> list[RefChange]:
        """Tell the fast-forwards among the changes, and return the others."""
        moves = [change for change in changes if change.action is None]
        if not moves:
            return changes
        updates = {change.update for change in moves} - known_drops
        pairs = {(u.old, u.new) for u in updates if u.old and u.new}
        present = await objects.present({value for pair in pairs for value in pair})
        forward, _ = await objects.fast_forwards({p for p in pairs if present >= set(p)})
        actions = {change.id: action_of(change.update, forward) for change in moves}
        await self._db.run_unsynced(ref_changes.set_actions, actions)
        return [change for change in changes if actions.get(change.id) != "forward"]

    async def _try_settling(self, source: _Source, due: list[RefChange]) -> None:
        try:
            await self._settle(source, due)
        except StoreFailure:
            raise
        except Failure as failure:
            log.warning("history_not_kept", repo=readable(source.journal.path), error=str(failure))

    async def _settle(self, source: _Source, due: list[RefChange]) -> None:
        covered = [c for c in due if self._settings().keep_history and source.covers(c.update.name)]
        present = await source.objects.present({c.update.old for c in covered if c.update.old})
        keepable = [change for change in covered if change.update.old in present]
        if len(keepable) < len(covered):
            await self._disown_leaning_bundles(source)
        if len(keepable) < len(due):
            given_up = set(due).difference(keepable)
            await self._db.run_unsynced(ref_changes.set_bundle, given_up, None)
        if keepable:
            too_large = frozenset[bytes]().union(*await self._known_too_large(source.journal))
            await self._write(source, [c for c in keepable if c.update.old not in too_large], [])

    async def _disown_leaning_bundles(self, source: _Source) -> None:
        """After a loss of commits, stop promising the bundles that may lean on them."""
        journal = source.journal
        bundles = [name for name in await self.archives.files(journal.archive) if not oid_in(name)]
        needs = {name: await self.archives.prerequisites(journal.archive, name) for name in bundles}
        if commits := set[bytes]().union(*needs.values()):
            tips = set((await self._db.run(journals.seen_refs, journal.id)).values())
            gone = await source.objects.not_behind(commits, tips)
            leaning = [name for name, needed in needs.items() if needed & gone]
            await self._db.run(ref_changes.disown_bundles, journal.id, leaning)

    async def _known_too_large(self, journal: Journal) -> list[frozenset[bytes]]:
        """The sets of values that still cannot fit. Packing them again would be in vain."""
        if failed := self._too_large.pop(journal.id, None):
            room, _ = await self.archives.room()
            # The free space of a disk always varies a little.
            self._too_large[journal.id] = {
                v: had for v, had in failed.items() if room <= had * 1.05
            }
        return list(self._too_large.get(journal.id, ()))

    async def _write(self, source: _Source, changes: list[RefChange], extra: list[Update]) -> None:
        """Write one bundle of the old values of these changes, and of the `extra` updates."""
        journal, objects, now = source.journal, source.objects, self._now
        dropped = [change.update for change in changes] + extra
        if not (tips := frozenset(update.old for update in dropped if update.old)):
            return
        if any(tips >= values for values in await self._known_too_large(journal)):
            room, limit = await self.archives.room()
            raise NoRoom(limit, room)
        haves, boundary = await self._boundary(source, tips, [update.name for update in dropped])
        pointers: Set[Pointer] = set()
        if source.has_lfs:
            pointers = (await objects.pointers(tips, boundary)).keys()
        if pointers:
            pointers -= (await objects.pointers(await objects.present(haves), boundary)).keys()
        lfs_objects = {p.oid: partial(objects.lfs_files.open, p) for p in pointers}

        def encode_header() -> bytes:
            times = chain((change.at / 1000 for change in changes), [now] * len(extra))
            named = zip(dropped, times, strict=True)
            refs = {copies.bundled_name(u, at): u.old for u, at in named if u.old}
            return bundle.encode_header(refs, boundary, journal.traits.hash)

        try:
            async with objects.whole_pack(tips, boundary) as pack:
                header = await compute(len(dropped), encode_header)
                content = replace(pack, start=header + pack.start)
                name = await self.archives.add(journal, content, lfs_objects, now)
        except NoRoom as no_room:
            self._too_large.setdefault(journal.id, {})[tips] = max(0, no_room.room)
            raise
        # If a power cut undoes this, the changes are only kept twice.
        await self._db.run_unsynced(ref_changes.set_bundle, changes, name)

    async def _boundary(
        self, source: _Source, tips: Set[bytes], names: Sequence[bytes]
    ) -> tuple[set[bytes], set[bytes]]:
        """Return the present values of `names`, and the commits that a bundle of `tips` needs."""
        journal, objects = source.journal, source.objects

        def covered_values(refs: Refs) -> set[bytes]:
            usable = (name for name in refs if source.covers(name) and not source.damage_at(name))
            return {refs[name] for name in usable}

        def load_nearest(db: Connection) -> tuple[Refs, Refs]:
            nearest = [*names, journal.traits.default_branch or HEAD]
            branches = journals.seen_branches(db, journal.id, _FEW_BRANCHES)
            return journals.seen_among(db, journal.id, nearest), branches

        nearest, branches = await self._db.run(load_nearest)
        commits, boundary = await objects.boundary(tips, covered_values(nearest | branches))
        if commits > _FEW_COMMITS:
            everything = await self._db.run(journals.seen_refs, journal.id)
            haves = await compute(len(everything), covered_values, everything)
            _, boundary = await objects.boundary(tips, haves)
        return covered_values(nearest), boundary
