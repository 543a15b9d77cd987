"""When a mirror would publish a source that may be private."""

from msgspec.structs import replace

from mirrord.model.ledger import Notes, Visibility
from mirrord.model.mirror import Mirror, Options
from mirrord.model.refs import PublicMark


def with_source(notes: Notes, mirror: Mirror, mark: PublicMark) -> Visibility:
    """Add what the mirror and its source say now. Neither a mark nor a rule is ever forgotten."""
    known = notes.visibility or Visibility(synced_unchecked=notes.contacted)
    return replace(
        known,
        was_marked=known.was_marked or mark == "public",
        by_rule=known.by_rule or mirror.rule is not None,
    )


def with_answer(known: Visibility, public: bool | None, asked_for: tuple[float, str]) -> Visibility:
    """Earlier syncs to a target that is private have approved nothing."""
    unchecked = known.synced_unchecked and public is not False
    return replace(known, target_public=public, asked_for=asked_for, synced_unchecked=unchecked)


def needs_private_target(
    known: Visibility, options: Options, mark: PublicMark, *, replaced: bool
) -> bool:
    """`replaced`: another repository is at the path, for which nothing has been approved."""
    if mark == "public" or options.publish or (known.approved and not replaced):
        return False
    known_private = mark == "private" or known.was_marked
    return known_private or (known.by_rule and (replaced or not known.synced_unchecked))
