"""Whether the repository at a mirror's path is the one that the mirror was made for."""

from mirrord.model.codes import Code
from mirrord.model.ledger import Ledger
from mirrord.model.refs import BY_INODE_ALONE, Snapshot
from mirrord.policy.refs.scope import Scope

# In the place of a folder's id: the mirror was another repository's, so only a person can adopt.
OTHER_REPOSITORY = "other"
# A history of this many commits is not replaced by an unrelated one without approval.
MIN_COMMITS = 10


def is_lasting(folder: str) -> bool:
    """Whether no later folder can get the same id."""
    return folder != OTHER_REPOSITORY and not folder.endswith(BY_INODE_ALONE)


def is_same_source(ledger: Ledger, source: Snapshot, scope: Scope) -> bool | None:
    """None if folders cannot tell. It is then the same if it has any tip that was mirrored."""
    known = ledger.notes.folder
    if known == source.folder and is_lasting(known):
        return True
    # A release that kept no folders saw a replaced source as one that had lost work.
    hold = ledger.notes.hold
    suspect = known is None and hold and any(c == Code.SOURCE_LOST_WORK for c, _ in hold.causes)
    if known in (None, source.folder) and not suspect:
        return (
            True if not ledger.confirmed or ledger.confirmed.items() & source.refs.items() else None
        )
    if known == OTHER_REPOSITORY:
        return False
    # A copy on a new disk has exactly the refs that were last mirrored.
    differing = ledger.confirmed.items() ^ source.refs.items()
    return any(map(scope.covers, source.refs)) and not any(scope.covers(n) for n, _ in differing)
