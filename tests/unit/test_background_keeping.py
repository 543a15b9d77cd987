"""When a journal's changes are settled in the background. The clock is trio's mock."""

import contextlib

import pytest
import trio

from mirrord.daemon.engine.background_keeping import BackgroundKeeping
from mirrord.daemon.engine.sources import Sources
from mirrord.model.outcome import Change
from mirrord.model.refs import Update
from mirrord.store import ref_changes
from tests.support.rows import add_journal, add_mirror, in_memory

OLD, NEW = "1" * 40, "2" * 40
MOVE = Update(b"refs/heads/main", OLD.encode(), NEW.encode())
DELETION = Update(b"refs/heads/topic", OLD.encode(), None)


class Site:
    """Sources with one mirror each, whose last attempt has synced and whose next is queued."""

    def __init__(self, db):
        self.db, self.journals = db, {}
        self.sources = Sources(self, None, None, None)
        # By journal: when each settling began, and how long one takes.
        self.began, self.takes = {}, {}

    async def run(self, work, *args):
        """Stands for `Database.run`, whose thread the mock clock would not wait for."""
        return work(self.db, *args)

    def change(self, number, *updates):
        if number not in self.journals:
            add_mirror(self.db, path := b"/srv/%d.git" % number, f"git@host.test:{number}")
            self.db.execute("UPDATE push_mirror SET last_result = 'synced' WHERE id = ?", (number,))
            self.journals[number] = add_journal(self.db, number, path)
        ref_changes.add(self.db, self.journals[number], updates, 1)
        self.sources.note_unsettled([number])

    async def settle(self, number):
        self.began.setdefault(number, []).append(trio.current_time())
        pending = ref_changes.pending(self.db, number)
        await trio.sleep(self.takes.get(number, 0))
        ref_changes.set_bundle(self.db, pending, "bundle")


@pytest.fixture
async def site(nursery):
    with contextlib.closing(in_memory()) as db:
        made = Site(db)
        nursery.start_soon(BackgroundKeeping(made, made.sources, made.settle).run_forever)
        yield made


@pytest.mark.parametrize(("moves", "time"), [(1, 0.5), (2800, 3), (30_000, 5)])
async def test_moves_wait_for_a_hung_sync_by_their_number(autojump_clock, site, moves, time):
    site.change(1, *[MOVE] * moves)
    await trio.sleep(60)
    assert site.began == {1: [time]}


async def test_among_many_sources_only_moves_with_a_working_sync_wait(autojump_clock, site):
    for number in range(1, 100):
        site.change(number, MOVE)
    site.change(1, DELETION)
    site.db.execute("UPDATE push_mirror SET last_result = 'error' WHERE id = 2")
    site.db.execute("UPDATE push_mirror SET last_result = 'held' WHERE id = 3")
    site.db.execute("UPDATE push_mirror SET enabled = 0 WHERE id = 4")
    await trio.sleep(1.2)
    site.change(5, DELETION)
    site.db.execute("UPDATE push_mirror SET last_result = 'error' WHERE id = 6")
    site.db.execute("UPDATE mirror_sync SET state = 'SYNCED' WHERE mirror_id = 7")
    ref_changes.note_fast_forwards(site.db, 8, [Change("refs/heads/main", OLD, NEW, "forward")])
    ref_changes.note_fast_forwards(site.db, 9, [Change("refs/heads/main", OLD, NEW, "rewind")])
    await trio.sleep(60)
    times = [site.began.get(number) for number in range(1, 11)]
    assert times == [[0.5]] * 4 + [[1.5]] * 3 + [None] + [[5]] * 2


async def test_a_slow_source_takes_one_task_however_often_it_changes(autojump_clock, site):
    site.takes[1] = 30
    for _ in range(3):
        site.change(1, DELETION)
        await trio.sleep(1.2)
    site.change(2, DELETION)
    await trio.sleep(100)
    assert site.began == {1: pytest.approx([0.5, 31], abs=0.5), 2: pytest.approx([4], abs=0.5)}


async def test_many_deletions_make_no_move_wait(autojump_clock, site):
    for number in range(1, 100):
        site.change(number, DELETION)
    site.change(100, MOVE)
    await trio.sleep(60)
    assert site.began[100] == [0.5]


async def test_moves_do_not_wait_for_a_sync_that_nobody_asked_for(autojump_clock, site):
    site.change(1, *[MOVE] * 3000)
    site.db.execute("UPDATE mirror_sync SET requests = 0")
    await trio.sleep(60)
    assert site.began == {1: [0.5]}


@pytest.mark.parametrize("deleted_in", [500, 501])
@pytest.mark.parametrize("result", ["synced", "error"])
async def test_a_deletion_does_not_wait_for_hundreds_of_moves(
    autojump_clock, site, deleted_in, result
):
    for number in range(1, 501):
        site.takes[number] = 0.1
        site.change(number, MOVE)
    site.db.execute("UPDATE push_mirror SET last_result = ?", (result,))
    await trio.sleep(20.2)
    site.change(deleted_in, DELETION)
    await trio.sleep(60)
    assert site.began[deleted_in] == pytest.approx([20.7], abs=0.25)
    assert sum(map(len, site.began.values())) == deleted_in


async def test_a_move_does_not_wait_for_endless_deletions(autojump_clock, site):
    for second in range(60):
        for number in range(1, 5):
            site.takes[number] = 2
            site.change(number, DELETION)
        if second == 10:
            site.change(5, MOVE)
        await trio.sleep(1)
    assert site.began[5] == pytest.approx([11.75], abs=1.25)
