"""Finding which refs a target objects to, when it turns down a whole push."""

import re
from collections.abc import Sequence

from mirrord.model import Update
from mirrord.text import readable

# Halving finds one ref among 100,000 in 34 pushes.
MAX_EXTRA_PUSHES = 40
# Narrowing also ends once this much has been uploaded in vain.
MAX_REFUSED_BYTES = 256 * 2**20

# receive-pack gives these for one ref at a time, so there is nothing to narrow down.
_OWN_VERDICTS = re.compile(
    r"hook declined|non-fast-forward|funny refname|deny (updating|deleting) a hidden ref"
    r"|deletion (of the current branch )?prohibited|branch is currently checked out"
)
_LOCK_TROUBLE = re.compile(r"failed to (update ref|lock|delete)|(cannot|unable to) lock")


def refused_as_a_whole(group: Sequence[Update], refusals: dict[bytes, str]) -> bool:
    reasons = {refusals.get(update.name) for update in group}
    if len(group) == 1 or len(reasons) > 1:
        return False
    reason = reasons.pop()
    return reason is not None and not _OWN_VERDICTS.fullmatch(reason) and not is_passing(reason)


def is_passing(reason: str) -> bool:
    """A lock that another process holds, rather than a decision."""
    return bool(_LOCK_TROUBLE.match(reason))


def split(group: Sequence[Update], words: str) -> tuple[Sequence[Update], Sequence[Update]]:
    """Two smaller pushes. Refs that the target's words name go last, on their own."""
    mentioned = {word.rstrip(".") for word in re.split(r"[\s'\"`:,;()]+", words)}
    named = {update for update in group if readable(update.name) in mentioned}
    if 0 < len(named) < len(group):
        return [u for u in group if u not in named], [u for u in group if u in named]
    middle = len(group) // 2
    return group[:middle], group[middle:]


def protects_default_branch(reason: str) -> bool:
    return bool(re.search(r"(current|default) branch", reason))
