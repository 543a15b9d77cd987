"""Names the copies of foreign values that mirrord saves on the target before it drops them.

A copy is refs/mirrord/rescued/TIME-ID/ORIGINAL_NAME. The name says all there is to know, so mirrord
keeps no record of its own.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import Struct

from mirrord.model.refs import Refs, Update

PREFIX = b"refs/mirrord/rescued/"
_STAMP = "%Y%m%dT%H%M%SZ"
_NAME = re.compile(re.escape(PREFIX) + rb"(\d{8}T\d{6}Z)-[0-9a-f]{12}/(.+)")


class Rescued(Struct, frozen=True):
    """A copy on the target: `ref` keeps the `value` that the ref `original` had at time `at`."""

    ref: bytes
    original: bytes
    value: bytes
    at: float


def copy_update(update: Update, now: float) -> Update:
    """The update that creates a copy of the value that `update` would drop."""
    assert update.old is not None
    stamp = datetime.fromtimestamp(now, UTC).strftime(_STAMP).encode()
    return Update(b"%s%s-%s/%s" % (PREFIX, stamp, update.old[:12], update.name), None, update.old)


def mark_at(when: float, number: int = 0) -> str:
    """Text that sorts by the time of a rescue, then by the number of copies with that time."""
    return f"{datetime.fromtimestamp(when, UTC).strftime(_STAMP)} {number:09}"


def newest_mark(copies: Sequence[Rescued]) -> str | None:
    """Text that sorts higher after each new rescue. None if there are no copies."""
    newest = max((copy.at for copy in copies), default=None)
    return None if newest is None else mark_at(newest, sum(copy.at == newest for copy in copies))


def rescued_refs(target: Refs) -> list[Rescued]:
    """The copies among the target's refs."""
    found = []
    for name, value in target.items():
        if name.startswith(PREFIX) and (match := _NAME.fullmatch(name)):
            with suppress(ValueError):  # digits that are no date: not a name that mirrord made
                at = datetime.strptime(match[1].decode(), _STAMP).replace(tzinfo=UTC)
                found.append(Rescued(name, match[2], value, at.timestamp()))
    return found
