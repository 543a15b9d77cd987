"""Divides the limit of open files among the parts of the daemon."""

import resource

from msgspec import Struct
from msgspec.structs import replace

from mirrord.config import Settings

# For the database, the event loops, the listeners, the sweep, alerts and a backup.
_RESERVED = 40
# An attempt has a connection, a reader, the pipes of two gits, a spool, and either a starting git
# or LFS uploads.
_PER_ATTEMPT = 13
# One that a mirror keeps for its next sync, and a spare one from a restore or a comparison.
_PER_CACHED_CONNECTION = 2


class FileBudget(Struct, frozen=True):
    """How many of each may be open at once."""

    # The limit of open files itself.
    limit: int
    attempts: int
    cached_connections: int
    socket_connections: int
    http_connections: int

    @classmethod
    def of_this_process(cls) -> "FileBudget":
        return cls.of(resource.getrlimit(resource.RLIMIT_NOFILE)[0])

    @classmethod
    def of(cls, limit: int) -> "FileBudget":
        sixteenth = max(0, limit - _RESERVED) / 16
        return cls(
            limit=limit,
            attempts=max(1, int(9 * sixteenth / _PER_ATTEMPT)),
            cached_connections=int(2 * sixteenth / _PER_CACHED_CONNECTION),
            socket_connections=min(max(4, int(4 * sixteenth)), 4096),
            http_connections=min(max(2, int(sixteenth)), 128),
        )

    def clamp(self, settings: Settings) -> Settings:
        """Lowers the concurrency to what fits. One host then gets three quarters of it at most."""
        if settings.concurrency <= self.attempts:
            return settings
        per_host = min(settings.concurrency_per_host, max(1, self.attempts * 3 // 4))
        return replace(settings, concurrency=self.attempts, concurrency_per_host=per_host)
