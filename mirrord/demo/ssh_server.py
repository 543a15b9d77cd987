"""A small SSH server on loopback that runs git for the keys it is told to accept."""

import asyncio
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import asyncssh

from mirrord.transport.ssh.asyncio_bridge import Bridge
from mirrord.transport.ssh.keys import public_line

_SERVICES = ("git-receive-pack", "git-upload-pack")


class GitSshServer:
    """Serves the repositories under `root`. `start` picks the `port`."""

    def __init__(self, root: Path, accepts: Callable[[str], bool]) -> None:
        self.port = 0
        self.host_key = asyncssh.generate_private_key("ssh-ed25519")
        self._root = root.resolve()
        self._accepts = accepts
        self._bridge = Bridge()

    async def start(self) -> None:
        accepts = self._accepts

        class KeyCheck(asyncssh.SSHServer):
            def public_key_auth_supported(self) -> bool:
                return True

            def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
                return accepts(public_line(key))

        async def listen() -> asyncssh.SSHAcceptor:
            return await asyncssh.listen(
                "127.0.0.1",
                0,
                server_factory=KeyCheck,
                server_host_keys=[self.host_key],
                process_factory=self._run_git,
                encoding=None,
                gss_host=None,
                config=None,
            )

        self._listener = await self._bridge.run(listen)
        self.port = self._listener.get_port()

    def close(self) -> None:
        self._bridge.call_soon(self._listener.close)
        self._bridge.close()

    async def _run_git(self, client: asyncssh.SSHServerProcess[bytes]) -> None:
        service, path, *_ = [*shlex.split(client.command or ""), "", ""]
        repo = (self._root / path).resolve()
        if service not in _SERVICES or not repo.is_relative_to(self._root):
            client.stderr.write(b"repository not found\n")
            client.exit(1)
            return
        pipe = asyncio.subprocess.PIPE
        env = {"PATH": os.environ["PATH"], "GIT_PROTOCOL": client.env.get("GIT_PROTOCOL", "")}
        git = await asyncio.create_subprocess_exec(
            "git", service.removeprefix("git-"), repo, stdin=pipe, stdout=pipe, stderr=pipe, env=env
        )
        assert git.stdin and git.stdout and git.stderr
        feeding = asyncio.create_task(_copy(client.stdin, git.stdin))
        feeding.add_done_callback(lambda _: git.stdin.close() if git.stdin else None)
        await asyncio.gather(_copy(git.stdout, client.stdout), _copy(git.stderr, client.stderr))
        client.exit(await git.wait())
        feeding.cancel()


async def _copy(
    source: asyncio.StreamReader | asyncssh.SSHReader[bytes],
    sink: asyncio.StreamWriter | asyncssh.SSHWriter[bytes],
) -> None:
    """Copy a stream. If the sink closes, keep reading, so that the writer never blocks."""
    with suppress(OSError, asyncssh.Error):
        while data := await source.read(256 * 1024):
            with suppress(OSError, asyncssh.Error):
                sink.write(data)
                await sink.drain()
