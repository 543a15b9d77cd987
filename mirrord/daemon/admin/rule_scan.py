"""Searches the rules' roots for repositories. A root that hangs delays no other."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import trio
from msgspec import Struct

from mirrord.errors import Failure
from mirrord.model.mirror import Rule
from mirrord.policy import rules
from mirrord.policy.rules import Placement
from mirrord.repo import blocking
from mirrord.repo.locate import Search, find_git_dir, find_repositories
from mirrord.repo.public_mark import is_marked
from mirrord.text import readable

T = TypeVar("T")


class Scan(Struct):
    """Equal to an earlier scan if nothing that a rule depends on has changed."""

    # By rule, with links resolved.
    roots: dict[str, bytes] = {}
    # Each with its inode number, so that two repositories which swap places make a difference.
    repos: dict[bytes, int] = {}
    # Whether each is marked public, if that was asked for.
    marks: dict[bytes, bool] = {}
    unreadable: set[Placement] = set()
    # Refusals of links that a rule matches, each with where it leads.
    links: dict[Placement, bytes] = {}


class Scanner:
    def __init__(self) -> None:
        # When each search that has not returned began, by root.
        self._searches = defaultdict[bytes, list[float]](list)

    async def scan(self, all_rules: Sequence[Rule], *, deep: bool, marks: bool = False) -> Scan:
        """Without `deep`, only the roots themselves are looked at."""
        scan = Scan()
        async with trio.open_nursery() as searches:
            for root in {rule.root for rule in all_rules}:
                its_rules = [rule for rule in all_rules if rule.root == root]
                wants_marks = marks or any(rule.options.public_only for rule in its_rules)
                searches.start_soon(self._scan_root, scan, root, its_rules, deep, wants_marks)
        return scan

    async def _scan_root(
        self, scan: Scan, root: bytes, its_rules: list[Rule], deep: bool, wants_marks: bool
    ) -> None:
        real = root

        def search() -> tuple[Search, dict[bytes, bool], dict[Placement, bytes]]:
            found = find_repositories(
                real,
                deep=deep,
                enters=lambda hidden: any(rules.names_hidden(r, real, hidden) for r in its_rules),
            )
            marks = {repo: is_marked(repo) for repo in found.repos} if wants_marks else {}
            return found, marks, _matching_links(its_rules, real, found.links)

        try:
            real = await self._on_disk(root, lambda: os.path.realpath(root))
            found, marks, links = await self._on_disk(root, search)
        except Failure as failure:
            cause = failure.problem.message
            found, marks, links = Search(closed={real: cause}), {}, {}
        scan.repos |= found.repos
        scan.marks |= marks
        scan.links |= links
        for rule in its_rules:
            scan.roots[rule.name] = real
            scan.unreadable.update(
                Placement(rule.name, folder, "refuse", f"the daemon cannot read it: {cause}")
                for folder, cause in found.closed.items()
                if folder == real or rules.may_match_below(rule, real, folder)
            )

    async def _on_disk(self, root: bytes, work: Callable[[], T]) -> T:
        """While one search hangs, no further thread is sent after it."""
        running, began = self._searches[root], time.monotonic()

        def call() -> T:
            running.append(began)
            try:
                return work()
            finally:
                running.remove(began)

        if any(began - earlier > blocking.TIMEOUT for earlier in running):
            raise blocking.stalled()
        return await blocking.on_own_thread(call)


def _matching_links(
    its_rules: Sequence[Rule], root: bytes, links: Sequence[bytes]
) -> dict[Placement, bytes]:
    found = {}
    for link in links:
        repo = find_git_dir(link)
        real = repo or os.path.realpath(link)
        reason = f"it leads to {readable(real)}, and rules follow no links"
        for rule in its_rules:
            # A folder inside the root is searched under its own name.
            if (
                rules.place(rule, root, link).action != "none"
                if repo
                else rules.may_match_below(rule, root, link)
                and not (real + b"/").startswith(root + b"/")
            ):
                found[Placement(rule.name, link, "refuse", reason)] = real
    return found
