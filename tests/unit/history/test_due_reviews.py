"""When the reviews of kept history begin in the background."""

import pytest
import trio

from mirrord.daemon.history.background import DueReviews


@pytest.mark.parametrize(("hurried", "delay"), [(None, 0.5), (b"unchanged", 0.5), (b"changed", 0)])
async def test_a_review_waits_for_further_changes_unless_a_sync_needs_it(
    autojump_clock, nursery, hurried, delay
):
    due, began = DueReviews(), []

    async def review(path, recheck):
        began.append((path, trio.current_time()))

    nursery.start_soon(due.run_forever, review)
    await trio.sleep(10)
    due.note_change(b"changed")
    if hurried:
        due.hurry(hurried)
    await trio.sleep(10)
    assert began == [(b"changed", 10 + delay)]


async def test_each_source_waits_for_its_own_sync_unless_it_is_hurried(autojump_clock, nursery):
    due, began = DueReviews(), []

    async def review(path, recheck):
        began.append((path, recheck, trio.current_time()))

    nursery.start_soon(due.run_forever, review)
    due.note_recheck(b"rechecked")
    await trio.sleep(0.1)
    due.note_change(b"first")
    await trio.sleep(0.3)
    for path in (b"first", b"second", b"hurried"):
        due.note_change(path)
    due.hurry(b"hurried")
    await trio.sleep(10)
    assert began == [
        (b"hurried", False, pytest.approx(0.4)),
        (b"rechecked", True, pytest.approx(0.5)),
        (b"first", False, pytest.approx(0.6)),
        (b"second", False, pytest.approx(0.9)),
    ]
