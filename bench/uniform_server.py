"""An HTTPS server on which every repository is private, and has one commit on `main`.

It takes no push. It runs as its own process, and costs far less for each request than git would.
"""

import asyncio
import contextlib
import ssl
import subprocess
import sys
from pathlib import Path

from tests.support.servers import LOGIN


@contextlib.contextmanager
def serving(port, server_pem, commit, down_file):
    """Yields the port; 0 picks a free one. While `down_file` exists, each answer is status 503."""
    command = [sys.executable, "-m", __name__, str(port), server_pem, commit, down_file]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def _packets(*lines):
    return b"".join(b"%04x%s\n" % (len(line) + 5, line) for line in lines) + b"0000"


def _response(status, media_type=b"text/plain", body=b""):
    challenge = b'WWW-Authenticate: Basic realm="git"\r\n' if status == 401 else b""
    head = b"HTTP/1.1 %d -\r\n%sContent-Type: %s\r\nContent-Length: %d\r\n\r\n"
    return head % (status, challenge, media_type, len(body)) + body


def _answers(commit):
    """By the end of the request's path."""
    main = commit + b" refs/heads/main"
    listings = {
        b"git-receive-pack": [main + b"\0report-status delete-refs side-band-64k ofs-delta"],
        b"git-upload-pack": [commit + b" HEAD\0symref=HEAD:refs/heads/main", main],
    }
    return {
        b"service=" + service: _response(
            200,
            b"application/x-%s-advertisement" % service,
            _packets(b"# service=" + service) + _packets(*lines),
        )
        for service, lines in listings.items()
    }


async def _serve(port, server_pem, commit, down_file):
    answers = _answers(commit.encode())

    def answer(head):
        if down_file.exists():
            return _response(503)
        if LOGIN.encode() not in head:
            return _response(401)
        return answers.get(head.split()[1].rpartition(b"?")[2]) or _response(404)

    async def converse(reader, writer):
        with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
            while True:
                writer.write(answer(await reader.readuntil(b"\r\n\r\n")))

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(server_pem)
    server = await asyncio.start_server(converse, "127.0.0.1", port, ssl=tls, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4])))
