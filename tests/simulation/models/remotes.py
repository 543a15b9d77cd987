"""Replaces `Remotes` and `Remote`. It shows each request to the world's invariants."""

import contextvars
import random

import trio

from mirrord.errors import ConnectionLost, Failure
from mirrord.gitwire.advertisement import Advertisement
from mirrord.transport import errors
from mirrord.transport.remote import timed_out
from tests.simulation.models.forge_api import ForgeApi
from tests.simulation.models.hosts import FORGE
from tests.simulation.models.lfs import LfsServer
from tests.simulation.models.targets import Push

# Set while the daemon serves `verify`.
IS_LOOKING = contextvars.ContextVar("is_looking", default=False)
_OFFERED = frozenset([b"report-status", b"delete-refs", b"side-band-64k", b"agent=git/2"])


class Network:
    def __init__(self, world):
        self._world = world

    def remote(self, mirror, login, commands):
        return Connection(self._world, mirror, login.secret)

    def origin(self, url, mirror, login):
        return ForgeApi(self._world)

    async def check_address(self, url, jump):
        pass

    async def is_public(self, url):
        return await _ask_if_public(*self._world.locate(url.text))


async def _ask_if_public(host, target):
    if host.name != FORGE:
        return None
    await host.reach()
    return target.is_public


class Connection:
    host_key = None

    def __init__(self, world, mirror, secret):
        self.mirror = mirror
        self.host, self.target = world.locate(mirror.url)
        self.stateless = self.host.name == FORGE
        # Over SSH: a receive-pack has listed its refs, and waits for a push.
        self.is_prepared = False
        self.is_connected = False
        # Whether the target has ever listed its refs to this mirror under this secret.
        self.has_worked = mirror.credential_worked
        self._world, self._secret = world, secret

    async def take_connection(self, idle):
        assert (idle.host, idle._secret) == (self.host, self._secret)
        self.is_connected, idle.is_connected, idle.is_prepared = True, False, False

    def before_login(self, wait):
        pass

    async def is_public(self):
        return await _ask_if_public(self.host, self.target)

    async def check_exists(self):
        await self._request("question")

    async def prepare(self):
        if self.stateless or self.is_prepared:
            return None
        return await self._list("preparation")

    async def advertise(self):
        return await self._list("look" if IS_LOOKING.get() else "reading")

    async def list_refs(self, prefix):
        listed = (await self.advertise()).refs
        self.is_prepared = False
        return {name: value for name, value in listed.items() if name.startswith(prefix)}

    async def accepts_new_key(self):
        """The hosts know every key that has not been revoked."""
        return True

    async def symrefs(self, names):
        await self._request("question")
        return dict.fromkeys(names)

    async def head(self):
        await self._request("question")
        return self.target.head if self.target.head in self.target.refs else b""

    async def output_of(self, command_line):
        """The key has no shell."""
        await self._request("question")
        return b"", b"fatal: unrecognized command"

    async def lfs(self, operation):
        await self._request("question")
        return LfsServer(self._world, self.target, lambda: self._world.note_upload(self))

    async def make_idle(self):
        self.is_prepared = False

    aclose = make_idle

    async def push(self, request, report):
        if not (self.stateless or self.is_prepared):
            await self._list("preparation")
        self.is_prepared, content = False, request.start
        while request.more and (piece := await request.more()):
            content += piece
        await trio.lowlevel.checkpoint_if_cancelled()
        self._world.runtime.note_operation()
        delivery = self._world.note_push(self, Push.decode(content))
        try:
            await self._request("push")
        except trio.Cancelled:
            # The request has left, whatever becomes of its sender.
            self._world.land_later(delivery, self._world.config.latency * random.random())
            raise
        await self._lose_or_delay(delivery)
        answer = self._world.land(delivery)
        with self.host.serving():
            await trio.sleep(self._world.config.latency)
        if self.host.faults.meet("lost_answer"):
            raise ConnectionLost("it closed with no message")
        report.feed(answer.encode())

    async def _lose_or_delay(self, delivery):
        meet, stall_timeout = self.host.faults.meet, self._world.config.stall_timeout
        if meet("lost_push"):
            raise ConnectionLost("it closed with no message")
        if late := meet("late_landing"):
            self._world.land_later(delivery, late.value)
            raise errors.from_http(502, "", "") if self.stateless else ConnectionLost("it closed")
        if slow := meet("slow_hook"):
            self._world.land_later(delivery, slow.value)
            with self.host.serving():
                await trio.sleep(stall_timeout)
            raise timed_out(stall_timeout)

    async def _list(self, purpose):
        self.is_prepared = False
        await self._request(purpose)
        refs, as_of = self._replica()
        if purpose == "reading":
            self.has_worked = True
            self._world.note_reading(self, refs, as_of)
        self.is_prepared = not self.stateless
        return Advertisement(dict(refs), set(), _OFFERED)

    def _replica(self):
        """The refs that a reading shows, and the time at which the target had them."""
        now, target = trio.current_time(), self.target
        for kind in ("lag", "uneven_replicas"):
            fault = self.host.faults.get(kind)
            if fault and (kind == "lag" or random.random() < 0.5):
                began, seconds = fault.value
                refs, since = target.refs_at(as_of := max(began, now - seconds))
                if refs != target.refs:
                    self.host.faults.meet(kind)
                return refs, max(as_of, since)
        return target.refs, now

    async def _request(self, purpose):
        began, host, mirror = trio.current_time(), self.host, self.mirror
        await trio.lowlevel.checkpoint_if_cancelled()
        with host.serving():
            self._world.note_request(self, purpose)
            try:
                await host.reach()
                host.secrets[mirror.credential or mirror.id] = self._secret
                host.log_in(self._secret)
            except Failure as failure:
                self._world.note_login(self, purpose, began, failure)
                raise
        self.is_connected = True
        self._world.note_login(self, purpose, began, None)
        if not self.target.exists:
            raise errors.absent("repository not found")
