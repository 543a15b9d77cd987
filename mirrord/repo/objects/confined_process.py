"""The program that reads other users' objects with libgit2. confined.py is the daemon's side.

It starts with no secret, and parses nothing itself. For each socket that the daemon passes it, it
forks a reader. The reader gets the rules that confine it to one source's object folders, enforces
them, and then answers questions until the socket closes.
"""

import ctypes
import gc
import os
import signal
import socket
import sys
from contextlib import suppress

import msgspec

from mirrord.gitwire.pack import BLOB, encode_pack
from mirrord.repo.git import sandbox
from mirrord.repo.objects.in_process import InProcessReader, NeedsGit

# An object's file may be a pipe, which would block a reader for ever.
ANSWER_TIMEOUT = 5
HEADER_BYTES = 4
# Begins a reader's question whether the target has an id. No msgpack value begins with this byte.
HAS = b"\xc1"


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(HEADER_BYTES) + message


def fork_readers(daemon: socket.socket) -> None:
    # A reader pays for each page that it writes to. So it collects no garbage, and skips the
    # handlers of `os.fork`, which a process with one thread does not need.
    gc.disable()
    fork = ctypes.PyDLL(None).fork
    sandbox.give_up_privileges()
    # These load what each reader would otherwise have to load again.
    sandbox.has_landlock()
    encode_pack([(BLOB, b"")])
    signal.signal(signal.SIGCHLD, _reap_readers)
    while descriptors := socket.recv_fds(daemon, 1, 1)[1]:
        if fork() == 0:
            try:
                daemon.close()
                _serve(socket.socket(fileno=descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _reap_readers(*_: object) -> None:
    """Unlike ignoring the signal, this has the readers' CPU time counted."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve(daemon: socket.socket) -> None:
    header, [rules], _, _ = socket.recv_fds(daemon, HEADER_BYTES, 1)
    path = daemon.recv(int.from_bytes(header), socket.MSG_WAITALL)
    sandbox.enforce(rules)
    signal.alarm(ANSWER_TIMEOUT)
    reader = InProcessReader(path)
    while True:
        signal.alarm(0)
        question, *arguments = msgspec.msgpack.decode(_receive(daemon))
        signal.alarm(ANSWER_TIMEOUT)
        if question in ("pack", "pointers") and arguments[1] is None:
            arguments[1] = _ManyHaves(daemon)
        try:
            answer = getattr(reader, question)(*arguments)
        except NeedsGit:
            answer = None
        daemon.sendall(framed(msgspec.msgpack.encode(answer)))


def _receive(daemon: socket.socket) -> bytes:
    """Ends the reader once the daemon has closed the socket."""
    if not (header := daemon.recv(HEADER_BYTES, socket.MSG_WAITALL)):
        os._exit(0)
    return daemon.recv(int.from_bytes(header), socket.MSG_WAITALL)


class _ManyHaves:
    """The ids that the target has, if they are too many to send. The daemon is asked about each."""

    def __init__(self, daemon: socket.socket) -> None:
        self._daemon = daemon

    def __contains__(self, object_id: bytes) -> bool:
        self._daemon.sendall(framed(HAS + object_id))
        return _receive(self._daemon) == b"y"


if __name__ == "__main__":
    fork_readers(socket.socket(fileno=sys.stdin.fileno()))
