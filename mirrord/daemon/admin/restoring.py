"""The daemon's part in a restore: it says what to restore, and reads targets and kept history.

It writes to no repository. mirrorctl does that; see the package `restore`.
"""

import pwd
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import BinaryIO

import structlog
from msgspec.structs import replace

from mirrord.control import messages as m
from mirrord.daemon.admin import permissions, snapshot_opening, target_relay
from mirrord.daemon.admin.edits import Edit, Edits
from mirrord.daemon.admin.history import HistoryService, full_name
from mirrord.daemon.admin.permissions import Peer
from mirrord.daemon.engine.assembly import Engine
from mirrord.daemon.history.archive import is_bundle, oid_in
from mirrord.daemon.requester import Conversation
from mirrord.encrypted.layout import Branch
from mirrord.errors import Failure, NotFound
from mirrord.model.chain import Generation
from mirrord.model.codes import Code
from mirrord.model.journal import LAGGING, Journal, SourceTraits
from mirrord.model.ledger import Entry, Ledger, Notes
from mirrord.model.mirror import Mirror, Repository
from mirrord.model.refs import Refs
from mirrord.model.source_files import LFS_OBJECTS
from mirrord.model.target_record import ChainRecord
from mirrord.policy.chain import not_yet_forgotten
from mirrord.store import journals, ledgers, mirrors, ref_changes
from mirrord.store.database import Connection, Database
from mirrord.text import precise_time, readable

log = structlog.get_logger()

# The mode for a source that was lost before mirrord had recorded its real mode.
_USUAL_MODE = 0o750


class RestoreService:
    def __init__(
        self,
        db: Database,
        engine: Engine,
        edits: Edits,
        history: HistoryService,
        rule_reading: Callable[[Peer, m.RuleTarget], Awaitable[target_relay.Reading]],
    ) -> None:
        """`rule_reading` gives the way to read a rule's target that has no mirror."""
        self._rule_reading = rule_reading
        self._db = db
        self._engine = engine
        self._edits = edits
        self._history = history

    async def describe_latest(self, peer: Peer, request: m.DescribeLatest) -> m.SourceView:
        """The source of these mirrors as it was last read, and the targets that may have it."""
        chosen = [await permissions.fetch(self._db, peer, number) for number in request.mirrors]
        repo = chosen[0].repo
        if any(mirror.repo.id != repo.id for mirror in chosen):
            raise Failure(Code.INTERRUPTED, "its mirrors have just moved", "Run the command again.")
        if not (usable := [mirror for mirror in chosen if permissions.may_manage(peer, mirror)]):
            permissions.require_manager(peer, chosen[0])

        def load(db: Connection) -> tuple[Journal | None, m.SourceView]:
            directory_id = ledgers.load_notes(db, usable[0].id).directory_id
            journal = journals.of_directory(db, repo.path, directory_id)
            if journal and not permissions.may_see(peer, journal):
                journal = None
            refs = journals.seen_refs(db, journal.id) if journal else {}
            targets = _targets(db, usable, refs, journal)
            return journal, m.SourceView(
                repo.path,
                directory_id,
                replace(journal.traits, owner=repo.owner) if journal else _guess(repo, targets),
                refs,
                targets,
                former_values=list(ref_changes.former_values(db, journal.id)) if journal else [],
            )

        journal, view = await self._db.run(load)
        return await self._with_files(peer, journal, view)

    async def describe_past(self, peer: Peer, request: m.DescribePast) -> m.SourceView:
        """The source as it was at a past moment, and where its objects may be."""
        journal, at = await self._history.find(peer, request.source, request.earlier), request.at
        mirror_ids = await permissions.managed(self._db, peer, journal.path)
        if isinstance(request.source, int):
            mirror_ids = [number for number in mirror_ids if number == request.source]

        def load(db: Connection) -> m.SourceView:
            # Read again, since changes may have expired meanwhile.
            current = journals.get(db, journal.id) or journal
            if at < current.begins_at:
                begins = precise_time(current.begins_at)
                raise NotFound(
                    Code.NO_HISTORY,
                    f"the history of {readable(journal.path)} begins only at {begins}",
                    "It reaches back to the first sync, for keep_history at most.",
                )
            refs, default_branch = journals.refs_at(db, current, at)
            if request.ref:
                name = full_name(db, current, request.ref)
                if name not in refs:
                    cause = f"{readable(name)} did not exist at {precise_time(at)}"
                    raise NotFound(Code.NOT_FOUND, cause, "`mirrorctl history` shows when it did.")
                refs = {name: refs[name]}
            else:
                refs = {n: value for n, value in refs.items() if not n.startswith(LAGGING)}
            found = mirrors.get_many(db, mirror_ids)
            usable = [mirror for mirror in found if permissions.may_manage(peer, mirror)]
            traits = replace(current.traits, default_branch=default_branch)
            return m.SourceView(
                journal.path,
                journal.directory_id,
                traits,
                refs,
                _targets(db, usable, refs, None, _first_own_snapshot(db, current, request.earlier)),
                is_superseded=not refs.items() <= journals.seen_refs(db, journal.id).items(),
            )

        return await self._with_files(peer, journal, await self._db.run(load))

    async def open_kept(self, peer: Peer, request: m.ReadKept) -> BinaryIO:
        journal = await self._db.run(journals.get, request.journal)
        archives = self._engine.keeper.archives
        if (
            journal
            and permissions.may_see(peer, journal)
            and request.name in await archives.files(journal.archive)
        ):
            return await archives.open(journal.archive, request.name)
        raise NotFound(Code.NOT_FOUND, "that file of kept history was not found")

    async def fetch(self, peer: Peer, which: int | m.RuleTarget) -> Conversation:
        return partial(target_relay.fetch, await self._reading(peer, which))

    async def fetch_lfs(self, peer: Peer, request: m.FetchLfs) -> Conversation:
        reading = await self._reading(peer, request.mirror)
        return partial(target_relay.fetch_lfs, reading, request.pointers)

    async def open_snapshots(self, peer: Peer, mirror_id: int) -> Conversation:
        permissions.require_manager(peer, await permissions.fetch(self._db, peer, mirror_id))
        owner = None if peer.is_admin else peer.uid
        return await snapshot_opening.conversation(self._db, self._engine, mirror_id, owner)

    async def adopt(self, peer: Peer, request: m.Restored) -> list[int]:
        """Accept the repository at this path as the one that was lost, so that no hold is needed.

        Returns the mirrors that now sync from it.
        """
        found = await permissions.find_own(peer, request.repo)
        mirror_ids = await permissions.select(self._db, peer, request.repo)

        def write(edit: Edit) -> list[int]:
            adopting = []
            for mirror in mirrors.get_many(edit.db, mirror_ids):
                notes = ledgers.load_notes(edit.db, mirror.id)
                if mirror.repo.owner != found.repo.owner:
                    raise permissions.other_owners_mirrors()
                is_same = notes.directory_id in (request.directory_id, found.directory_id)
                if is_same and permissions.may_manage(peer, mirror):
                    notes = replace(notes, directory_id=found.directory_id)
                    edit.record(mirror, Entry(notes=notes))
                    adopting.append(mirror.id)
            journal = journals.of_directory(edit.db, request.repo, request.directory_id)
            if adopting and journal and permissions.may_see(peer, journal):
                journals.set_directory_id(edit.db, journal.id, found.directory_id)
            return adopting

        adopting = await self._edits.commit(write)
        log.info("repository_restored", repo=readable(request.repo), uid=peer.uid)
        return adopting

    async def _with_files(
        self, peer: Peer, journal: Journal | None, view: m.SourceView
    ) -> m.SourceView:
        """Add the files of kept history, and the source's config, hooks and description."""
        if journal is None:
            return view
        # The config and the hooks may hold secrets.
        if peer.is_admin or peer.uid == view.traits.owner:
            opened = await self._engine.source_files.open(journal.id, view.traits.owner)
            view = replace(view, files=opened)
        files = await self._engine.keeper.archives.files(journal.archive)
        return replace(
            view,
            journal=journal.id,
            bundles=[name for name in reversed(files) if is_bundle(name)],
            kept_lfs={oid: name for name in files if (oid := oid_in(name))},
        )

    async def _reading(self, peer: Peer, mirror_id: int | m.RuleTarget) -> target_relay.Reading:
        if isinstance(mirror_id, m.RuleTarget):
            return await self._rule_reading(peer, mirror_id)
        permissions.require_manager(peer, await permissions.fetch(self._db, peer, mirror_id))
        mirror, _ = await self._db.run(mirrors.get_for_attempt, mirror_id)
        if mirror is None:
            raise permissions.not_found(mirror_id)
        return partial(self._engine.reading_target, mirror)


def _targets(
    db: Connection,
    usable: Sequence[Mirror],
    wanted: Refs,
    journal: Journal | None,
    since: int | None = 0,
) -> list[m.TargetView]:
    """The mirrors' targets. The one that is known to have the most of `wanted` comes first."""
    found = []
    known = [(mirror, ledgers.load(db, mirror.id)) for mirror in usable]

    def was_dropped(name: bytes, value: bytes) -> bool:
        """Whether the drop of this value was bundled, or has reached one of the targets."""
        drop = ref_changes.next_drop(db, journal.id, name, value) if journal else None
        is_passed_on = any((name, value) in other.former for _, other in known)
        return is_passed_on or bool(drop and drop.bundle)

    for mirror, ledger in known:
        check, behind = ledger.notes.lfs, ledger.confirmed.items() - wanted.items()
        found.append(
            m.TargetView(
                f"mirror {mirror.id}",
                ledger.confirmed,
                mirror.options,
                mirror.active,
                mirror=mirror.id,
                has_no_lfs=_has_no_lfs(mirror, ledger),
                lacks_lfs=not mirror.options.lfs or bool(check and check.faults),
                dropped={name: value for name, value in behind if was_dropped(name, value)},
                purged=dict(ledger.notes.forgotten & behind),
                forgotten_at=ledger.notes.forgotten_at,
                is_public=bool(ledger.notes.visibility and ledger.notes.visibility.target_public),
                chain=chain_record(ledger.notes, since) if mirror.options.encrypt else None,
            )
        )

    def completeness(target: m.TargetView) -> tuple[int, bool, int]:
        equal = len(target.confirmed.items() & wanted.items())
        surplus = len(target.confirmed.keys() - wanted.keys())
        return equal, not target.lacks_lfs, -surplus if wanted else surplus

    return sorted(found, key=completeness, reverse=True)


def _has_no_lfs(mirror: Mirror, ledger: Ledger) -> bool:
    """Whether the history of the target's confirmed refs was searched, and has no LFS pointer."""
    check, chain = ledger.notes.lfs, ledger.notes.chain
    if not mirror.options.encrypt:
        return bool(check and not check.in_use and not check.skipped)
    lacks_none = bool(chain and chain.current and chain.current.lfs_missing == ())
    return lacks_none and not any(path.startswith(LFS_OBJECTS) for path in ledger.files)


def chain_record(notes: Notes, since: int | None = 0) -> ChainRecord:
    if (chain := notes.chain) is None:
        return ChainRecord()
    if chain.forgotten_at != notes.forgotten_at:  # no sync has acted on it yet
        chain = replace(chain, forgotten_below=chain.begun + 1)
    left = {Branch(chain.source_id, n).ref: why for n, why in not_yet_forgotten(chain).items()}
    current = chain.current or Generation(number=0, tip=b"")
    return ChainRecord(chain.source_id, current.number, current.tip, current.mac, left, since)


def _first_own_snapshot(db: Connection, journal: Journal, earlier: int) -> int | None:
    """From when the snapshots of the journal's path are known to be of its repository."""
    if earlier:
        return None
    return journal.begins_at if len(journals.at_path(db, journal.path)) > 1 else 0


def _guess(repo: Repository, targets: Sequence[m.TargetView]) -> SourceTraits:
    """The traits of a source that has no journal."""
    try:
        group = pwd.getpwuid(repo.owner).pw_gid
    except KeyError:
        group = repo.owner
    is_sha256 = any(len(value) == 64 for value in targets[0].confirmed.values())
    return SourceTraits(repo.owner, group, _USUAL_MODE, "sha256" if is_sha256 else "sha1")
