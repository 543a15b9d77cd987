"""The hook's client: tells the daemon at argv[1] to read the repository in GIT_DIR.

The code below is copied into each hook, and runs under `python -IS -c` as whoever pushed. So it
imports only built-in modules, and writes its msgpack message by hand. It has no single quote,
because the hook puts it between single quotes.
"""

import _socket
import posix
import sys


def notify(socket_path: str, repo: bytes) -> None:
    body = b"\x83\xa1v\x01\xa2op\xa6notify\xa4repo\xc5" + len(repo).to_bytes(2, "big") + repo
    daemon = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        # A frozen daemon with a full backlog must not make clients pile up.
        daemon.settimeout(2)
        daemon.connect(socket_path)
        daemon.sendall(len(body).to_bytes(4, "big") + body)
    finally:
        daemon.close()


if __name__ == "__main__":
    posix.chdir(posix.environ.get(b"GIT_DIR", b"."))
    notify(sys.argv[1], posix.getcwdb())
