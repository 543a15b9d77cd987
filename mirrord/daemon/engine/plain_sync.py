"""The kind of attempt that makes a target's refs equal its source's.

It runs the attempt of `sync/`, which knows no SQL, queue or forge, and does those parts for it.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial

from mirrord.daemon.engine.attempt_kind import AttemptInputs
from mirrord.daemon.engine.attempt_services import (
    AttemptServices,
    RunAttempt,
    repeat_attempt,
    run_attempt,
)
from mirrord.daemon.engine.environment import CurrentSettings
from mirrord.daemon.engine.forge_access import ForgeAccess
from mirrord.daemon.engine.target_setup import TargetSetup
from mirrord.daemon.history.keeper import Keeper
from mirrord.daemon.sources.reader import Sources
from mirrord.daemon.sync_queue import SyncQueue
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Outcome
from mirrord.model.refs import Refs, Update
from mirrord.repo.objects.reader import Objects
from mirrord.store import (
    confirmations,
    journals,
    ref_changes,
    site_hold,
)
from mirrord.store.database import Connection, Database
from mirrord.sync.attempt import Attempt
from mirrord.sync.ledger_writer import LedgerWriter


class PlainSync:
    """An `AttemptKind`."""

    def __init__(
        self,
        db: Database,
        settings: CurrentSettings,
        sync_queue: SyncQueue,
        sources: Sources,
        keeper: Keeper,
        forges: ForgeAccess,
    ) -> None:
        self._settings = settings
        self._keeper = keeper
        self._forges = forges
        self._new_services = partial(_DaemonServices, db, sync_queue, sources, keeper)

    async def run(self, inputs: AttemptInputs) -> Outcome:
        mirror, session = inputs.mirror, inputs.session
        if mirror.options.encrypt:
            raise Failure(Code.INTERNAL_ERROR, "an encrypted mirror must not send plain refs")
        services = self._new_services(mirror, inputs.permit)
        writer = LedgerWriter(session.ledger, services.record)
        setup = TargetSetup(self._forges, self._settings(), mirror, session, writer)

        async def attempt(given: AttemptInputs) -> Outcome:
            one = Attempt(mirror, session, given.objects, services, given.slot, given.params)
            return await one.run(given.source)

        outcome, lfs_check = None, writer.notes.lfs
        try:
            stopped = await services.prepare_target(setup, inputs)
            outcome = stopped or await _run_with_setup(setup, attempt, inputs)
        finally:
            changed = services.target_has_lost or writer.notes.lfs != lfs_check
            self._keeper.after_attempt(mirror, outcome, target_changed=changed)
        return outcome


async def _run_with_setup(
    setup: TargetSetup, attempt: RunAttempt, inputs: AttemptInputs
) -> Outcome:
    source, params = inputs.source, inputs.params
    outcome = await run_attempt(setup, inputs, attempt)
    if await setup.follow_default_branch(source, params, outcome) and outcome.result != "synced":
        # The target's former default branch can be deleted only now.
        outcome = await repeat_attempt(inputs, attempt, outcome)
    if outcome.coverage:
        await setup.note_who_can_read(params)
    return outcome


class _DaemonServices(AttemptServices):
    """Implements the attempt's `DaemonServices`."""

    async def is_site_held(self, *, drops_default_branch: bool) -> bool:
        # One transaction counts and asks, so that attempts which run together cannot all pass.
        def count_and_ask(db: Connection, now: float) -> bool:
            if drops_default_branch:
                site_hold.note_drop(db, self._mirror.repo.id, now)
            return site_hold.is_on(db, now)

        return await self._db.run_unsynced(count_and_ask, self._queue.clock())

    async def source_once_had(self, directory: str, refs: Refs) -> list[bytes]:
        def find(db: Connection) -> list[bytes]:
            journal = journals.of_directory(db, self._mirror.repo.path, directory)
            return ref_changes.once_had(db, journal.id, refs) if journal else []

        return await self._db.run(find)

    def begin_keeping(self) -> None:
        self._keeper.hurry(self._mirror.repo.path)

    async def keep_history(
        self, directory: str, drops: Collection[Update], to_keep: Sequence[Update], objects: Objects
    ) -> dict[Update, str]:
        repo = self._mirror.repo
        journal = await self._db.run(journals.of_directory, repo.path, directory)
        if journal is None:
            # The mirror has accepted this directory only after the last reading.
            await self._sources.read(self._sources.tracked(repo), math.inf, thorough=True)
            journal = await self._db.run(journals.of_directory, repo.path, directory)
        if journal is None:
            # With no journal, an approved drop gets no review, so record the loss now.
            await self._db.run(confirmations.note_loss, self._mirror.id)
            return dict.fromkeys(to_keep, "the source has just been replaced")
        return await self._keeper.before_drops(journal, self._mirror.id, drops, to_keep, objects)
