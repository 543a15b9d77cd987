"""All that the planner knows when it decides."""

from msgspec import Struct

from mirrord.model.codes import Fault
from mirrord.model.ledger import Ledger, Rejection
from mirrord.model.mirror import Divergent
from mirrord.model.refs import Refs, Snapshot, Update
from mirrord.policy.refs.scope import Scope


class Facts(Struct):
    """Answers from the source's object database."""

    present: set[bytes] = set()
    # (ancestor, descendant)
    forward: set[tuple[bytes, bytes]] = set()
    # Ids whose history could not be read, and why.
    unreadable: dict[bytes, str] = {}
    # Another repository is at the source's path.
    other_folder: bool = False
    # Many mirrored commits would go, and none would stay in common.
    other_history: bool = False


class PlanInputs(Struct, frozen=True):
    source: Snapshot
    target: Refs
    scope: Scope
    ledger: Ledger
    facts: Facts
    divergent: Divergent
    now: float
    # Refusals that stand for now: their updates are not to be sent again.
    refused: dict[bytes, Rejection] = {}
    # Refs that are not to be sent for now, whatever their update, each with a code and a reason.
    deferred: dict[bytes, Fault] = {}
    # The target is public, and the source may be private.
    would_publish: bool = False
    # Whether the target can be made to name its symbolic refs.
    reveals_symrefs: bool = True


def differences(source: Snapshot, target: Refs, scope: Scope) -> list[Update]:
    names = {name for name, _ in source.refs.items() ^ target.items()}
    return [
        Update(name, target.get(name), source.refs.get(name))
        for name in sorted(filter(scope.covers, names))
    ]
