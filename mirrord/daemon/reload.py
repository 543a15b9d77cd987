"""Changes the settings of a running daemon. Attempts under way go on to their end."""

import os
import ssl
from collections.abc import Callable
from pathlib import Path

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from mirrord.config import Settings, read_token
from mirrord.control import messages as m
from mirrord.daemon import last_channels, rulebook
from mirrord.daemon.listener import group_id
from mirrord.daemon.logs import logging_failures
from mirrord.daemon.rulebook import Rulebook
from mirrord.daemon.secrets import Secrets
from mirrord.errors import BadInput
from mirrord.model import Rule
from mirrord.text import readable
from mirrord.transport import keys
from mirrord.transport.messengers import Messenger, messengers
from mirrord.transport.network import tls_context

log = structlog.get_logger()

_NEED_RESTART = (
    *("socket", "socket_mode", "socket_group", "state_dir", "secret_key_file"),
    *("http_listen", "log_format"),
)


class Setup(Struct, frozen=True):
    """Settings, with all that they name looked up. So nothing can fail while they are applied."""

    settings: Settings
    admin_gid: int | None
    tls: ssl.SSLContext
    messengers: dict[str, Messenger]
    http_token: str | None
    # Of the rules that have a token_file.
    tokens: dict[Rule, str]

    def __repr__(self) -> str:
        return "Setup(...)"


def look_up(settings: Settings, state_dir: Path) -> Setup:
    """`state_dir` is the one in use, which a reload does not change."""
    tls = tls_context(settings.ca_file)
    rules = tuple(map(_with_normal_host_key, settings.rules))
    return Setup(
        replace(settings, rules=rules),
        group_id("admin_group", settings.admin_group),
        tls,
        last_channels.recall(settings, state_dir, tls) | messengers(settings, tls),
        read_token(settings.http_token_file) if settings.http_token_file else None,
        {rule: read_token(Path(os.fsdecode(rule.token_file))) for rule in rules if rule.token_file},
    )


class Reloader:
    def __init__(
        self,
        setup: Setup,
        read: Callable[[], Settings],
        spread: Callable[[Setup], None],
        rules: Rulebook,
        secrets: Secrets,
    ) -> None:
        """`spread` hands a setup to each part of the daemon."""
        self.setup = setup
        self._read = read
        self._spread = spread
        self._rules = rules
        self._secrets = secrets
        self._turn = trio.Lock()

    async def start(self) -> None:
        """Before any attempt, so that a mirror whose rule has gone pushes nothing more."""
        await trio.to_thread.run_sync(last_channels.remember, self.setup.settings)
        await self._renew_tokens()
        with logging_failures():
            await self._rules.apply(search=False)

    async def reload(self, *, dry_run: bool) -> m.ReloadView:
        """Raises BadInput, with the old settings still in force, if the new ones are wrong."""
        async with self._turn:
            old = self.setup.settings
            try:
                new = await trio.to_thread.run_sync(lambda: look_up(self._read(), old.state_dir))
                if old.file and not new.settings.file:
                    raise BadInput("bad_setting", f"{readable(str(old.file))} has gone")
            except BadInput as fault:
                if not dry_run:
                    log.error("reload_failed", error=fault.problem.message)
                hint = f"{fault.problem.hint} The daemon keeps its settings.".strip()
                raise BadInput("bad_setting", fault.problem.message, hint) from None
            names = (
                name
                for name in old.__struct_fields__
                if name not in ("file", "blank", "client_sockets")
            )
            differing = [n for n in names if getattr(old, n) != getattr(new.settings, n)]
            later = tuple(name for name in differing if name in _NEED_RESTART)
            changed = tuple(name for name in differing if name not in later)
            if dry_run:
                placements = await self._rules.preview(new.settings.rules)
            else:
                settings = replace(new.settings, **{name: getattr(old, name) for name in later})
                self.setup = replace(new, settings=settings)
                self._spread(self.setup)
                await trio.to_thread.run_sync(last_channels.remember, settings)
                await self._renew_tokens()
                placements = await self._rules.apply()
                log.info("reloaded", changed=",".join(changed), needs_restart=",".join(later))
        file = readable(str(new.settings.file)) if new.settings.file else None
        return m.ReloadView(file, changed, later, tuple(map(rulebook.view, placements)))

    async def _renew_tokens(self) -> None:
        for rule, token in self.setup.tokens.items():
            with logging_failures():
                await self._secrets.ensure_token(rule.credential or "", rule.username, token)


def _with_normal_host_key(rule: Rule) -> Rule:
    try:
        return replace(rule, host_key=rule.host_key and keys.normal_host_key(rule.host_key))
    except BadInput as fault:
        cause = f"rule {rule.name}: {fault.problem.message}"
        raise BadInput("bad_setting", cause, fault.problem.hint) from None
