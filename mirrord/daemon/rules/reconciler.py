"""Makes the mirrors match the rules. It never touches a target or a repository.

Applying the rules has three stages: search the roots (scan.py), plan (planning.py), and
write the plan (edit.py). The first two hold no lock. So each pass notes the revision of the
edits at which it began, and is repeated if another plan or a move has been committed since.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from mirrord.control import messages as m
from mirrord.daemon.admin.edits import Edit, Edits
from mirrord.daemon.admin.moves import Moves
from mirrord.daemon.engine.assembly import Engine
from mirrord.daemon.logs import logging_failures
from mirrord.daemon.rules import planning
from mirrord.daemon.rules.edit import Outdated, RuleEdit
from mirrord.daemon.rules.scan import Scan, Scanner
from mirrord.daemon.wakeups import Wakeup
from mirrord.errors import Failure
from mirrord.model.mirror import Rule
from mirrord.policy import rules
from mirrord.policy.net.url import parse_url
from mirrord.policy.rules import Placement
from mirrord.repo import blocking, progress, public_mark
from mirrord.repo.identity import identify_directory
from mirrord.repo.locate import find_git_dir
from mirrord.store import disabled_rules, mirrors, views
from mirrord.store.database import Database
from mirrord.text import readable

log = structlog.get_logger()

_EVENTS = {"add": "mirror_added", "change": "mirror_changed", "retire": "mirror_retired"}


class Reload(Struct, frozen=True):
    """New rules are to be put in force, at the start or at a reload."""

    rules: tuple[Rule, ...]
    tokens: Mapping[Rule, str]
    # Runs right after the commit, so that the other settings take effect with the rules.
    take_effect: Callable[[], None]
    # False at the start, when only the mirrors that exist are looked at.
    search_roots: bool


class _Pass(Struct, frozen=True):
    """The inputs of one application of the rules."""

    revision: int
    rules: tuple[Rule, ...]
    tokens: Mapping[Rule, str]
    scan: Scan
    # The reload that has triggered the pass. With None, the rules in force are applied again.
    reload: Reload | None = None


class _UpToDate(Struct, frozen=True):
    """A search for which the mirrors needed no further change, and the revision at that time."""

    scan: Scan
    revision: int

    def covers(self, scan: Scan, revision: int) -> bool:
        """Whether a plan would find nothing to do. No plan depends on the searched directories."""
        return (
            revision == self.revision and replace(self.scan, directories=scan.directories) == scan
        )


class RuleReconciler:
    def __init__(
        self, db: Database, engine: Engine, edits: Edits, moves: Moves, news: Wakeup
    ) -> None:
        self.rules: tuple[Rule, ...] = ()
        # Until this is set, `rules` is empty, whatever the settings say.
        self.in_force = trio.Event()
        # None until the roots have been searched once.
        self.refusals: list[m.PlacementView] | None = None
        # By id: the mirrors that seem to have been retired by accident, each with the cause.
        self.lost: dict[int, str] = {}
        self._db = db
        self._engine = engine
        self._edits = edits
        self._moves = moves
        self._news = news
        self._scanner = Scanner()
        # By rule: its root, with links resolved.
        self._roots: dict[str, bytes] = {}
        # The tokens from the rules' token files that could not be stored yet.
        self._tokens: Mapping[Rule, str] = {}
        self._up_to_date: _UpToDate | None = None
        # The directories of the last whole search, and when that search began.
        self._directories: tuple[set[bytes], int] = set(), 0
        self._has_directories = Wakeup()

    def url_by(self, rule: str, repo: bytes) -> str | None:
        """The target that a rule gives to a path, if it matches that path."""
        return next((p.url for p in self._place(repo) if p.rule == rule), None)

    async def next_directories(self) -> tuple[set[bytes], int]:
        """Wait for a search of the roots. Returns its directories, and its start in nanoseconds."""
        await self._has_directories.wait()
        return self._directories

    async def scan_below(self, directories: Collection[bytes]) -> Scan:
        return await self._scanner.scan(self.rules, deep=True, below=directories)

    async def follow_notifications(self) -> None:
        """Look at each path that may hold a new or moved repository, or one with a new mark."""
        while True:
            paths = await self._engine.notifications.next_unexpected()
            began = trio.current_time()
            with logging_failures():
                await self._follow(paths)
            # Any client of the socket can cause this work, so pause to limit its share of the CPU.
            await trio.sleep(min(blocking.TIMEOUT, 4 * (trio.current_time() - began)))

    async def apply(self, *, before_sweep: bool = False) -> None:
        """Bring the mirrors in line with the rules. Does nothing before `replace_rules`.

        With `before_sweep`, known sources are not checked to be repositories, as the sweep follows.
        """
        while self.in_force.is_set():
            revision, ruleset, tokens = self._edits.revision, self.rules, self._tokens
            scan = await self._scan_all(ruleset, before_sweep=before_sweep)
            with suppress(Outdated):
                if not (self._up_to_date and self._up_to_date.covers(scan, self._edits.revision)):
                    await self._reconcile(_Pass(revision, ruleset, tokens, scan))
                return

    async def replace_rules(self, new: Reload) -> list[Placement]:
        """Put new rules in force, together with their tokens and their mirrors.

        Only new mirrors that need an RSA key are left to the next `apply`.
        """
        if new.search_roots:
            scan = await self._scan_all(new.rules)
        else:
            scan = await self._scanner.scan(new.rules, deep=False)
        while True:
            with suppress(Outdated):
                this = _Pass(self._edits.revision, new.rules, new.tokens, scan, new)
                planned = await self._reconcile(this)
                self.in_force.set()
                return planned

    async def preview(self, proposed: Sequence[Rule]) -> list[m.PlacementView]:
        """What these rules would do. Changes nothing."""
        scan = await self._scanner.scan(proposed, deep=True, marks=True)
        public = await self._db.run(views.public_targets)
        found, encrypted = [], {rule.name for rule in proposed if rule.options.encrypt}
        for placed in await planning.plan(self._db, proposed, scan):
            view = placement_view(placed)
            if placed.rule not in encrypted:
                view = replace(view, source_public=scan.marks.get(placed.repo))
            if placed.mirror and placed.mirror.url == placed.url:
                view = replace(view, target_public=public.get(placed.mirror.id))
            found.append(view)
        return found

    async def explain(self, repo: bytes) -> list[m.PlacementView]:
        """What each rule does with this path, and why."""
        planned = {p.rule: p for p in await self.preview(self.rules) if p.repo == readable(repo)}
        public_only = {rule.name for rule in self.rules if rule.options.public_only}
        restricted = (await blocking.on_own_thread(lambda: public_mark.judge(repo))).why_not

        def unplanned(placed: Placement) -> Placement:
            reason = "no repository is found there; a repository's inside is not searched"
            if placed.rule in public_only:
                reason = "no repository that is marked public is found there"
                if restricted:
                    reason = f"its git-daemon-export-ok does not count: {restricted}"
            return replace(placed, action="none", reason=reason) if placed.url else placed

        return [planned.get(p.rule) or placement_view(unplanned(p)) for p in self._place(repo)]

    async def _follow(self, heard: set[bytes]) -> None:
        repos = await blocking.on_own_thread(
            lambda: set(filter(None, map(_git_dir_of, progress.each(heard))))
        )
        await self._moves.follow(repos, self.url_by)
        matching = {repo for repo in heard if any(placed.url for placed in self._place(repo))}
        if matching and not await self._add_alone(matching):
            await self.apply()

    async def _scan_all(self, ruleset: Sequence[Rule], *, before_sweep: bool = False) -> Scan:
        began, is_known = time.time_ns(), self._engine.sources.is_stamped if before_sweep else None
        scan = await self._scanner.scan(ruleset, deep=True, is_known=is_known)
        self._directories = scan.directories, began
        self._has_directories.set()
        return scan

    async def _add_alone(self, paths: set[bytes]) -> bool:
        """Give new repositories their mirrors, without looking at all the others.

        Returns False if a full plan is needed, as when a path or a target has a mirror already.
        """
        revision, ruleset, refusals = self._edits.revision, self.rules, self.refusals
        if refusals is None or self._tokens or any(map(self._engine.sources.at, paths)):
            return False
        # The sweep tries refused repositories again.
        refused = {refusal.repo for refusal in refusals}
        paths = {path for path in paths if readable(path) not in refused}
        scan = await self._scanner.scan(ruleset, deep=True, below=paths)
        kinds = await planning.credential_kinds(self._db, ruleset)
        keys = await planning.recipients(self._db, ruleset)
        planned = rules.plan(ruleset, scan.roots, scan.repos, scan.marks, [], kinds, keys)
        targets = [parse_url(placed.url) for placed in planned if placed.url]
        wanted = {parse_url(refusal.url).collision_key for refusal in refusals if refusal.url}
        if (
            scan.roots != self._roots
            or any(placed.action != "add" for placed in planned)
            or any(target.collision_key in wanted for target in targets)
            # SQLite ignores case only in ASCII, so it could miss a clash of other names.
            or not all(repo.isascii() for repo in scan.repos)
            or await self._db.run(mirrors.has_any_target, targets)
        ):
            return False
        if not planned:
            return True
        try:
            done = await self._write(_Pass(revision, ruleset, {}, scan), planned)
        except Outdated:
            return False
        return all(placed.action == "add" for placed in done.values())

    def _place(self, repo: bytes) -> list[Placement]:
        return [rules.place(r, self._roots.get(r.name, r.root), repo) for r in self.rules]

    async def _reconcile(self, this: _Pass) -> list[Placement]:
        """Plan, and commit the plan. Returns the result of each placement, or raises Outdated."""
        await self._follow_moves(this.rules, this.scan)
        self._require_current(this)
        this = replace(this, revision=self._edits.revision)
        planned = await planning.plan(self._db, this.rules, this.scan)
        # RSA keys take long to make, so the mirrors that need one get a later commit of their own.
        # A reload leaves that commit to the next `apply`.
        quick, slow = rules.changes_by_speed(this.rules, planned)
        batches = [quick, slow] if slow and not this.reload else [quick]
        is_complete = not (this.reload and slow)
        for due in batches:
            if due or this.tokens or this.reload:
                done = await self._write(this, due)
                planned = [done.get(p, p) if p.action in _EVENTS else p for p in planned]
                # The plan's own refusals last until the roots or the database change. A placement
                # that could not be written is tried again, and storing a token can change mirrors.
                is_complete &= not this.tokens and all(p.action in _EVENTS for p in done.values())
                this = replace(this, revision=this.revision + 1, tokens=self._tokens)
            else:
                self._require_current(this)
                self._roots = this.scan.roots
            if this.reload and not this.reload.search_roots:
                return planned
            is_complete &= await self._note_lost(this.rules, this.scan)
            self._note_refusals([placement_view(p) for p in planned if p.action == "refuse"])
        self._up_to_date = _UpToDate(this.scan, this.revision) if is_complete else None
        return planned

    def _require_current(self, this: _Pass) -> None:
        if self._edits.outdates(this.revision):
            raise Outdated

    async def _write(self, this: _Pass, due: Sequence[Placement]) -> dict[Placement, Placement]:
        """Commit the placements and the tokens. Returns the result of each, or raises Outdated."""
        arriving = {p.repo for p in due if not p.mirror or p.mirror.repo.path != p.repo}
        found = await blocking.on_own_thread(
            lambda: {path: identify_directory(path) for path in progress.each(arriving)}
        )

        def write(edit: Edit) -> RuleEdit:
            self._require_current(this)
            edit.outdates_plans = True
            if is_reload := bool(this.reload and this.reload.search_roots):
                disabled_rules.forget_unused(edit.db, {rule.name for rule in self.rules})
            rule_edit = RuleEdit(edit, this.rules, this.scan.roots, found)
            return rule_edit.write(due, this.tokens, is_reload)

        def take_effect(written: RuleEdit) -> None:
            self.rules, self._roots = this.rules, this.scan.roots
            self._tokens = written.unstored_tokens
            for credential in written.renewed_credentials:
                self._engine.breakers.reset(credential)
            if this.reload:
                this.reload.take_effect()

        needs_key = bool(this.tokens) or any(p.action != "retire" for p in due)
        needs_key |= any(rule.key_in_file for rule in this.rules)
        existing = [p.mirror.id for p in due if p.mirror]
        written = await self._edits.commit(
            write, needs_key=needs_key, will_change=existing, then=take_effect
        )
        _log_changes(written)
        return written.done

    async def _follow_moves(self, ruleset: Sequence[Rule], scan: Scan) -> None:
        """Follow moved sources. A mirror is retired unless the old and new rules agree on it."""

        def url_by(name: str, repo: bytes) -> str | None:
            urls = {
                rules.place(rule, scan.roots.get(name, rule.root), repo).url
                for rule in (*self.rules, *ruleset)
                if rule.name == name
            }
            return urls.pop() if len(urls) == 1 else None

        # If a source cannot be read, its mirrors report that themselves.
        with suppress(Failure):
            await self._moves.follow_links(url_by)
            await self._moves.follow(scan.repos, url_by)

    async def _note_lost(self, ruleset: Sequence[Rule], scan: Scan) -> bool:
        """Update `lost`. Returns False if a disk hangs, so that the next search tries again."""
        revision, by_name = self._edits.revision, {rule.name: rule for rule in ruleset}
        retired = await self._db.run(mirrors.load_retired)

        def find() -> dict[int, str]:
            lost = {}
            for mirror in progress.each(retired):
                if not (rule := by_name.get(mirror.rule or "")):
                    continue
                path = mirror.repo.path
                cause = rules.why_lost(rule, scan.roots[rule.name], mirror, scan.doubts.get(path))
                # A changed `root` or `match` can hide a source that exists from the search.
                if cause and (path in scan.repos or find_git_dir(path)):
                    lost[mirror.id] = f"{readable(path)} ({cause})"
            return lost

        try:
            lost = await blocking.on_own_thread(find) if retired else {}
        except Failure:
            return False
        if lost != self.lost and not self._edits.outdates(revision):
            self.lost = lost
            self._news.set()
        return True

    def _note_refusals(self, refusals: list[m.PlacementView]) -> None:
        known = set(self.refusals or ())
        for new in (refusal for refusal in refusals if refusal not in known):
            log.warning("rule_refused", rule=new.rule, repo=new.repo, error=new.reason)
        if refusals != self.refusals:
            self.refusals = refusals
            self._news.set()


def placement_view(p: Placement) -> m.PlacementView:
    mirror_id = p.mirror.id if p.mirror else None
    return m.PlacementView(p.rule, readable(p.repo), p.action, p.url, mirror_id, readable(p.reason))


def _git_dir_of(path: bytes) -> bytes | None:
    return find_git_dir(path) if path.startswith(b"/") and b"\0" not in path else None


def _log_changes(written: RuleEdit) -> None:
    for problem in written.token_problems:
        log.error(problem.code, error=problem.message)
    for name, users in written.renewed_credentials.items():
        log.info("credential_set", name=name, mirrors=users)
    for done in map(placement_view, written.done.values()):
        if done.action in _EVENTS:
            event = _EVENTS[done.action]
            log.info(event, mirror=done.mirror, repo=done.repo, url=done.url, rule=done.rule)
