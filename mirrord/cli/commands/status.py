"""`mirrorctl status`, `show` and `log`: reports that change nothing."""

import sys
import time

import click

from mirrord.cli import options
from mirrord.cli.options import MIRROR
from mirrord.cli.output import render, status_table, terminal
from mirrord.cli.session import Session, with_session
from mirrord.control import messages as m
from mirrord.model.outcome import Problem

_WATCH_INTERVAL = 1.0


@click.command()
@options.which_argument
@click.option("--failing", is_flag=True, help="Only mirrors that need attention.")
@click.option("--watch", is_flag=True, help="Keep showing changes, until Ctrl-C.")
@with_session
def status(session: Session, which: str | None, failing: bool, watch: bool) -> None:
    """List mirrors, trouble first.

    \b
    Example:
      mirrorctl status --failing
    """
    request = m.Status(options.selection(which, everything=which is None))
    nothing = "No mirror is failing." if failing else "No mirrors yet. Try: mirrorctl add REPO URL"

    def print_once() -> None:
        found = session.client.ask(request, list[m.MirrorView])
        shown = [mirror for mirror in found if render.is_failing(mirror) or not failing]
        if watch and not session.as_json:
            click.clear()
        session.print(shown, lambda: status_table.status(shown) if shown else nothing)
        if not session.as_json:
            concerns = [] if which else session.client.ask(m.Concerns(), list[Problem])
            for line in status_table.warnings(found, concerns):
                click.echo(terminal.paint(line, "yellow"))

    try:
        print_once()
        while watch:
            time.sleep(_WATCH_INTERVAL)
            print_once()
    except KeyboardInterrupt:
        sys.exit(0 if watch else 1)


@click.command()
@click.argument("mirror", type=MIRROR)
@with_session
def show(session: Session, mirror: int) -> None:
    """Show all about one mirror.

    \b
    Example:
      mirrorctl show 1
    """
    [view] = session.client.ask(m.Status(mirror), list[m.MirrorView])
    session.print(view, lambda: render.show(view))


@click.command()
@click.argument("mirror", type=MIRROR)
@with_session
def log(session: Session, mirror: int) -> None:
    """Show a mirror's recent attempts, newest first.

    \b
    Example:
      mirrorctl log 1
    """
    attempts = session.client.ask(m.Log(mirror), list[m.AttemptView])
    session.print(attempts, lambda: "\n".join(map(render.attempt, attempts)) or "No attempts yet.")
