"""When the site-wide hold is on, and which drops count towards it."""

from contextlib import closing

import pytest
import trio
from msgspec.structs import replace

from mirrord.model.codes import Code
from mirrord.model.ledger import Entry, Rejection, TargetHead
from mirrord.policy.refs import ledger
from mirrord.policy.refs.plan import make_plan
from mirrord.policy.refs.site_hold import WINDOW, are_many, drops_default_branch, stops
from mirrord.store import site_hold
from mirrord.store.database import Database
from tests.unit.refs.test_plan import World, refs

MAIN = b"refs/heads/main"


class Site(World):
    """A mirror whose source has a default branch, on a site that may be held."""

    is_held, default_branch = False, MAIN

    def plan(self):
        plan, inputs = super().plan()
        inputs = replace(inputs, facts=replace(inputs.facts, site_hold=self.is_held))
        inputs = replace(inputs, source=replace(inputs.source, default_branch=self.default_branch))
        return make_plan([step.update for step in plan.steps], inputs), inputs

    def counts(self):
        plan, inputs = self.plan()
        return drops_default_branch(plan.steps, inputs)

    def note(self, **changes):
        self.ledger.apply(Entry(notes=replace(self.ledger.notes, **changes)))


@pytest.fixture
def world():
    return Site(refs(main="ab", side="ac"))


@pytest.mark.parametrize(
    ("dropping", "sources", "is_on"),
    [(9, 9, False), (10, 10, True), (10, 100, True), (10, 101, False), (11, 101, True)],
)
def test_it_takes_ten_sources_and_a_tenth_of_all(dropping, sources, is_on):
    assert are_many(dropping, sources) == is_on


def test_a_source_counts_once_and_for_an_hour(tmp_path):
    def counted(db):
        rows = [(1, "/a"), (2, "/b")]
        db.executemany("INSERT INTO repository (id, path, owner_uid, inode) VALUES (?,?,0,0)", rows)
        for repo, at in ((1, 0), (2, 0), (2, 10)):
            site_hold.note_drop(db, repo, at)
        return [site_hold.count_dropping(db, now) for now in (10, WINDOW, WINDOW + 10)]

    with closing(Database(tmp_path / "db")) as db:
        assert trio.run(db.run, counted) == [2, 1, 0]


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        (refs(main="a", side="ac"), True),
        (refs(side="ac"), True),
        (refs(main="abd", side="ac"), False),
        (refs(main="ab", side="a"), False),
    ],
)
def test_only_a_drop_of_the_default_branch_counts(world, source, counts):
    world.source = source
    assert world.counts() == counts


def test_someone_elses_push_to_the_target_does_not_count(world):
    world.target |= refs(main="abx")
    assert not world.counts()


def test_switching_head_first_hides_no_drop_but_a_rename_is_none(world):
    world.note(head=TargetHead(None, MAIN, None))
    world.source, world.default_branch = refs(side="ac"), b"refs/heads/side"
    assert world.counts()
    world.source, world.default_branch = refs(new="ab", side="ac"), b"refs/heads/new"
    assert not world.counts()


def test_a_drop_that_is_held_approved_or_retried_does_not_count_again(world):
    world.source, world.is_held = refs(main="a", side="ac"), True
    assert (world.counts(), world.sync(), world.counts()) == (True, Code.SITE_HOLD, False)
    [step] = world.ledger.notes.hold.steps
    world.ledger.apply(Entry(notes=ledger.approving(world.ledger.notes, rescue=True)))
    assert not world.counts()
    world.note(approval=None, rejections={MAIN: Rejection(step.update, Code.REF_REJECTED, "", 0)})
    assert not world.counts()


def test_a_held_drop_stays_held_when_the_count_falls_and_goes_when_it_is_undone(world):
    world.source, world.is_held = refs(main="abd"), True
    assert (world.sync(), world.target) == (Code.SITE_HOLD, refs(main="abd", side="ac"))
    world.is_held = False
    assert world.sync() == Code.SITE_HOLD
    world.source |= refs(side="ac")
    assert world.sync() is None


def test_the_sites_approval_leaves_out_a_hold_on_everything(world):
    world.source, world.is_held = refs(main="a", side="ac"), True
    world.sync()
    hold = world.ledger.notes.hold
    assert (stops(hold), stops(replace(hold, code=Code.WOULD_PUBLISH))) == (True, False)
