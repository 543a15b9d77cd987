"""Interprets rejections, and bounds the search for the refs that got a whole push rejected."""

import re
from collections.abc import Sequence

from mirrord.model.refs import Update
from mirrord.text import readable

# Halving finds one ref among 100,000 in 34 pushes.
MAX_EXTRA_PUSHES = 40
# The lower bound applies until the target accepts a ref, since it may be rejecting everything.
MAX_FRUITLESS_PUSHES = 20
# A retry pushes this many refs alone again, out of those that were rejected alone before.
MAX_RETESTS = 5
# The search also ends once this much has been uploaded and rejected.
MAX_REJECTED_BYTES = 256 * 2**20

# receive-pack gives these reasons for one ref at a time, so there is nothing to narrow down.
_PER_REF_REASONS = re.compile(
    r"hook declined|non-fast-forward|funny refname|deny (updating|deleting) a hidden ref"
    r"|deletion (of the current branch )?prohibited|branch is currently checked out"
)
# The word that most forges use, then the messages of GitHub's rulesets, Azure DevOps, Bitbucket
# and gitolite.
_PROTECTED = re.compile(
    r"protected|rule violations|TF402455|TF401027"
    r"|Permission denied to (update|delete) branch|DENIED by",
    re.IGNORECASE,
)
_LOCK_FAILURE = re.compile(r"failed to (update ref|lock|delete)|(cannot|unable to) lock")


def in_doubt(group: Sequence[Update], rejected: dict[bytes, str]) -> list[Update]:
    """Return the updates that may have been rejected only because of another ref in the push."""
    if len(group) == 1 or any(update.name not in rejected for update in group):
        return []
    return [update for update in group if not _is_about_one_ref(rejected[update.name])]


def _is_about_one_ref(reason: str) -> bool:
    return bool(_PER_REF_REASONS.fullmatch(reason)) or is_lock_failure(reason)


def may_narrow(extra_pushes: int, rejected_bytes: int, *, fruitful: bool) -> bool:
    """Whether an attempt may split another push. `fruitful`: the target has accepted some refs."""
    most = MAX_EXTRA_PUSHES if fruitful else MAX_FRUITLESS_PUSHES
    return extra_pushes < most and rejected_bytes < MAX_REJECTED_BYTES


def is_lock_failure(reason: str) -> bool:
    """Whether another process had locked the ref. Such a rejection soon passes."""
    return bool(_LOCK_FAILURE.match(reason))


def split(group: Sequence[Update], output: str) -> tuple[Sequence[Update], Sequence[Update]]:
    """Split a push in two. If the target's output names some refs, they form the second push."""
    mentioned = {word.rstrip(".") for word in re.split(r"[\s'\"`:,;()]+", output)}
    named = {update for update in group if readable(update.name) in mentioned}
    if 0 < len(named) < len(group):
        return [u for u in group if u not in named], [u for u in group if u in named]
    middle = len(group) // 2
    return group[:middle], group[middle:]


def protects_default_branch(reason: str) -> bool:
    return bool(re.search(r"(current|default) branch", reason))


def protects_branch(reason: str) -> bool:
    return bool(_PROTECTED.search(reason))
