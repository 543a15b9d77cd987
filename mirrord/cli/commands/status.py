"""Commands that report, and change nothing."""

import sys
import time

import click

from mirrord.cli import options
from mirrord.cli.commands import health
from mirrord.cli.options import MIRROR
from mirrord.cli.output import render, status_table, terminal
from mirrord.cli.session import NOT_IN_SYNC, Session, with_session
from mirrord.control import messages as m
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem

_WATCH_INTERVAL = 1.0

all_option = click.option("--all", "everything", is_flag=True, help="Every enabled mirror.")
which_argument = click.argument("which", metavar="[MIRROR|REPO]", type=options.PATH, required=False)


@click.command()
@which_argument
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


@click.command()
@which_argument
@all_option
@with_session
def verify(session: Session, which: str | None, everything: bool) -> int:
    """Compare source and target, writing to neither.

    \b
    Example:
      mirrorctl verify --all
    """
    plans = print_plans(session, options.selection(which, everything), None)
    return 0 if all(plan.in_sync for plan in plans) else NOT_IN_SYNC


@click.command("health")
@click.option(
    "--max-lag",
    type=options.duration,
    metavar="D",
    help="Fail if a mirror is further behind than this, and bear with retries until then.",
)
@with_session
def check_health(session: Session, max_lag: float | None) -> int:
    """Print one line, and exit 3 if anything needs attention.

    \b
    Example:
      mirrorctl health --max-lag 1h
    """
    verdict = health.judge(session.client, max_lag)
    session.print(verdict, lambda: verdict.summary)
    return 0 if verdict.healthy else NOT_IN_SYNC


@click.command()
@with_session
def mcp(session: Session) -> None:
    """Offer the status to an MCP client, over stdio. It can change nothing.

    \b
    Example:
      mirrorctl mcp
    """
    from importlib.util import find_spec

    if find_spec("mcp") is None:
        hint = "In mirrord's source folder, run: pip install '.[mcp]'"
        raise Failure(Code.NOT_INSTALLED, "the MCP SDK is not installed", hint)
    from mirrord.cli.commands import mcp_server

    mcp_server.serve(session.client)


def print_plans(
    session: Session, which: m.Selection, timeout: float | None, *, with_visibility: bool = False
) -> list[m.PlanView]:
    plans = session.client.ask(m.Compare(which), list[m.PlanView], timeout)
    texts = (render.plan(plan, with_visibility=with_visibility) for plan in plans)
    session.print(plans, lambda: "\n".join(texts) or "No enabled mirrors.")
    for plan in plans:
        if plan.error:
            click.echo(render.trouble(plan.id, plan.error), err=True)
    return plans
