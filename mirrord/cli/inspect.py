"""Commands that report, and change nothing."""

import sys
import time

import click

from mirrord.cli import options, render
from mirrord.cli.options import MIRROR
from mirrord.cli.session import NOT_IN_SYNC, Session, with_session
from mirrord.control import messages as m

_WATCH_INTERVAL = 1.0

all_option = click.option("--all", "everything", is_flag=True, help="Every enabled mirror.")
which_argument = click.argument("which", metavar="[MIRROR|REPO]", required=False)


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
        session.print(shown, lambda: render.status(shown) if shown else nothing)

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


def print_plans(session: Session, which: m.Selection, timeout: float | None) -> list[m.PlanView]:
    plans = session.client.ask(m.Compare(which), list[m.PlanView], timeout)
    session.print(plans, lambda: "\n".join(map(render.plan, plans)) or "No enabled mirrors.")
    for plan in plans:
        if plan.error:
            click.echo(render.trouble(plan.id, plan.error), err=True)
    return plans
