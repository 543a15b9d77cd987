"""Watches the directories under the rules' roots, and notifies of new repositories there."""

import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Protocol

import trio
from inotify_simple import flags

from mirrord.daemon.logs import logging_failures
from mirrord.daemon.sources.reader import Sources
from mirrord.daemon.sources.watch import bursts
from mirrord.daemon.sources.watch.inotify import APPEARED, DIRECTORY_LEFT, Inotify, Mounts
from mirrord.daemon.wakeups import Wakeup
from mirrord.repo import blocking, progress, stat_cache

# These files make a directory a repository, or make it match a rule with public_only.
_MAKE_A_MATCH = {"HEAD", "config", "git-daemon-export-ok"}
_QUIET = bursts.QUIET["none"]


class Found(Protocol):
    @property
    def repos(self) -> Mapping[bytes, int]:
        """The git directories, each with its inode number."""

    @property
    def directories(self) -> set[bytes]:
        """The directories in which a repository can appear."""


class RootSearches(Protocol):
    """What watching needs of the rules."""

    async def next_directories(self) -> tuple[set[bytes], int]:
        """Wait for a search of the roots. Returns its directories, and its start in nanoseconds."""

    async def scan_below(self, directories: Collection[bytes], /) -> Found: ...


class RootWatch:
    def __init__(
        self,
        rules: RootSearches,
        sources: Sources,
        notify: Callable[[bytes], None],
        inotify: Inotify,
        budget: int,
    ) -> None:
        self._is_full = False
        self._rules = rules
        self._sources = sources
        self._notify = notify
        self._inotify = inotify
        self._budget = budget
        self._paths: dict[int, bytes] = {}
        self._watches: dict[bytes, int] = {}
        # The directories first watched after the last search of the roots, which may not list them.
        self._recent: set[bytes] = set()
        # The directories to search, each with the time of its last event.
        self._due: dict[bytes, float] = {}
        self._has_due = Wakeup()
        self._last_event = -math.inf

    @property
    def is_full(self) -> bool:
        """Whether a directory is not watched because the watches have run out."""
        return self._is_full

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._follow_scans)
            nursery.start_soon(self._search_when_quiet)
            async for watch, mask, _, name in self._inotify.events():
                if not (directory := self._paths.get(watch)):
                    continue
                self._last_event = trio.current_time()
                if mask & DIRECTORY_LEFT:
                    self._remove(
                        [f for f in self._watches if (f + b"/").startswith(directory + b"/")]
                    )
                elif mask & APPEARED and mask & flags.ISDIR:
                    self._search_soon(os.path.join(directory, os.fsencode(name)))
                elif mask & APPEARED and name in _MAKE_A_MATCH:
                    self._search_soon(directory)

    def _search_soon(self, directory: bytes) -> None:
        self._due[directory] = trio.current_time()
        self._has_due.set()

    async def _follow_scans(self) -> None:
        while True:
            directories, began_ns = await self._rules.next_directories()
            wanted, self._recent = {*directories, *self._recent}, set()
            self._remove(self._watches.keys() - wanted)
            with logging_failures():
                await self._add(directories, began_ns)

    async def _search_when_quiet(self) -> None:
        while True:
            if not self._due:
                await self._has_due.wait()
            await trio.sleep(_QUIET)
            quiet_since = trio.current_time() - _QUIET
            if quiet := [f for f, last in self._due.items() if last <= quiet_since]:
                for directory in quiet:
                    del self._due[directory]
                with logging_failures():
                    await self._search(quiet)

    async def _search(self, directories: Collection[bytes]) -> None:
        began_ns = time.time_ns()
        scan = await self._rules.scan_below(directories)
        # Without its config, a repository is still being made or copied.
        whole = await blocking.on_own_thread(
            lambda: {
                repo for repo in progress.each(scan.repos) if os.path.exists(repo + b"/config")
            }
        )
        for repo in sorted(whole):
            tracked = self._sources.at(repo)
            quiet_at = self._last_event + bursts.LONGEST
            if not tracked and repo.endswith(b"/.git") and trio.current_time() < quiet_at:
                # Wait, since a copy that is under way may yet put a work tree around this one.
                self._due[repo] = quiet_at
            elif not (tracked and tracked.is_readable and tracked.repo.inode == scan.repos[repo]):
                self._notify(repo)
        await self._add(scan.directories | (scan.repos.keys() - whole), began_ns)

    async def _add(self, directories: Collection[bytes], searched_at_ns: int) -> None:
        """Watch these directories, the highest first. Search again those that may have changed."""
        if not (new := [directory for directory in directories if directory not in self._watches]):
            return
        mounts, room = Mounts(), max(0, self._budget - len(self._paths))
        new = sorted(
            (f for f in new if not mounts.type_without_events(f)), key=lambda f: (len(f), f)
        )
        self._is_full |= len(new) > room

        def add() -> dict[bytes, int]:
            added = {}
            for directory in progress.each(new[:room]):
                with suppress(OSError):  # it has gone or is unreadable; the rules report that
                    added[directory] = self._inotify.add(directory)
            return added

        added = await blocking.on_own_thread(add)
        for directory, watch in added.items():
            self._forget(watch)  # a directory that has moved keeps its watch
            self._paths[watch], self._watches[directory] = directory, watch
        self._recent |= added.keys()
        states = await blocking.on_own_thread(lambda: stat_cache.file_states(progress.each(added)))
        for directory, state in zip(added, states, strict=True):
            if not stat_cache.is_stable([state], searched_at_ns):
                self._search_soon(directory)

    def _remove(self, directories: Iterable[bytes]) -> None:
        watches = [self._watches[directory] for directory in directories]
        self._inotify.remove(watches)
        for watch in watches:
            self._forget(watch)

    def _forget(self, watch: int) -> None:
        self._watches.pop(self._paths.pop(watch, b""), None)
