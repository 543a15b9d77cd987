"""Talks to the daemon."""

import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from mirrord.config import Settings
from mirrord.control import framing
from mirrord.control.messages import Notify, Request
from mirrord.errors import Unreachable
from mirrord.text import readable

T = TypeVar("T")

# For requests that wait for no target.
PATIENCE = 30.0
_TICK = 0.5


class Client:
    def __init__(self, settings: Settings, *, own_daemon: bool = False) -> None:
        """`own_daemon`: the one with these very settings, even if the system has another."""
        self._candidates = (settings.socket,) if own_daemon else settings.client_sockets
        # The one that answered; until then, the likeliest.
        self.socket_path: Path = settings.socket

    def ask(
        self,
        request: Request,
        shape: type[T],
        timeout: float | None = PATIENCE,
        meanwhile: Callable[[], None] | None = None,
    ) -> T:
        """Raises the daemon's refusal as a Failure. `meanwhile` is called while it waits."""
        message = framing.frame(request)
        framing.request_length(message[: framing.HEADER_BYTES])
        with self.connect() as daemon, daemon.makefile("rb") as replies:
            daemon.settimeout(timeout)
            try:
                with suppress(BrokenPipeError):  # it refused at once, and its reply says why
                    daemon.sendall(message)
                if meanwhile:
                    _wait_for_reply(daemon, timeout, meanwhile)
                length = int.from_bytes(replies.read(framing.HEADER_BYTES))
                body = replies.read(length)
            except TimeoutError:
                raise Unreachable(
                    "no_answer", f"the daemon did not answer within {timeout:g} s"
                ) from None
            except OSError:
                length, body = 0, b""
        if not body or len(body) < length:
            raise Unreachable(
                "daemon_unreachable",
                "the daemon stopped before it answered",
                "Start it again; queued work is kept.",
            )
        return framing.decode_reply(body, shape)

    def connect(self) -> socket.socket:
        causes, denied = [], False
        for path in self._candidates:
            daemon = socket.socket(socket.AF_UNIX)
            try:
                daemon.settimeout(PATIENCE)
                daemon.connect(str(path))
            except OSError as error:
                daemon.close()
                causes.append(f"{readable(str(path))} ({error.strerror or error})")
                denied |= isinstance(error, PermissionError)
            else:
                self.socket_path = path
                return daemon
        raise Unreachable(
            "daemon_unreachable",
            f"cannot reach the daemon at {' or '.join(causes)}",
            "Join the socket's group (the socket_group setting)."
            if denied
            else "Start it with `mirrord run`, or name its socket in MIRRORD_SOCKET.",
        )

    def notify(self, repo: bytes) -> None:
        with self.connect() as daemon, suppress(OSError):  # the sweep makes up for a lost one
            daemon.sendall(framing.frame(Notify(repo)))


def _wait_for_reply(
    daemon: socket.socket, timeout: float | None, meanwhile: Callable[[], None]
) -> None:
    began = time.monotonic()
    while not select.select([daemon], [], [], _TICK)[0]:
        if timeout is not None and time.monotonic() - began > timeout:
            raise TimeoutError
        meanwhile()
