"""Runs reviews of kept history for the rest of the daemon.

A source is reviewed before any of its mirrors sends a drop, before `history` or a restore answers,
and in the background whenever its refs, its mirrors or its targets have changed.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress

import structlog
import trio

from mirrord.config import Settings
from mirrord.daemon.history import expiry, inventory, review
from mirrord.daemon.history.archive import Archives
from mirrord.daemon.history.background import DueReviews
from mirrord.daemon.history.review_state import ReviewState
from mirrord.daemon.logs import logging_failures
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.journal import Journal
from mirrord.model.mirror import Mirror, Repository
from mirrord.model.outcome import Outcome, Problem
from mirrord.model.refs import Hash, Update
from mirrord.model.restore_findings import KeptWork
from mirrord.model.source_state import Readable
from mirrord.repo.objects.reader import Objects
from mirrord.steady_clock import SteadyClock
from mirrord.store import confirmations, journals, mirrors, ref_changes, repositories
from mirrord.store.database import Connection, Database
from mirrord.text import readable, size

log = structlog.get_logger()

# A command that removes, disables or changes a mirror waits this many seconds for its review.
_COMMAND_WAIT = 10.0
_LARGEST_NAMED = 3


class Keeper:
    def __init__(
        self,
        db: Database,
        settings: Callable[[], Settings],
        clock: Callable[[], float],
        open_objects: Callable[[Repository, Hash, bool], AbstractContextManager[Objects]],
        read_source: Callable[[Repository], Awaitable[object]],
        due: DueReviews,
        nursery: trio.Nursery,
    ) -> None:
        """`read_source` raises a Failure unless the repository is there, with that owner."""
        self.archives = Archives(settings().state_dir, lambda: settings().history_size)
        self._db = db
        self._settings = settings
        self._clock, self._steady_clock = clock, SteadyClock(clock())
        self._open_objects = open_objects
        self._read_source = read_source
        self._due = due
        self._nursery = nursery
        # By archive: what did not fit; see `ReviewState.too_large`.
        self._too_large: dict[str, dict[frozenset[bytes], int]] = {}
        # By mirror: the drops that its running attempt is about to send.
        self._announced: dict[int, set[Update]] = {}
        # By path: the journals whose last review has set `ReviewState.awaits_sync`.
        self._awaiting_sync: dict[bytes, set[int]] = {}
        self._loss_listeners: list[Callable[[], None]] = []

    def listen_for_losses(self, listener: Callable[[], None]) -> None:
        """The listener is called when a review finds that kept work has gone before its expiry."""
        self._loss_listeners.append(listener)

    async def run_forever(self) -> None:
        await self._due.run_forever(self._review_path)

    def hurry(self, path: bytes) -> None:
        """Begin the review of this source now, if one is due. A sync is about to wait for it."""
        self._due.hurry(path)

    async def before_drops(
        self,
        journal: Journal,
        mirror_id: int,
        drops: Collection[Update],
        to_keep: Sequence[Update],
        objects: Objects,
    ) -> dict[Update, str]:
        """Make it safe for a mirror to send these drops, and keep the old values of `to_keep`.

        Returns those of `to_keep` that could not be kept, each with the cause.
        """
        if not self._settings().keep_history:
            return {}
        self._announced.setdefault(mirror_id, set()).update(drops)
        # The history of an earlier repository at this path can no longer rely on this target.
        await self._db.run_unsynced(confirmations.forget_for_others, journal.id, mirror_id)
        for other in await self._db.run(journals.at_path, journal.path):
            if other.id != journal.id:
                with logging_failures():
                    await self.review(other, recheck=True)
        async with self.archives.lock(journal.archive):
            state = self._new_review(journal, has_own_source=True, dropping=mirror_id)
            try:
                await review.classify(state, objects, drops)
                not_kept = await review.keep(state, objects, to_keep)
            except Failure as failure:
                # The archive cannot be read. An approval can still send the drops, so nothing may
                # rely on this target any more.
                await self._db.run(confirmations.note_loss, mirror_id)
                return dict.fromkeys(to_keep, failure.problem.message)
            self._note_result(state)
        cause = state.failure.problem.message if state.failure else "the source lacks its history"
        return dict.fromkeys(not_kept, cause)

    def after_attempt(
        self, mirror: Mirror, outcome: Outcome | None, *, target_changed: bool
    ) -> None:
        """`target_changed` says that the attempt has changed what the target is known to lack."""
        path = mirror.repo.path
        self._announced.pop(mirror.id, None)
        is_missing = (
            outcome and outcome.problem and outcome.problem.code in confirmations.TARGET_MISSING
        )
        if target_changed or is_missing or path in self._awaiting_sync:
            self._due.note_recheck(path)

    def note_edit(self, path: bytes) -> None:
        """A mirror of the source at this path has been changed."""
        self._due.note_recheck(path)

    async def complete_now(self, path: bytes) -> None:
        """Recheck a source's history, since its owner may delete the source next.

        A long review continues after this has returned.
        """
        done = trio.Event()

        async def recheck() -> None:
            with logging_failures():
                await self._review_path(path, recheck=True)
            done.set()

        self._nursery.start_soon(recheck)
        with trio.move_on_after(_COMMAND_WAIT):
            await done.wait()

    async def review(self, journal: Journal, *, recheck: bool) -> None:
        """Keep what a journal's open changes have dropped. With `recheck`, also check the rest."""
        async with self.archives.lock(journal.archive):
            current = await self._db.run(_journal_if_due, journal.id, recheck)
            if current is None:
                return
            repo, is_own = await self._find_source(current)
            state = self._new_review(current, has_own_source=is_own)
            if repo is None:
                await review.keep(state, None)
            else:
                with self._open_objects(repo, current.traits.hash, False) as objects:
                    if not (await review.classify(state, objects) or recheck):
                        return
                    await review.keep(state, objects)
            self._note_result(state)

    async def kept_work(self, journal: Journal) -> KeptWork:
        async with self.archives.lock(journal.archive):
            return await inventory.kept_work(self._db, self.archives, journal, self._times())

    async def note_damage(self, journal: Journal, tested: KeptWork, files: Collection[str]) -> bool:
        """Stop calling kept what needs these files, or files that have gone.

        Returns False, and does nothing, if the history is no longer the one that was `tested`.
        """
        async with self.archives.lock(journal.archive):
            if await inventory.kept_work(self._db, self.archives, journal, self._times()) != tested:
                return False
            await self.archives.mark_damaged(journal.archive, files)
        with logging_failures():
            await self.review(journal, recheck=True)
        return True

    async def expire(self) -> None:
        """Delete what has expired (see expiry.py), and have incomplete history reviewed again."""
        self.archives.recount()
        self._too_large = {archive: sets for archive, sets in self._too_large.items() if sets}
        await expiry.delete_expired(self._db, self.archives, self._times(), self._due.note_recheck)
        for path in await self._db.run(ref_changes.paths_with_open_changes):
            self._due.note_recheck(path)

    async def shortage(self) -> Problem | None:
        """A problem that names the sources which use the most space, if a lack of it does harm.

        It does while a mirror is held for it, or a bundle's prerequisites do not fit.
        """
        short = [archive for archive, sets in self._too_large.items() if sets]

        def does_harm(db: Connection) -> bool:
            return mirrors.has_error(db, Code.HISTORY_NOT_KEPT) or any(
                change.bundle
                for journal in journals.by_archive(db, short).values()
                for change in ref_changes.open_changes(db, journal.id)
            )

        if not short or not await self._db.run(does_harm):
            return None
        largest = await self.archives.largest(_LARGEST_NAMED)
        known = await self._db.run(journals.by_archive, [archive for archive, _ in largest])
        users = ", ".join(
            f"{readable(known[archive].path) if archive in known else archive} ({size(used)})"
            for archive, used in largest
        )
        return Problem(
            Code.HISTORY_NOT_KEPT,
            "kept history is short of space, so some dropped work is not kept"
            + (f"; the most is used by {users}" if users else ""),
            "Make room in state_dir, raise history_size and reload, or wipe one repository's "
            "history with `mirrorctl history REPO --forget`.",
        )

    async def _review_path(self, path: bytes, recheck: bool) -> None:
        load = journals.at_path if recheck else journals.with_open_changes
        for journal in await self._db.run(load, path):
            await self.review(journal, recheck=recheck)

    async def _find_source(self, journal: Journal) -> tuple[Repository | None, bool]:
        """The readable repository of the same owner at the journal's path, if there is one.

        Also returns whether it is the journal's own. It may instead be a copy on a new disk.
        """
        stored = await self._db.run(repositories.stored_at, journal.path)
        if stored is None:  # its last mirror has been removed
            repo = Repository(0, journal.path, journal.traits.owner, 0)
            with suppress(Failure):
                await self._read_source(repo)
                return repo, False
        elif isinstance(stored.state, Readable) and stored.repo.owner == journal.traits.owner:
            return stored.repo, stored.directory_id == journal.directory_id
        return None, False

    def _new_review(
        self, journal: Journal, *, has_own_source: bool, dropping: int | None = None
    ) -> ReviewState:
        return ReviewState(
            self._db,
            self.archives,
            journal,
            self._times(),
            has_own_source,
            self._announced,
            self._too_large.setdefault(journal.archive, {}),
            self._tell_of_loss,
            dropping,
        )

    def _tell_of_loss(self) -> None:
        for listener in self._loss_listeners:
            listener()

    def _times(self) -> expiry.Times:
        return expiry.Times(self._clock(), self._steady_clock(), self._settings().keep_history)

    def _note_result(self, state: ReviewState) -> None:
        journal = state.journal
        if state.failure:
            log.warning("history_not_kept", repo=readable(journal.path), error=str(state.failure))
        awaiting = self._awaiting_sync.pop(journal.path, set()) - {journal.id}
        if awaiting := awaiting | ({journal.id} if state.awaits_sync else set()):
            self._awaiting_sync[journal.path] = awaiting


def _journal_if_due(db: Connection, journal_id: int, recheck: bool) -> Journal | None:
    """The journal as it is now, if a review has anything to do there."""
    is_due = ref_changes.has_open(db, journal_id) or (
        recheck and ref_changes.has_bundled(db, journal_id)
    )
    return journals.get(db, journal_id) if is_due else None
