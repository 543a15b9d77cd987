"""Answers the requests that are for administrators alone."""

from collections import Counter
from collections.abc import Callable
from typing import assert_never

import trio

from mirrord.control import messages as m
from mirrord.daemon.admin.named_credentials import Credentials
from mirrord.daemon.admin.rule_reconciler import RuleReconciler
from mirrord.daemon.alerts.review import Alerts
from mirrord.daemon.reload import Reloader
from mirrord.errors import Failure, StoreFailure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.policy.rules import is_ruled
from mirrord.store import backup, credentials, mirrors
from mirrord.store.database import Database
from mirrord.text import readable


class AdminRequests:
    def __init__(
        self,
        db: Database,
        clock: Callable[[], float],
        secrets: Credentials,
        rules: RuleReconciler,
        reloader: Reloader,
        alerts: Alerts,
    ) -> None:
        self._db = db
        self._clock = clock
        self._secrets = secrets
        self._rules = rules
        self._reloader = reloader
        self._alerts = alerts
        self._backing_up = trio.CapacityLimiter(1)

    async def answer(self, request: m.AdminRequest) -> object:
        match request:
            case m.SetCredential():
                await self._secrets.set_credential(request.name, request.changes)
                # A rule may have been waiting for it.
                await self._rules.apply()
                return next(
                    c for c in await self._db.run(credentials.views) if c.name == request.name
                )
            case m.RemoveCredential():
                await self._secrets.remove_credential(request.name)
                return None
            case m.ListCredentials():
                return await self._db.run(credentials.views)
            case m.Rules():
                if request.repo is None:
                    return await self._list_rules()
                return await self._rules.explain(request.repo)
            case m.Reload():
                return await self._reloader.reload(dry_run=request.dry_run)
            case m.KeyState():
                return await self._secrets.key_state()
            case m.Rekey():
                return await self._secrets.rekey(request)
            case m.Backup():
                await self._db.check()
                database, now = self._reloader.setup.settings.database, self._clock()
                return await trio.to_thread.run_sync(
                    backup.make_copy, database, now, limiter=self._backing_up
                )
            case _:
                assert_never(request)

    async def concerns(self, *, thorough: bool = False) -> list[Problem]:
        """What is wrong apart from any one mirror. `thorough` also checks the secret key, and reads
        the whole database; damage is raised.
        """
        if thorough:
            await self._db.check()
        about_key = await self._key_concerns() if thorough else []
        stoppage = await self._db.run(self._alerts.stoppage)
        refusals = (
            Problem(
                Code.RULE_REFUSED,
                f"rule {r.rule} cannot mirror {r.repo}: {r.reason}",
                "Mend that, or leave it out with the rule's `skip`. If a repository has moved, "
                "`mirrorctl move OLD NEW` takes its mirrors along.",
            )
            for r in self._rules.refusals or ()
        )
        undelivered = (delivery.problem for delivery in self._alerts.deliveries.values())
        return [*about_key, *filter(None, [stoppage]), *refusals, *filter(None, undelivered)]

    async def _key_concerns(self) -> list[Problem]:
        try:
            await self._secrets.check_key()
        except StoreFailure:
            raise
        except Failure as failure:
            return [failure.problem]
        if not (await self._secrets.key_state()).unfinished:
            return []
        return [
            Problem(
                Code.REKEY_UNFINISHED,
                "the daemon still runs on the secret key from before `mirrorctl rekey`",
                "Restart it with the new key. If no file holds that, run `mirrorctl rekey` again.",
            )
        ]

    async def _list_rules(self) -> list[m.RuleView]:
        await self._rules.apply()
        ruled = await self._db.run(mirrors.load_ruled)
        counts = Counter(mirror.rule for mirror in ruled if is_ruled(mirror))
        return [
            m.RuleView(
                rule.name,
                readable(rule.root),
                tuple(map(readable, rule.match)),
                tuple(map(readable, rule.skip)),
                rule.url,
                rule.credential,
                counts[rule.name],
                tuple(r for r in self._rules.refusals or () if r.rule == rule.name),
            )
            for rule in self._rules.rules
        ]
