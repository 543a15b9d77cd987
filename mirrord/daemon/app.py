"""Puts the daemon together."""

import os
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress

import structlog
import trio

from mirrord import __version__
from mirrord.config import Settings
from mirrord.control import messages as m
from mirrord.daemon import systemd
from mirrord.daemon.admin.edits import Edits
from mirrord.daemon.admin.mirrors import MirrorService
from mirrord.daemon.admin.moves import Moves
from mirrord.daemon.admin.named_credentials import Credentials
from mirrord.daemon.admin.permissions import Peer
from mirrord.daemon.admin.rule_reconciler import RuleReconciler
from mirrord.daemon.alerts.review import Alerts
from mirrord.daemon.api.admin_requests import AdminRequests
from mirrord.daemon.api.mirror_requests import MirrorRequests
from mirrord.daemon.api.socket_server import Server
from mirrord.daemon.api.status import MirrorStatus
from mirrord.daemon.engine.connection_cache import ConnectionCache
from mirrord.daemon.engine.login_breaker import LoginBreakers
from mirrord.daemon.engine.runner import Runner
from mirrord.daemon.engine.scheduler import STORE_RETRY, Scheduler
from mirrord.daemon.engine.watcher import Watcher
from mirrord.daemon.file_budget import FileBudget
from mirrord.daemon.logs import logging_failures
from mirrord.daemon.reload import Reloader, Setup, look_up, off_the_loop
from mirrord.daemon.startup import listening, state_locked
from mirrord.daemon.sweep import Sweep
from mirrord.errors import BadInput, DatabaseDamaged, Failure, StoreFailure
from mirrord.model.mirror import Mirror
from mirrord.repo.objects.reader import ObjectReaders
from mirrord.store import backup, mirrors
from mirrord.store.database import Database
from mirrord.text import readable
from mirrord.transport.remotes import Remotes
from mirrord.vault import Vault

log = structlog.get_logger()

# The daemon answers requests after this long, even if its rules are not in force yet.
_RULES_WAIT = 5.0


class Daemon:
    def __init__(
        self,
        setup: Setup,
        read_settings: Callable[[], Settings],
        vault: Vault,
        db: Database,
        remotes: Remotes,
        nursery: trio.Nursery,
    ) -> None:
        self._file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._budget = budget = FileBudget.of(self._file_limit)
        settings = budget.clamp(setup.settings)
        try:
            self._readers = ObjectReaders(settings)
            backup.scratch_file(settings.database).unlink(missing_ok=True)
        except OSError as error:
            raise StoreFailure(str(error.strerror)) from None
        self._db, self._remotes, self._nursery = db, remotes, nursery
        self._scheduler = scheduler = Scheduler(db, settings, nursery)
        self._watcher = watcher = Watcher(db, scheduler, nursery)
        self._connections, breakers = (
            ConnectionCache(db, vault, remotes, budget.kept_connections),
            LoginBreakers(),
        )
        self._runner = Runner(db, scheduler, watcher, self._connections, self._readers, breakers)
        edits = Edits(db, vault, scheduler, watcher, self._connections)
        service, moves = MirrorService(db, edits, remotes, watcher), Moves(db, edits)
        self._secrets = Credentials(db, vault, edits, breakers)
        self._rules = rules = RuleReconciler(db, edits, moves, breakers)
        self._alerts = alerts = Alerts(db, scheduler, rules)
        self._sweep = Sweep(db, watcher, scheduler, rules, service)
        self.reloader = Reloader(setup, read_settings, self._spread, rules)
        self._admin = AdminRequests(
            db, scheduler.clock, self._secrets, rules, self.reloader, alerts
        )
        self._status = MirrorStatus(db, scheduler, watcher)
        self._commands = MirrorRequests(
            db,
            scheduler,
            watcher,
            self._connections,
            self._runner,
            edits,
            service,
            moves,
            self._status,
            rules,
            self._admin,
        )
        self._server = Server(self._answer, budget.socket_connections)
        watcher.on_unknown_repo, rules.on_refusals = rules.reconsider, alerts.wake
        edits.on_commit = alerts.wake
        scheduler.on_attempt.append(lambda outcome, seconds: alerts.wake())
        self._spread(setup)

    async def start(self, listener: socket.socket, http: socket.socket | None) -> None:
        start_soon = self._nursery.start_soon
        if http:
            from mirrord.daemon.api.http_server import HttpServer

            status = HttpServer(
                self._status,
                self._admin.concerns,
                lambda: self.reloader.setup.http_token,
                self._budget.http_connections,
            )
            self._scheduler.on_attempt.append(status.metrics.count_attempt)
            start_soon(status.serve, http)
        await self._watcher.start()
        await self._secrets.start()
        rules_in_force = await self._nursery.start(self._start_rules)
        await self._scheduler.start(self._runner.attempt)
        with trio.move_on_after(_RULES_WAIT):
            await rules_in_force.wait()
        start_soon(self._server.serve, listener)
        start_soon(self._connections.expire_forever)
        start_soon(self._sweep.audit_forever)
        start_soon(self._sweep.probe_forever)
        start_soon(self._alerts.review_forever)
        for delivery in self._alerts.deliveries.values():
            start_soon(delivery.deliver_forever)
        start_soon(systemd.report_forever, self._scheduler.pulse)

    async def _start_rules(self, task_status: trio.TaskStatus[trio.Event]) -> None:
        """The rules may have changed while the daemon was down, so their mirrors wait for them."""
        in_force = trio.Event()
        async with self._scheduler.paused(await self._db.run(mirrors.ruled_ids)):
            task_status.started(in_force)
            while not in_force.is_set():
                with logging_failures():
                    await self.reloader.start()
                    in_force.set()
                await trio.sleep(0 if in_force.is_set() else STORE_RETRY)
        self._nursery.start_soon(self._sweep.sweep_forever)
        self._nursery.start_soon(self._rules.follow_notifications)
        with logging_failures():
            await self._secrets.key_state()

    async def _answer(self, peer: Peer, request: m.Request) -> object:
        try:
            return await self._commands.answer(peer, request)
        except DatabaseDamaged:
            self._alerts.wake()
            raise

    def _spread(self, setup: Setup) -> None:
        settings = self._budget.clamp(setup.settings)
        if settings.concurrency < setup.settings.concurrency:
            log.warning(
                "concurrency_lowered", concurrency=settings.concurrency, open_files=self._file_limit
            )
        self._remotes.apply(settings, setup.tls)
        for part in (self._readers, self._scheduler, self._connections, self._runner, self._sweep):
            part.apply(settings)
        self._alerts.apply(settings, setup.channels)
        self._server.admin_gid = setup.admin_gid


@asynccontextmanager
async def open_daemon(
    settings: Settings, secret_key: str | None, reread: Callable[[], Settings] | None = None
) -> AsyncIterator[Daemon]:
    """Serves for the length of the block. Attempts that are cut off stay in the queue."""
    setup, http = await off_the_loop(lambda: look_up(settings, settings.state_dir)), None
    vault = Vault(secret_key, settings.secret_key_file)
    with ExitStack() as stack:
        stack.enter_context(state_locked(settings.state_dir))
        db = stack.enter_context(closing(Database(settings.database)))
        remotes = stack.enter_context(closing(Remotes()))
        listener = stack.enter_context(systemd.passed_socket() or listening(settings))
        if settings.http_listen:
            # Imported only here, since the library for metrics takes memory.
            from mirrord.daemon.api.http_server import listening_on

            http = stack.enter_context(listening_on(settings.http_listen))
        async with trio.open_nursery() as nursery:
            daemon = Daemon(setup, reread or (lambda: settings), vault, db, remotes, nursery)
            await daemon.start(listener, http)
            log.info("listening", socket=readable(listener.getsockname()), version=__version__)
            systemd.tell("READY=1")
            yield daemon
            nursery.cancel_scope.cancel()


def stored_mirrors(settings: Settings) -> list[Mirror]:
    """For a daemon that has yet to start."""
    with state_locked(settings.state_dir), closing(Database(settings.database)) as db:
        return trio.run(db.run, mirrors.load_all)


def serve(
    settings: Settings,
    reread: Callable[[], Settings],
    once_listening: Callable[[], None] | None = None,
) -> None:
    """Until SIGTERM or SIGINT. `once_listening` runs on a thread, and may act as a client."""
    secret_key = os.environ.pop("MIRRORD_SECRET_KEY", None)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A core file would hold the secrets.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    async def run_daemon(hangups: trio.MemoryReceiveChannel[None]) -> None:
        async with open_daemon(settings, secret_key, reread) as daemon:
            if once_listening:
                await trio.to_thread.run_sync(once_listening, abandon_on_cancel=True)
            async for _ in hangups:
                # The reloader has logged what is wrong with the settings.
                with logging_failures(), suppress(BadInput):
                    await daemon.reloader.reload(dry_run=False)

    async def main() -> None:
        """Signals have a task of their own, so that no start and no reload delays a stop."""
        hang_up, hangups = trio.open_memory_channel[None](1)
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run_daemon, hangups)
                while await anext(signals) == signal.SIGHUP:
                    with suppress(trio.WouldBlock):  # a reload is waiting already
                        hang_up.send_nowait(None)
                log.info("stopping")
                systemd.tell("STOPPING=1")
                nursery.cancel_scope.cancel()

    try:
        trio.run(main)
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, Failure):
            raise error from None
        raise
