"""Tries out a drop-in that is not written: that of `setup`, or the URL of `restore --from`.

A draft is loaded beside the settings in force, and used for one request. Nothing is stored, and
nothing is made or pushed on a target.
"""

import itertools
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing, suppress
from ipaddress import ip_address, ip_network
from pathlib import Path

import trio
from msgspec.structs import replace

from mirrord import tally
from mirrord.config import load_settings
from mirrord.control import messages as m
from mirrord.daemon.admin.mirror_options import DEFAULT_USERNAME, OpenCredential, check_login
from mirrord.daemon.admin.named_credentials import open_credential
from mirrord.daemon.engine.environment import CurrentSettings, Environment
from mirrord.daemon.engine.forge_access import ForgeAccess
from mirrord.daemon.engine.logins import Logins
from mirrord.daemon.loaded import Loaded, load_named
from mirrord.daemon.rules.edit import unstored_mirror
from mirrord.daemon.rules.reconciler import RuleReconciler
from mirrord.encrypted.layout import parse_branch
from mirrord.errors import LOGIN_REFUSED, BadInput, Failure, NotFound
from mirrord.forges import detect
from mirrord.forges.forge import Forge
from mirrord.forges.gitolite import Gitolite
from mirrord.model.codes import Code
from mirrord.model.login import Login
from mirrord.model.mirror import Credential, KeyInFile, Mirror, Rule
from mirrord.model.outcome import Problem
from mirrord.policy import layout, rules
from mirrord.policy.net.guard import Guard, NotPublic
from mirrord.policy.net.jump import jump_of
from mirrord.policy.net.pins import Pins
from mirrord.policy.net.url import Url, parse_url
from mirrord.repo import blocking
from mirrord.repo.config.reader import read_plain_config
from mirrord.repo.identity import identify_directory
from mirrord.store import credentials, mirrors
from mirrord.store.database import Database
from mirrord.transport.dialer import is_address, system_resolve
from mirrord.transport.https.visibility import Asker
from mirrord.transport.remote import Remote, timed_out
from mirrord.transport.remotes import Remotes
from mirrord.transport.ssh.host_keys import fingerprint
from mirrord.vault import Vault

# In seconds: for one login, and for asking all targets whether they are public.
_LOGIN_TIMEOUT = 45.0
_VISIBILITY_TIMEOUT = 20.0
_QUESTIONS_AT_ONCE = 4
# These errors show that the login has worked, since they are about one repository.
_AFTER_LOGIN = (Code.TARGET_NOT_FOUND, Code.ACCESS_DENIED, Code.WRONG_KIND_OF_TARGET)


class Drafts:
    def __init__(
        self,
        db: Database,
        vault: Vault,
        settings: CurrentSettings,
        environment: Environment,
        reconciler: RuleReconciler,
    ) -> None:
        self._db = db
        self._vault = vault
        self._settings = settings
        self._environment = environment
        self._reconciler = reconciler
        # The text of the draft that was loaded last. A restore connects many times with one draft.
        self._last: tuple[str, Loaded, Rule] | None = None

    async def describe_daemon(self) -> m.DaemonView:
        settings = self._settings()

        def describe() -> m.DaemonView:
            is_device = settings.file and settings.file.is_char_device()
            drop_ins = None if is_device else settings.drop_in_directory
            gids = [os.getegid(), *os.getgroups()]
            has_store = settings.lfs_store is not None
            return m.DaemonView(
                os.geteuid(), gids, _is_service(), bytes(drop_ins) if drop_ins else None, has_store
            )

        return await blocking.on_own_thread(describe)

    async def check(self, draft: m.Draft) -> m.DraftView:
        """Raises BadInput if the settings forbid the target, unless allow_networks would help."""
        loaded, rule = await self._load(draft)
        target = rules.origin_of(rule.url)
        routes = [(target, jump_of(target, rule.options))]
        if rule.options.api_credential or rule.options.api_url:
            routes.append((detect.api_address(target, rule.options), None))
        networks: list[str] = []
        for url, jump in routes:
            try:
                await loaded.outbound.dialer.check(url, jump)
            except NotPublic:
                lacking = await _lacking_networks(jump.host, loaded) if jump else []
                if not jump or is_address(url.host):
                    lacking += await _lacking_networks(url.host, loaded)
                if not lacking:
                    raise
                networks += lacking
        is_stored = False
        if draft.token is not None:
            check_login(draft.username or "", draft.token, draft.text)
            with suppress(NotFound):
                stored = await self._stored(rule.credential or "")
                user = draft.username or stored.credential.username
                is_stored = (stored.login.secret, stored.credential.username) == (
                    draft.token.encode(),
                    user,
                )
        return m.DraftView(list(dict.fromkeys(networks)), is_stored)

    async def try_login(self, draft: m.Draft) -> m.LoginView:
        loaded, rule = await self._load(draft)
        mirror = await self._sample(draft, loaded, rule)
        try:
            with trio.move_on_after(_LOGIN_TIMEOUT):
                async with self._connection(loaded, mirror) as (remote, forges):
                    view = await _log_in(mirror, remote, forges)
                    pinned = Pins.parse(remote.host_key)
                    shown = ", ".join(map(fingerprint, pinned.target))
                    if pinned.jump:
                        shown += f"; the jump host's is {', '.join(map(fingerprint, pinned.jump))}"
                    return replace(view, host_key=remote.host_key, fingerprint=shown or None)
            raise timed_out(_LOGIN_TIMEOUT)
        except Failure as failure:
            return m.LoginView(False, failure.problem)

    @asynccontextmanager
    async def reading(
        self, draft: m.Draft, repo: bytes | None
    ) -> AsyncIterator[tuple[Rule, Mirror, Remote, ForgeAccess]]:
        """Connect to the target that the draft gives to a path, or with None to its server."""
        last = self._last
        loaded, rule = last[1:] if last and last[0] == draft.text else await self._load(draft)
        url = rules.place(rule, rule.root, repo).url if repo else rules.origin_of(rule.url).text
        if url is None:
            raise NotFound(Code.NOT_FOUND, "the URL gives that path no target")
        mirror = await self._mirror(draft, loaded, rule, url)
        async with self._connection(loaded, mirror) as (remote, forges):
            yield rule, mirror, remote, forges

    async def origin_of(self, draft: m.Draft) -> Url:
        _, rule = await self._load(draft)
        return rules.origin_of(rule.url)

    async def login_in_place_of(self, draft: m.Draft, old: OpenCredential) -> OpenCredential | None:
        """The draft's login, if the draft's server refuses the old one."""
        loaded, rule = await self._load(draft)
        url, key = rules.origin_of(rule.url).text, await self._vault.read_key()
        try:
            mirror = unstored_mirror(replace(rule, credential=rule.name), rule.root, url, old, key)
            with trio.move_on_after(_LOGIN_TIMEOUT):
                async with self._connection(loaded, mirror) as (remote, _):
                    await remote.check_exists()
        except Failure as failure:
            if failure.problem.code in LOGIN_REFUSED:
                return await self._named(draft, loaded, rule)
        return None

    async def preview(self, draft: m.Draft) -> m.PreviewView:
        loaded, rule = await self._load(draft)
        placements = await self._placements(draft, loaded, rule)
        plain = {each.name for each in loaded.settings.rules if not each.options.encrypt}
        new = [
            i for i, p in enumerate(placements) if p.action in ("add", "change") and p.rule in plain
        ]
        remaining, done = iter(new), itertools.count(1)

        async def ask_some() -> None:
            async with aclosing(Asker(loaded.outbound.dialer, loaded.outbound.tls)) as asker:
                # After a failure, the remaining targets stay unknown. Each sync asks again anyway.
                with suppress(Failure):
                    for index in remaining:
                        public = await asker.is_public(parse_url(placements[index].url or ""))
                        placements[index] = replace(placements[index], target_public=public)
                        note_done(next(done))

        with (
            trio.move_on_after(_VISIBILITY_TIMEOUT),
            tally.counting(len(new), "targets checked", _VISIBILITY_TIMEOUT) as note_done,
        ):
            async with trio.open_nursery() as workers:
                for _ in range(_QUESTIONS_AT_ONCE):
                    workers.start_soon(ask_some)
        own = [os.fsencode(p.repo) for p in placements if p.rule == rule.name and p.action == "add"]
        unreadable = await trio.to_thread.run_sync(_unreadable, own, abandon_on_cancel=True)
        return m.PreviewView(placements, unreadable)

    async def _load(self, draft: m.Draft) -> tuple[Loaded, Rule]:
        file = self._settings().file
        named, drop_in = str(file) if file else None, (f"{draft.rule}.toml", draft.text)
        loaded = await load_named(lambda: load_settings(named, draft=drop_in))
        for rule in loaded.settings.rules:
            if rule.name == draft.rule:
                self._last = draft.text, loaded, rule
                return loaded, rule
        raise BadInput(Code.BAD_SETTING, f"the draft has no rule {draft.rule}")

    @asynccontextmanager
    async def _connection(
        self, loaded: Loaded, mirror: Mirror
    ) -> AsyncIterator[tuple[Remote, ForgeAccess]]:
        with closing(Remotes(lambda: loaded.outbound)) as remotes:
            logins = Logins(self._db, self._vault, lambda: loaded.settings)
            forges = ForgeAccess(replace(self._environment, http=remotes.origin), logins)
            login = await logins.login_of(mirror)
            async with aclosing(remotes.remote(mirror, login, logins.commands)) as remote:
                yield remote, forges

    async def _placements(
        self, draft: m.Draft, loaded: Loaded, rule: Rule
    ) -> list[m.PlacementView]:
        # The secrets that setup brings will be stored by the time that the rule applies.
        own = rule
        if draft.token is not None:
            own = replace(own, token_file=b"-")
        elif rules.origin_of(rule.url).scheme == "ssh":
            stored = await self._db.run(credentials.load_all)
            own = own if rule.credential in stored else replace(own, credential=None)
        if draft.has_recovery_key and rule.recovery_key:
            own = replace(own, key_in_file=KeyInFile("", rule.recovery_key))
        return await self._reconciler.preview(
            [own if r is rule else r for r in loaded.settings.rules]
        )

    async def _sample(self, draft: m.Draft, loaded: Loaded, rule: Rule) -> Mirror:
        """An unstored mirror to one of the rule's targets, with the host key if one is pinned."""
        placed = await self._placements(draft, loaded, rule)
        urls = (
            p.url for p in placed if p.rule == rule.name and p.action not in ("refuse", "retire")
        )
        url = min(filter(None, urls), key=len, default=rules.origin_of(rule.url).text)
        mirror = await self._mirror(draft, loaded, rule, url)
        pinned = (
            Pins.parse(each.host_key)
            if each.options.jump == rule.options.jump
            else Pins(Pins.parse(each.host_key).target)
            for each in await self._db.run(mirrors.load_ruled)
            if each.host_key
            and each.rule == rule.name
            and parse_url(each.url).origin == parse_url(url).origin
        )
        return replace(mirror, host_key=Pins.parse(mirror.host_key).over(next(pinned, Pins())).text)

    async def _mirror(self, draft: m.Draft, loaded: Loaded, rule: Rule, url: str) -> Mirror:
        named = await self._named(draft, loaded, rule)
        return unstored_mirror(rule, rule.root, url, named, await self._vault.read_key())

    async def _named(self, draft: m.Draft, loaded: Loaded, rule: Rule) -> OpenCredential | None:
        if draft.token is not None or rule in loaded.tokens:
            token = draft.token or loaded.tokens[rule]
            stored = (await self._db.run(credentials.load_all)).get(rule.credential or "")
            user = (
                draft.username or rule.username or (stored and stored.username) or DEFAULT_USERNAME
            )
            return OpenCredential(
                Credential(rule.name, "token", user, "", None), Login(token.encode())
            )
        return await self._stored(rule.credential) if rule.credential else None

    async def _stored(self, name: str) -> OpenCredential:
        return await self._db.run(open_credential, await self._vault.read_key(), name)


async def _log_in(mirror: Mirror, remote: Remote, forges: ForgeAccess) -> m.LoginView:
    """Raises a Failure unless the login works. Any other problem of this target is returned."""

    def creates_private(forge: Forge) -> bool:
        # On gitolite, the server's own rules decide who reads a new repository.
        options = mirror.options
        return options.create and not (options.publish or isinstance(forge, Gitolite))

    if mirror.auth == "ssh" and not mirror.credential:
        # Each mirror will get a deploy key through the API, so only the API's token can be tried.
        async with forges.open(mirror, remote) as (forge, _):
            creates = not await forge.look_up() and creates_private(forge)
            return m.LoginView(True, None, creates_private=creates)
    try:
        await remote.check_exists()
        # Only a target that exists is asked for write access, since asking may create it.
        reading = await remote.advertise()
        if not mirror.options.encrypt:
            return m.LoginView(True, None)
        layout.refuse_plain_target(reading.refs)
        ids = {branch.source_id for branch in map(parse_branch, reading.refs) if branch}
        return m.LoginView(True, None, source_ids=sorted(ids))
    except Failure as failure:
        if failure.problem.code not in _AFTER_LOGIN:
            raise
        problem = failure.problem
    if mirror.options.create:
        try:
            async with forges.open(mirror, remote) as (forge, _):
                if not await forge.look_up():
                    return m.LoginView(True, None, creates_private=creates_private(forge))
        except Failure as failure:
            if failure.problem.code in LOGIN_REFUSED:
                raise
            problem = failure.problem
    return m.LoginView(True, replace(problem, message=f"{mirror.url}: {problem.message}"))


async def _lacking_networks(host: str, loaded: Loaded) -> list[str]:
    """Each of the host's addresses that the guard forbids, as a range of its own.

    The list is empty if an address cannot be a git server's, such as a cloud's metadata service.
    """
    try:
        addresses = [ip_address(text) for text in await system_resolve(host)]
    except OSError:
        return []
    addresses = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
    if any(a.is_link_local or a.is_multicast or a.is_unspecified for a in addresses):
        return []
    guard = Guard(allow_networks=tuple(map(ip_network, loaded.settings.allow_networks)))
    lacking = []
    for address in addresses:
        try:
            guard.check_addresses(host, [str(address)])
        except NotPublic:
            lacking.append(str(ip_network(address)))
    return lacking


def _unreadable(repos: Sequence[bytes]) -> list[Problem]:
    problems = []
    for found in filter(None, map(identify_directory, tally.each(repos, "repositories read"))):
        try:
            read_plain_config(found.repo)
        except Failure as failure:
            problems.append(failure.problem)
    return list(dict.fromkeys(problems))


def _is_service() -> bool:
    try:
        groups = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return False
    return any(line.endswith("/system.slice/mirrord.service") for line in groups)
