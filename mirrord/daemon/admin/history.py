"""Shows the history of one source or of many, and forgets it."""

import math
from contextlib import AsyncExitStack

import structlog
from msgspec.structs import asdict, replace

from mirrord import tally
from mirrord.control import messages as m
from mirrord.daemon.admin import permissions
from mirrord.daemon.admin.edits import Edit, Edits
from mirrord.daemon.admin.permissions import Peer
from mirrord.daemon.engine.assembly import Engine
from mirrord.errors import BadInput, NotFound
from mirrord.model.codes import Code
from mirrord.model.journal import HEAD, LAGGING, ChangeState, Journal, RefChange
from mirrord.model.ledger import Entry
from mirrord.model.mirror import Mirror
from mirrord.model.refs import BRANCHES, TAGS
from mirrord.policy.refs.scope import is_journaled
from mirrord.repo import blocking
from mirrord.repo.identity import directory_id_at
from mirrord.repo.locate import is_git_dir
from mirrord.store import alerts, confirmations, journals, ledgers, mirrors, ref_changes
from mirrord.store.database import Connection, Database
from mirrord.text import precise_time, readable

log = structlog.get_logger()

_PAGE = 2000
# Each page of drops looks up all the chosen mirrors, so these pages are larger.
_DROPS_PAGE = 20_000
_WHY_NOT_KEPT = {
    ChangeState.TO_KEEP: "it could not be stored in full yet",
    ChangeState.UNCOVERED: "no mirror covers this ref",
    ChangeState.LOST: "some of what it needs is gone",
}


class HistoryService:
    def __init__(self, db: Database, engine: Engine, edits: Edits) -> None:
        self._db = db
        self._engine = engine
        self._edits = edits

    async def find(
        self, peer: Peer, source: m.Source, earlier: int, *, reviewed: bool = True
    ) -> Journal:
        """The journal of the repository at this path, or of the last one there if it has gone.

        `earlier` selects the nth repository that was at the path before. With `reviewed`, the
        states of the journal's changes are brought up to date first.
        """
        path, known = await self._visible(peer, source)
        directory_id = await blocking.on_own_thread(
            lambda: directory_id_at(path) if is_git_dir(path) else None
        )
        own = next((j for j in known if directory_id in (None, j.directory_id)), None)
        others = [journal for journal in known if journal is not own]
        if journal := next(iter(others[earlier - 1 :]), None) if earlier else own:
            if reviewed:
                await self._engine.keeper.review(journal, recheck=True)
            return journal
        if others and not earlier:
            cause = f"the repository at {readable(path)} has no history of its own"
            raise NotFound(
                Code.NOT_FOUND, cause, "For the one that was there before, add --earlier."
            )
        raise _not_found(path)

    async def show(self, peer: Peer, request: m.History) -> m.HistoryPage:
        is_first_page = request.before == m.History(request.source).before
        journal = await self.find(peer, request.source, request.earlier, reviewed=is_first_page)
        name = request.ref and await self._db.run(full_name, journal, request.ref)
        since = round(request.since * 1000)
        changes = await self._db.run(
            ref_changes.page, journal.id, name, since, request.before, _PAGE
        )
        return m.HistoryPage(
            readable(journal.path),
            precise_time(journal.begins_at),
            list(map(_view, changes)),
            changes[-1].id if len(changes) == _PAGE else None,
        )

    async def drops(self, peer: Peer, request: m.Drops) -> m.DropsPage:
        """The first page brings the sources' journals up to date, as `show` does for one."""
        chosen = set(await permissions.select(self._db, peer, request.selection))
        repos = await self._db.run(mirrors.select, request.selection)
        paths = {repo.path for number, repo in repos.items() if number in chosen}
        if request.before == m.Drops().before:
            tracked = [each for each in map(self._engine.sources.at, sorted(paths)) if each]
            await self._engine.sweep.read_changed(tracked)
            with_open = await self._db.run(ref_changes.paths_with_open_changes)
            for path in tally.each(paths.intersection(with_open), "histories reviewed"):
                for journal in await self._db.run(journals.with_open_changes, path):
                    await self._engine.keeper.review(journal, recheck=False)

        def load(db: Connection) -> m.DropsPage:
            rows = ref_changes.drops_page(
                db, round(request.since * 1000), request.before, _DROPS_PAGE
            )
            visible = {
                journal.id: journal
                for journal in (journals.get(db, number) for number in {row[0] for row in rows})
                if journal and journal.path in paths and permissions.may_see(peer, journal)
            }
            found = [
                _drop_view(visible[number], change)
                for number, change in rows
                # What a lagging target has dropped is no change of the source.
                if number in visible and not change.update.name.startswith(LAGGING)
            ]
            return m.DropsPage(found, rows[-1][1].id if len(rows) == _DROPS_PAGE else None)

        return await self._db.run(load)

    async def forget(self, peer: Peer, source: m.Source) -> m.ForgetView:
        """Wipe what is kept for all the repositories that were at this path.

        Their mirrors are queued, to delete the copies on their targets.
        """
        path, known = await self._visible(peer, source)
        archives, freed = self._engine.keeper.archives, 0
        # After the database was restored from a backup, some archives may have no journal.
        names = {j.archive for j in known} | set(
            await archives.of_source(path) if peer.is_admin else ()
        )
        mirror_ids = await permissions.managed(self._db, peer, path)
        if not (names or mirror_ids):
            raise _not_found(path)

        def write(edit: Edit) -> int:
            # A source that has been moved is still found by its directory's id.
            of_source = [
                each for j in known for each in mirrors.of_directory(edit.db, j.directory_id)
            ]
            for mirror in (*mirrors.at_path(edit.db, path), *of_source):
                if not permissions.may_manage(peer, mirror):
                    to = f"forget this history, since mirror {mirror.id} is an administrator's"
                    permissions.require_admin(peer, to)
            for mirror in mirrors.get_many(edit.db, mirror_ids):
                edit.record(mirror, _forgetting(edit, mirror))
            edit.removes_secret = True
            alerts.note_forgotten(edit.db, path, peer.uid)
            for journal in known:
                confirmations.forget_journal(edit.db, journal.id)
            return sum(ref_changes.forget(edit.db, j.id, round(edit.now * 1000)) for j in known)

        async with AsyncExitStack() as locks:
            for name in sorted(names):
                await locks.enter_async_context(archives.lock(name))
            changes = await self._edits.commit(write)
            for name in names:
                freed += await archives.wipe(name)
        log.warning("history_forgotten", repo=readable(path), changes=changes, uid=peer.uid)
        return m.ForgetView(readable(path), changes, freed, mirror_ids)

    async def _visible(self, peer: Peer, source: m.Source) -> tuple[bytes, list[Journal]]:
        """The source's path as mirrord knows it, and the journals there that the peer may see.

        The source is read first, so that the journals include its latest change.
        """
        sources = self._engine.sources
        path = (
            source
            if isinstance(source, bytes)
            else (await permissions.fetch(self._db, peer, source)).repo.path
        )
        for place in (sources.known_path(path), path + b"/.git"):
            tracked = sources.at(place)
            if tracked and (peer.is_admin or tracked.repo.owner == peer.uid):
                await sources.check(tracked)
            known = await self._db.run(journals.at_path, place)
            if visible := [journal for journal in known if permissions.may_see(peer, journal)]:
                return place, visible
        return path, []


def full_name(db: Connection, journal: Journal, typed: bytes) -> bytes:
    """The ref that a name such as `main` or `v1.0` stands for."""
    if typed == HEAD or typed.startswith(b"refs/"):
        return typed
    names = [prefix + typed for prefix in (BRANCHES, TAGS, b"refs/")]
    present = journals.seen_among(db, journal.id, names)
    known = [
        name for name in names if name in present or ref_changes.has_name(db, journal.id, name)
    ]
    if len(known) > 1:
        both = " or ".join(map(readable, known))
        raise BadInput(Code.BAD_USAGE, f"{readable(typed)} may mean {both}", "Give the full name.")
    if not known:
        raise NotFound(Code.NOT_FOUND, f"the history has no branch or tag {readable(typed)}")
    return known[0]


def _forgetting(edit: Edit, mirror: Mirror) -> Entry:
    """The ledger entry that makes a mirror delete its kept refs or snapshots, and purged values."""
    ledger = ledgers.load(edit.db, mirror.id)
    journal = journals.of_directory(edit.db, mirror.repo.path, ledger.notes.directory_id)
    seen = journals.seen_refs(edit.db, journal.id) if journal else {}
    purged = {*ledger.confirmed.items(), *ledger.sent} - seen.items()
    if mirror.options.encrypt:
        # A snapshot also has refs that the journal leaves out.
        purged = {(name, value) for name, value in purged if is_journaled(name)}
    # Round up, as the time in a kept ref's name is, and stay later than the last `forget`.
    at = max(math.ceil(edit.now), ledger.notes.forgotten_at + 1)
    return Entry(notes=replace(ledger.notes, forgotten_at=at, forgotten=frozenset(purged)))


def _view(change: RefChange) -> m.ChangeView:
    update = change.update
    old, new = (value and readable(value) for value in (update.old, update.new))
    return m.ChangeView(
        precise_time(change.at),
        readable(update.name),
        old or None,
        new or None,
        change.action or "unknown",
        change.state is ChangeState.KEPT,
        _why_not_kept(change),
    )


def _drop_view(journal: Journal, change: RefChange) -> m.DropView:
    return m.DropView(
        **asdict(_view(change)),
        repo=readable(journal.path),
        of_default_branch=change.update.name == journal.traits.default_branch,
    )


def _why_not_kept(change: RefChange) -> str | None:
    if change.state is ChangeState.LOST and not change.bundle:
        return "it was never stored"
    return _WHY_NOT_KEPT.get(change.state)


def _not_found(path: bytes) -> NotFound:
    return NotFound(
        Code.NOT_FOUND,
        f"the history of {readable(path)} was not found",
        "A repository has one from its first sync on. `mirrorctl status` lists yours.",
    )
