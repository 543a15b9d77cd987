"""Joins git to the daemon's connection to a target.

git's `fd::` helper waits for ever if its socket is reset, as when the daemon is killed. So git gets
a socket of ours, which always accepts what git writes and always ends cleanly.
"""

import socket
import threading
from contextlib import suppress
from typing import Self

_PIECE = 2**18
# Enough for the capabilities, which a target sends first.
_GREETING_BYTES = 2**13


class Relay:
    """A context manager. It closes the daemon's socket at the end."""

    def __init__(self, daemon: socket.socket) -> None:
        # The first bytes that the target has sent.
        self.greeting = b""
        self._daemon = daemon
        self._ours, self.for_git = socket.socketpair()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        """Call this once git runs. Starting git changes this process's ids, in every thread."""
        for work in (self._pass_answers, self._pass_requests):
            thread = threading.Thread(target=work, daemon=True)
            thread.start()
            self._threads.append(thread)

    def __exit__(self, *exception: object) -> None:
        for end in (self._daemon, self._ours):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for end in (self._daemon, self._ours, self.for_git):
            end.close()

    def _pass_answers(self) -> None:
        with suppress(OSError):
            while data := self._daemon.recv(_PIECE):
                self.greeting += data[: _GREETING_BYTES - len(self.greeting)]
                self._ours.sendall(data)
        with suppress(OSError):
            self._ours.shutdown(socket.SHUT_WR)

    def _pass_requests(self) -> None:
        with suppress(OSError):
            while data := self._ours.recv(_PIECE):
                with suppress(OSError):  # the daemon has gone, which git learns from the answers
                    self._daemon.sendall(data)
            self._daemon.shutdown(socket.SHUT_WR)
