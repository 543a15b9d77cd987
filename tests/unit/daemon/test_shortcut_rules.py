"""When each shortcut of a sync applies, and the reason that it gives when it does not."""

import pytest
from msgspec.structs import replace

from mirrord.model.refs import Step, Update
from mirrord.policy.shortcuts import (
    CachedPush,
    why_not_push_from_cache,
    why_not_read_without_git,
    why_not_share_pack,
)

OLD, NEW = b"1" * 40, b"2" * 40
FORWARD = Step(Update(b"refs/heads/main", OLD, NEW), "forward")
CREATE = Step(Update(b"refs/heads/new", None, NEW), "create")
DELETE = Step(Update(b"refs/heads/old", OLD, None), "delete")
REWIND = Step(Update(b"refs/heads/topic", NEW, OLD), "rewind")
OBSTACLES = {
    "must_start_receive_pack": "receive-pack",
    "has_push_options": "push options",
    "lost_last_report": "no report",
    "has_open_updates": "may still land",
    "is_rereading": "only checks",
    "is_rate_limited": "rate limit",
    "is_held": "is held",
    "is_first_contact": "first sync",
}
EVERYDAY = CachedPush(
    has_reading=True, needs_private_target=False, max_refs=2, **dict.fromkeys(OBSTACLES, False)
)


def why_not(*steps, **changes):
    return why_not_push_from_cache(replace(EVERYDAY, **changes), steps, steps)


def test_fast_forwards_and_new_refs_go_from_a_cached_reading():
    assert why_not_push_from_cache(EVERYDAY) is None
    assert why_not(FORWARD, CREATE) is None


@pytest.mark.parametrize(("obstacle", "words"), OBSTACLES.items())
def test_each_obstacle_to_a_cached_push_is_named(obstacle, words):
    assert words in why_not(FORWARD, **{obstacle: True})


def test_a_cached_push_needs_a_reading_and_steps_that_fit_in_one_push():
    assert "no cached reading" in why_not_push_from_cache(replace(EVERYDAY, has_reading=False))
    assert "nothing to send" in why_not()
    assert "too many" in why_not(FORWARD, CREATE, max_refs=1)


@pytest.mark.parametrize("drop", [DELETE, REWIND])
@pytest.mark.parametrize("verdict", ["send", "rescue", "hold"])
def test_nothing_goes_from_a_cached_reading_beside_a_drop(drop, verdict):
    planned = [FORWARD, replace(drop, verdict=verdict)]
    assert "deleted or rewound" in why_not_push_from_cache(EVERYDAY, planned, [FORWARD])


def test_a_private_source_sends_only_fast_forwards_from_a_cached_reading():
    assert why_not(FORWARD, needs_private_target=True) is None
    assert "public" in why_not(FORWARD, CREATE, needs_private_target=True)


def test_a_pack_is_shared_if_it_is_in_memory_or_in_a_spool():
    assert why_not_share_pack(fits_in_memory=True, has_spool=False) is None
    assert why_not_share_pack(fits_in_memory=False, has_spool=True) is None
    assert "no room" in why_not_share_pack(fits_in_memory=False, has_spool=False)


def test_small_commits_are_read_without_git_only_for_sha1_under_landlock():
    assert why_not_read_without_git("sha1", has_landlock=True) is None
    assert "SHA-1" in why_not_read_without_git("sha256", has_landlock=True)
    assert "Landlock" in why_not_read_without_git("sha1", has_landlock=False)
