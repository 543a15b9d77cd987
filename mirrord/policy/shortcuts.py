"""Decides whether each of a sync's three shortcuts applies.

Each function returns why its shortcut does not apply, or None if it does. A sync gives the same
result with or without them. Its log line has the first one's answer, as `way`.
"""

from collections.abc import Sequence

from msgspec import Struct

from mirrord.model.refs import Hash, Step


class CachedPush(Struct, frozen=True, kw_only=True):
    """The circumstances of a push from a cached reading; see sync/cached_reading.py."""

    # There is a cached reading, with the same kind of hash as the source.
    has_reading: bool
    # Over SSH, unless a receive-pack is waiting: a new one begins with a reading anyway.
    must_start_receive_pack: bool
    has_push_options: bool
    lost_last_report: bool
    has_open_updates: bool
    is_rereading: bool
    is_rate_limited: bool
    # A hold on the ledger stops every step, and only a plan from a real reading lifts it.
    is_held: bool
    is_first_contact: bool
    needs_private_target: bool
    # The most refs that the target is known to accept in one push.
    max_refs: int


def why_not_push_from_cache(
    push: CachedPush, planned: Sequence[Step] = (), to_send: Sequence[Step] | None = None
) -> str | None:
    """Whether to push without reading the target first; see sync/cached_reading.py.

    Call this first with no steps, to avoid making a plan that cannot be used. Then call it with all
    the `planned` steps, and those of them that the push would send.
    """
    obstacles = {
        "there is no cached reading": not push.has_reading,
        "no receive-pack is waiting on the target": push.must_start_receive_pack,
        "only a fresh reading shows whether push options are supported": push.has_push_options,
        "the last push got no report": push.lost_last_report,
        "an earlier push may still land": push.has_open_updates,
        "the attempt only checks whether a push has landed": push.is_rereading,
        "the rate limit allows no push yet": push.is_rate_limited,
        "the mirror is held": push.is_held,
    }
    if to_send is not None:
        drops = any(s.drops and s.verdict in ("send", "rescue", "hold") for s in planned)
        creates = any(step.action == "create" for step in to_send)
        obstacles |= {
            "this is the first sync": push.is_first_contact,
            "the cached reading shows nothing to send": not to_send,
            "there are too many refs for one push": len(to_send) > push.max_refs,
            # Before any drop, the holds must judge the target as it is without the new refs.
            "a ref would be deleted or rewound": drops,
            # No old id guards a new ref, and the target may have been created again as public.
            "a new ref could land on a public target": creates and push.needs_private_target,
        }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def why_not_share_pack(*, fits_in_memory: bool, has_spool: bool) -> str | None:
    """Whether mirrors that need the same pack can send one build; see repo/objects/packs.py."""
    if not (fits_in_memory or has_spool):
        return "the pack is too large for memory, and state_dir has no room for it"
    return None


def why_not_read_without_git(hash_name: Hash, *, has_landlock: bool) -> str | None:
    """Whether the reader of small commits may be asked; see repo/objects/confined.py."""
    if hash_name != "sha1":
        return "the reader knows only SHA-1"
    if not has_landlock:
        # libgit2 follows alternates differently from git, and only git's way has been checked.
        return "the kernel has no Landlock to confine the reader"
    return None
