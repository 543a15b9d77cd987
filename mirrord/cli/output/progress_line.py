"""One line on stderr that shows the progress of the syncs that a command waits for."""

import sys
import time

import click

from mirrord.cli.client import Client
from mirrord.cli.output import render
from mirrord.control import messages as m

_ERASE_LINE = "\r\x1b[K"


class ProgressLine:
    def __init__(self, client: Client, which: m.Selection) -> None:
        self._client = client
        self._which = which
        self._next_at = 0.0

    def update(self) -> None:
        import shutil

        if time.monotonic() < self._next_at:
            return
        began = time.monotonic()
        mirrors = self._client.ask(m.Status(self._which), list[m.MirrorView])
        # Take at most a tenth of the daemon's time. The status of thousands of mirrors is slow.
        self._next_at = began + 10 * (time.monotonic() - began)
        line = render.activity(mirrors)[: shutil.get_terminal_size().columns - 1]
        click.echo(_ERASE_LINE + line, err=True, nl=False)

    def clear(self) -> None:
        if self._next_at:
            click.echo(_ERASE_LINE, err=True, nl=False)


def on_terminal(client: Client, which: m.Selection) -> ProgressLine | None:
    return ProgressLine(client, which) if sys.stderr.isatty() else None
