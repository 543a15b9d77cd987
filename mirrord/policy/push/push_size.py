"""How large a push may be, and what a target's refusal says about that."""

import hashlib
import os
import re
from collections.abc import Sequence

from mirrord.model.ledger import Notes, OversizedCommit
from mirrord.model.mirror import Mirror
from mirrord.model.refs import Update
from mirrord.policy.net.url import parse_url
from mirrord.policy.push import rejections
from mirrord.text import readable

TEMPORARY_REFS = b"refs/mirrord/tmp/"
# A step's size is estimated from the source's disk, and a pack of it can come out larger.
_FILL = 0.8
# A push under this fits in a pipe's buffer: no gateway or hook balks at its size.
LARGE = 64 * 1024
# Under this, one cut proves too little, and a second try costs little.
CHEAP_TO_REPEAT = 32 * 2**20
_SMALLEST_LIMIT = 5000
# The target may have been given a higher limit since.
_LIMIT_LASTS = 30 * 86400.0
# A limit that was guessed from cuts may come from a bad minute, above all if it is tiny.
_GUESS_LASTS = 86400.0
_SMALLEST_GUESS = 256 * 1024
OVERSIZED_LASTS = 86400.0
MAX_OVERSIZED = 20

# git's words, which most forges pass on, and those of Azure DevOps.
_PUSH_SIZE = re.compile(r"exceeds maximum allowed size|limit for pushes|push is too large", re.I)
_ANY_SIZE = re.compile(r"(?<![a-z_-])(size|large|larger|big|bigger|huge|[MG]i?B)(?![a-z_-])", re.I)


def budget_under(limit: int) -> int:
    return int(limit * _FILL)


def limit_for(notes: Notes, most: int, now: float) -> int:
    limit, until = notes.push_limit or (most, now)
    return min(limit, most) if 0 < until - now <= _LIMIT_LASTS else most


def lesson(limit: int, now: float, *, sure: bool) -> tuple[int, float] | None:
    """What to remember of a limit that worked."""
    if sure:
        return max(limit, _SMALLEST_LIMIT), now + _LIMIT_LASTS
    return (limit, now + _GUESS_LASTS) if limit >= _SMALLEST_GUESS else None


def standing_obstacles(notes: Notes, now: float) -> dict[bytes, OversizedCommit]:
    return {commit: o for commit, o in notes.obstacles.items() if abs(now - o.at) < OVERSIZED_LASTS}


def blames_push_size(output: str) -> bool:
    return bool(_PUSH_SIZE.search(output))


def may_blame_file_size(output: str, updates: Sequence[Update]) -> bool:
    """A word in a path, a link or a ref's name does not count."""
    names = {readable(update.name).rpartition("/")[2] for update in updates}
    plain = (
        word for word in output.split() if "/" not in word and word.strip("'\"`.,:;()") not in names
    )
    return any(map(_ANY_SIZE.search, plain)) and not rejections.protects_branch(output)


def temporary_prefix(mirror: Mirror, notes: Notes) -> bytes:
    """Not from the id: another daemon has the same ids, and a mirror that is added again not."""
    names = mirror.repo.path + b"\0" + os.fsencode(parse_url(mirror.url).identity)
    return notes.step_prefix or b"%s%s/" % (
        TEMPORARY_REFS,
        hashlib.sha256(names).hexdigest()[:16].encode(),
    )


def temporary_refs_for(tips: set[bytes], prefix: bytes) -> Sequence[Update]:
    """Named after their commits, so that they are only ever created and deleted."""
    return [Update(prefix + tip, None, tip) for tip in sorted(tips)]
