"""What the parts of one attempt share."""

from collections.abc import Collection, Sequence
from typing import Protocol

from msgspec import Struct

from mirrord.model.ledger import Entry
from mirrord.model.mirror import Mirror
from mirrord.model.refs import Refs, Snapshot, Update
from mirrord.model.restore_test import TargetDamage
from mirrord.repo.objects.reader import Objects
from mirrord.sync.ledger_writer import LedgerWriter
from mirrord.sync.params import AttemptParams
from mirrord.sync.push.tracker import PushTracker
from mirrord.sync.session import TargetSession
from mirrord.sync.slot import Slot


class DaemonServices(Protocol):
    """What the daemon does for an attempt."""

    async def record(self, entry: Entry) -> None: ...

    async def note_login(self, host_key: str | None, *, worked: bool) -> None: ...

    async def reread_source(self) -> Snapshot: ...

    async def is_site_held(self, *, drops_default_branch: bool) -> bool:
        """Whether the site-wide hold is on, counting this source's drop if it has one."""

    async def repair_due(self) -> TargetDamage | None:
        """What the last restore test has found, if no repair has been tried since."""

    async def note_repair(self) -> None: ...

    async def source_once_had(self, directory: str, refs: Refs) -> list[bytes]:
        """The names of those refs that once had these values, by the source's journal."""

    def begin_keeping(self) -> None:
        """Have what the source has dropped kept now, so that `keep_history` has less to do."""

    async def keep_history(
        self, directory: str, drops: Collection[Update], to_keep: Sequence[Update], objects: Objects
    ) -> dict[Update, str]:
        """Prepare kept history for the `drops`, and keep the old values of those in `to_keep`.

        Returns those that could not be kept, each with the cause.
        """


class AttemptContext(Struct, frozen=True):
    mirror: Mirror
    session: TargetSession
    objects: Objects
    daemon: DaemonServices
    slot: Slot
    params: AttemptParams
    writer: LedgerWriter
    tracker: PushTracker

    async def wait_for_rate_limit(self) -> None:
        """Wait until the rate limit allows a push."""
        if not self.slot.may_push:
            await self.session.remote.make_idle()
            await self.slot.wait_for_rate_limit()
