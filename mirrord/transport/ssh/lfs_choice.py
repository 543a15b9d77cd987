"""Finds the way in which an SSH target takes LFS objects."""

import re
import ssl
from functools import partial

from mirrord.errors import ConnectionLost, Failure
from mirrord.gitwire.lfs import Action, Operation, decode_json
from mirrord.model.codes import Code
from mirrord.policy.net.url import Url
from mirrord.text import quote
from mirrord.transport import errors
from mirrord.transport.dialer import Dialer
from mirrord.transport.https.lfs import Endpoint, HttpLfs, endpoint_of
from mirrord.transport.remote import LfsServer
from mirrord.transport.ssh import lfs_directory
from mirrord.transport.ssh.commands import Commands
from mirrord.transport.ssh.connection import Session
from mirrord.transport.ssh.lfs import SshLfs
from mirrord.transport.ssh.sftp import SftpLfs
from mirrord.transport.ssh.shell import shell_quoted


class LfsChoice:
    def __init__(self, url: Url, commands: Commands, dialer: Dialer, tls: ssl.SSLContext) -> None:
        self._url = url
        self._commands = commands
        self._dialer = dialer
        self._tls = tls

    async def open(self, operation: Operation) -> LfsServer:
        """Use git-lfs-transfer if the target has it, or else its HTTPS API, or else SFTP."""
        start = partial(self._commands.start, self._git_lfs("transfer", operation), {})
        over_ssh = SshLfs(start, partial(self._commands.exchange, last=False))
        try:
            await over_ssh.connect()
            return over_ssh
        except Failure as failure:
            # Servers have many ways to say that they do not know a command.
            if not (errors.bars_reading(failure) or isinstance(failure, ConnectionLost)):
                raise
            refusals = {b"git-lfs-transfer": errors.no_lfs(failure.problem.message)}
        over_https = HttpLfs(partial(self._log_in_to_lfs, operation), self._dialer, self._tls)
        try:
            await over_https.connect()
            return over_https
        except Failure as failure:
            if failure.problem.code != Code.LFS_UNSUPPORTED:
                raise
            refusals[b"git-lfs-authenticate"] = failure
        return await self._lfs_over_sftp(operation, refusals)

    async def _lfs_over_sftp(
        self, operation: Operation, refusals: dict[bytes, Failure]
    ) -> LfsServer:
        try:
            output = await self._commands.output_of(
                lfs_directory.command_for(self._url.path, operation)
            )
        except ConnectionLost:
            if not (self._commands.session and self._commands.session.is_open):
                raise
            output = b"", b""  # the server refuses to start a shell
        directory = lfs_directory.parse(self._url.path, *output, refusals)
        client = await self._commands.on_connection(Session.start_sftp)
        assert self._commands.session
        server = SftpLfs(client, self._commands.session, directory, self._dialer.stall_timeout)
        try:
            await server.connect(operation)
        except BaseException:
            await server.aclose()
            raise
        return server

    def _git_lfs(self, service: str, operation: Operation) -> str:
        """An LFS command. A plain path is not quoted, as servers expect that from git-lfs."""
        path = self._url.path
        plain = re.fullmatch(r"[\w@%+=:,./~-]+", path, re.ASCII)
        return f"git-lfs-{service} {path if plain else shell_quoted(path)} {operation}"

    async def _log_in_to_lfs(self, operation: Operation) -> Endpoint:
        stdout, stderr = await self._commands.output_of(self._git_lfs("authenticate", operation))
        try:
            action = decode_json(stdout, Action)
        except ValueError:
            detail = quote(stderr) or "git-lfs-authenticate gave no address"
            raise errors.no_lfs(detail) from None
        host = f"[{self._url.host}]" if ":" in self._url.host else self._url.host
        default_url = (
            f"https://{host}/{self._url.path.lstrip('/').removesuffix('.git')}.git/info/lfs"
        )
        return endpoint_of(Action(action.href or default_url, action.header))
