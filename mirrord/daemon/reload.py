"""Changes the settings of a running daemon. Attempts under way go on to their end."""

import os
import ssl
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from mirrord.config import Settings, read_token
from mirrord.control import messages as m
from mirrord.daemon.admin import rule_reconciler
from mirrord.daemon.admin.rule_reconciler import RuleReconciler
from mirrord.daemon.alerts import last_channels
from mirrord.daemon.alerts.channels import AlertChannel, alert_channels
from mirrord.daemon.startup import group_id
from mirrord.errors import BadInput, Failure
from mirrord.model.codes import Code
from mirrord.model.mirror import Rule
from mirrord.repo import blocking
from mirrord.text import readable
from mirrord.transport.https.tls import tls_context
from mirrord.transport.ssh import keys

log = structlog.get_logger()

_NEED_RESTART = (
    *("socket", "socket_mode", "socket_group", "state_dir", "secret_key_file"),
    *("http_listen", "log_format"),
)
_NOT_SETTINGS = ("file", "blank", "client_sockets")


class Setup(Struct, frozen=True):
    """Settings, with all that they name looked up. So nothing can fail while they are applied."""

    settings: Settings
    admin_gid: int | None
    tls: ssl.SSLContext
    channels: dict[str, AlertChannel]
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
        last_channels.recall(settings, state_dir, tls) | alert_channels(settings, tls),
        read_token(settings.http_token_file) if settings.http_token_file else None,
        {rule: read_token(Path(os.fsdecode(rule.token_file))) for rule in rules if rule.token_file},
    )


class Reloader:
    def __init__(
        self,
        setup: Setup,
        read: Callable[[], Settings],
        spread: Callable[[Setup], None],
        rules: RuleReconciler,
    ) -> None:
        """`spread` hands a setup to each part of the daemon."""
        self.setup = setup
        self._read = read
        self._spread = spread
        self._rules = rules
        self._turn = trio.Lock()

    async def start(self) -> None:
        """Put the rules in force, and bring the mirrors that exist in line with them."""
        async with self._turn:
            await trio.to_thread.run_sync(last_channels.remember, self.setup.settings)
            await self._rules.replace_rules(
                self.setup.settings.rules, self.setup.tokens, deep=False
            )

    async def reload(self, *, dry_run: bool) -> m.ReloadView:
        """Raises BadInput, with the old settings still in force, if the new ones are wrong."""
        # Reloads take turns only among themselves, so that the last one wins.
        async with nullcontext() if dry_run else self._turn:
            old, new = self.setup.settings, await self._look_up(dry_run)
            names = (name for name in old.__struct_fields__ if name not in _NOT_SETTINGS)
            differing = [n for n in names if getattr(old, n) != getattr(new.settings, n)]
            later = tuple(name for name in differing if name in _NEED_RESTART)
            changed = tuple(name for name in differing if name not in later)
            if dry_run:
                placements = await self._rules.preview(new.settings.rules)
            else:
                settings = replace(new.settings, **{name: getattr(old, name) for name in later})
                placements = await self._put_in_force(replace(new, settings=settings))
                log.info("reloaded", changed=",".join(changed), needs_restart=",".join(later))
        if not dry_run and any(rule.key_type == "rsa" for rule in new.settings.rules):
            await self._rules.apply()
        file = readable(str(new.settings.file)) if new.settings.file else None
        return m.ReloadView(file, changed, later, tuple(placements))

    async def _look_up(self, dry_run: bool) -> Setup:
        old = self.setup.settings
        try:
            new = await off_the_loop(lambda: look_up(self._read(), old.state_dir))
            if old.file and not new.settings.file:
                raise BadInput(Code.BAD_SETTING, f"{readable(str(old.file))} has gone")
        except BadInput as fault:
            if not dry_run:
                log.error("reload_failed", error=fault.problem.message)
            hint = f"{fault.problem.hint} The daemon keeps its settings.".strip()
            raise BadInput(Code.BAD_SETTING, fault.problem.message, hint) from None
        return new

    async def _put_in_force(self, new: Setup) -> list[m.PlacementView]:
        def take_effect() -> None:
            self.setup = new
            self._spread(new)

        placements = await self._rules.replace_rules(new.settings.rules, new.tokens, take_effect)
        await trio.to_thread.run_sync(last_channels.remember, new.settings)
        return list(map(rule_reconciler.view, placements))


async def off_the_loop(read: Callable[[], Setup]) -> Setup:
    """A file on a disk that hangs must hold up neither the daemon nor its end."""
    try:
        return await blocking.on_own_thread(read)
    except Failure as failure:
        if failure.problem != blocking.stalled().problem:
            raise
        cause = f"reading the settings, or a file that they name, takes over {blocking.TIMEOUT:g} s"
        raise BadInput(Code.BAD_SETTING, cause, "Check the disks that they are on.") from None


def _with_normal_host_key(rule: Rule) -> Rule:
    try:
        return replace(rule, host_key=rule.host_key and keys.normal_host_key(rule.host_key))
    except BadInput as fault:
        cause = f"rule {rule.name}: {fault.problem.message}"
        raise BadInput(Code.BAD_SETTING, cause, fault.problem.hint) from None
