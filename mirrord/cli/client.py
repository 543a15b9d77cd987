"""Sends requests to the daemon's socket, and reads the replies."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from mirrord import tally
from mirrord.config import Settings
from mirrord.control import framing
from mirrord.control.messages import Notify, Request
from mirrord.errors import Unreachable
from mirrord.model.codes import Code
from mirrord.text import readable

T = TypeVar("T")

# Seconds to wait for a reply that does not depend on a target.
TIMEOUT = 30.0
_READ_SIZE = 2**20
# Reads that many bytes from the daemon, or fewer at the end.
_Read = Callable[[int], bytes]


class Client:
    def __init__(self, settings: Settings, *, own_daemon: bool = False) -> None:
        """With `own_daemon`, use only these settings' socket, even if a system daemon runs too."""
        self._candidates = (settings.socket,) if own_daemon else settings.client_sockets
        # The socket that last accepted a connection; until then, the configured socket.
        self.socket_path: Path = settings.socket

    def ask(self, request: Request, shape: type[T], timeout: float | None = TIMEOUT) -> T:
        """Send a request and return its result. An error from the daemon is raised as a Failure.

        Meanwhile `tally.listener` hears how far the daemon has got.
        """
        if tally.listener.get():
            request = replace(request, with_tallies=True)
        with self._asking(request, timeout) as replies:
            return _reply_in(replies, shape)

    def download(self, request: Request, write: Callable[[bytes], object]) -> int:
        """Pass the file that follows the reply to `write`, and return the file's length."""
        with self._asking(request, None) as replies:
            length = _reply_in(replies, int)
            for offset in range(0, length, _READ_SIZE):
                write(_read(replies, min(_READ_SIZE, length - offset)))
        return length

    def each_reply(self, request: Request, shape: type[T]) -> Iterator[T]:
        """Yield the results of a request that has many replies. A result of None ends them."""
        with self._asking(request, None) as replies:
            while (result := _reply_in(replies, shape | None)) is not None:  # type: ignore[arg-type]
                yield result

    def open_stream(self, request: Request) -> socket.socket:
        """Send a request, and return the connection after the reply. The caller closes it."""
        daemon = self.connect()
        try:
            daemon.settimeout(None)
            self.exchange(daemon, framing.frame(request), type(None))
        except BaseException:
            daemon.close()
            raise
        return daemon

    def exchange(self, stream: socket.socket, message: bytes, shape: type[T]) -> T:
        """Send a message on an open connection, and return the result in its reply."""
        with suppress(ConnectionError):
            stream.sendall(message)
        # The read is unbuffered, so that the bytes after the reply stay in the socket.
        return _reply_in(lambda size: stream.recv(size, socket.MSG_WAITALL), shape)

    @contextmanager
    def _asking(self, request: Request, timeout: float | None) -> Iterator[_Read]:
        message = framing.frame(request)
        framing.request_length(message[: framing.HEADER_BYTES])  # raises if it is too large
        with self.connect() as daemon, daemon.makefile("rb") as replies:
            daemon.settimeout(timeout)
            began = time.monotonic()

            def read(size: int) -> bytes:
                """The timeout is for the whole request, however many tallies arrive."""
                if timeout is not None:
                    if (left := began + timeout - time.monotonic()) <= 0:
                        raise TimeoutError
                    daemon.settimeout(left)
                return replies.read(size)

            try:
                # A daemon that closes early has sent a reply that says why.
                with suppress(ConnectionError):
                    daemon.sendall(message)
                yield read
            except TimeoutError:
                raise Unreachable(
                    Code.NO_ANSWER, f"the daemon did not answer within {timeout:g} s"
                ) from None

    def connect(self) -> socket.socket:
        """Connect to the first of the candidate sockets that accepts."""
        causes, denied = [], False
        for path in self._candidates:
            daemon = socket.socket(socket.AF_UNIX)
            try:
                daemon.settimeout(TIMEOUT)
                daemon.connect(str(path))
            except OSError as error:
                daemon.close()
                causes.append(f"{readable(str(path))} ({error.strerror or error})")
                denied |= isinstance(error, PermissionError)
            else:
                self.socket_path = path
                return daemon
        raise Unreachable(
            Code.DAEMON_UNREACHABLE,
            f"cannot reach the daemon at {' or '.join(causes)}",
            "Join the socket's group (the socket_group setting)."
            if denied
            else "Start it with `systemctl start mirrord` or `mirrord run`, or name its socket in "
            "MIRRORD_SOCKET.",
        )

    def notify(self, repo: bytes) -> None:
        """Ask the daemon to read a repository's refs, as the hook does."""
        with self.connect() as daemon, suppress(OSError):  # the sweep makes up for a lost message
            daemon.sendall(framing.frame(Notify(repo, by_hook=False)))


def _reply_in(replies: _Read, shape: type[T]) -> T:
    """Read up to the next result, and pass the tallies before it to the listener."""
    tell = None
    try:
        while True:
            length = int.from_bytes(_read(replies, framing.HEADER_BYTES))
            reply = framing.decode_reply(_read(replies, length), shape)
            if not isinstance(reply, tally.Tally):
                return reply
            if tell := tally.listener.get():
                tell(reply)
    finally:
        if tell:
            tell(None)


def _read(replies: _Read, size: int) -> bytes:
    with suppress(ConnectionError):
        if len(data := replies(size)) == size:
            return data
    raise Unreachable(
        Code.DAEMON_UNREACHABLE,
        "the daemon stopped before it answered",
        "Its log says why. Start it again; queued syncs are not lost.",
    )
