"""A search for repositories that uses the listings of an earlier one."""

import itertools
import os
import shutil

import pytest

from mirrord.daemon.admin.rule_scan import Scanner
from mirrord.model.mirror import Rule
from mirrord.repo import search, stat_cache
from mirrord.repo.search import find_repositories
from tests.support.waiting import wait_for_next_ctime


def bare(path):
    (path / "objects").mkdir(parents=True)
    (path / "HEAD").touch()
    return bytes(path)


class Tree:
    """Two folders with two known repositories in each."""

    def __init__(self, folder):
        self.folder, self.root, self.listings = folder, folder / "root", None
        self.known = {bare(self.root / owner / name) for owner in "ab" for name in "xy"}

    def search(self):
        wait_for_next_ctime(self.folder)
        is_known = self.known.__contains__
        found = find_repositories(bytes(self.root), is_known=is_known, earlier=self.listings)
        self.listings = found.listings
        return facts(found)

    def search_afresh(self):
        return facts(find_repositories(bytes(self.root)))


def facts(found):
    return found.repos, sorted(found.links), sorted(found.folders)


@pytest.fixture
def tree(folder, monkeypatch):
    monkeypatch.setattr(stat_cache, "_SETTLING_NS", 0)
    monkeypatch.setattr(search, "_LISTED_AGAIN", 0)
    return Tree(folder)


def test_a_folder_of_known_repositories_is_listed_once(tree, monkeypatch):
    first, listed, scandir = tree.search(), [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
        assert tree.search() == tree.search() == first
    assert listed == [bytes(tree.root)] * 2


@pytest.mark.parametrize(("listed_again", "new_ones"), [(4, [2, 2]), (2, [1, 2])])
async def test_folders_take_turns_even_if_stat_shows_no_change(
    tree, monkeypatch, listed_again, new_ones
):
    monkeypatch.setattr(search, "_LISTED_AGAIN", listed_again)
    monkeypatch.setattr(search, "file_states", lambda paths: [(1, 1, 1)])
    scanner, rule = Scanner(), Rule("all", bytes(tree.root), "git@host.test:{path}")

    async def count_new():
        scan = await scanner.scan([rule], deep=True, is_known=tree.known.__contains__)
        return len(scan.repos) - 4

    assert await count_new() == 0
    for owner in "ab":
        bare(tree.root / owner / "new")
    assert [await count_new(), await count_new()] == new_ones


def test_the_turns_go_round_while_the_clock_steps_back(tree, monkeypatch):
    tree.known |= {bare(tree.root / "c" / name) for name in "xy"}
    monkeypatch.setattr(search, "_LISTED_AGAIN", 2)
    monkeypatch.setattr(search.time, "time_ns", itertools.count(2**62, -(10**12)).__next__)
    tree.search()
    listed, scandir = [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
        for _ in range(6):
            tree.search()
    turns = [os.path.basename(path) for path in listed if path != bytes(tree.root)]
    assert (sorted(turns[:3]), turns[3:]) == ([b"a", b"b", b"c"], turns[:3])


def test_a_listing_just_after_a_change_is_not_used_again(tree, monkeypatch):
    monkeypatch.setattr(stat_cache, "_SETTLING_NS", 10**13)
    tree.search()
    assert tree.listings == {}


def add(tree):
    bare(tree.root / "a/new")


def remove(tree):
    shutil.rmtree(tree.root / "a/x")


def swap(tree):
    for old, new in [("a/x", "aside"), ("b/x", "a/x"), ("aside", "b/x")]:
        (tree.root / old).rename(tree.root / new)


def replace_by_link(tree):
    (tree.root / "a/x").symlink_to((tree.root / "a/x").rename(tree.folder / "elsewhere"))


def empty(tree):
    (tree.root / "a/x/HEAD").unlink()
    tree.known.remove(bytes(tree.root / "a/x"))


@pytest.mark.parametrize("change", [add, remove, swap, replace_by_link, empty])
def test_it_finds_what_a_fresh_search_would(tree, change):
    before = tree.search()
    assert len(tree.listings) == 2
    change(tree)
    assert tree.search() == tree.search_afresh() != before


@pytest.mark.parametrize("is_link", [False, True])
def test_a_repository_is_found_where_the_folder_above_does_not_change(tree, is_link):
    place = tree.root / "a/.later"
    if is_link:
        place.symlink_to(place := tree.folder / "elsewhere")
    else:
        place.mkdir()
    before = tree.search()
    bare(place)
    assert tree.search() == tree.search_afresh() != before
