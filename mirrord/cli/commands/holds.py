"""`mirrorctl approve` and `rescued`: releasing holds, and the copies of overwritten work."""

import sys
from collections.abc import Iterator

import click

from mirrord.cli.options import MIRROR
from mirrord.cli.output import render, terminal
from mirrord.cli.session import Session, with_session, yes_option
from mirrord.control import messages as m
from mirrord.errors import Failure, NotFound
from mirrord.model.codes import Code
from mirrord.text import count, readable


@click.command()
@click.argument("mirrors", metavar="[MIRROR]...", type=MIRROR, nargs=-1)
@click.option("--rule", metavar="NAME", help="Every held mirror of this rule.")
@yes_option
@click.option("--no-rescue", is_flag=True, help="Keep no copy of the target's own work.")
@with_session
def approve(
    session: Session, mirrors: tuple[int, ...], rule: str | None, yes: bool, no_rescue: bool
) -> None:
    """Show what is held, and let exactly that through.

    \b
    Example:
      mirrorctl approve 1
    """
    if not mirrors and rule is None:
        raise click.UsageError("name a mirror, or give --rule")
    plans = [session.client.ask(m.Approve(mirror), m.PlanView) for mirror in dict.fromkeys(mirrors)]
    plans += [plan for plan in _held_under(session, rule) if plan.id not in mirrors] if rule else []
    if not plans:
        raise Failure(Code.NOT_HELD, "no mirror of that rule waits for approval")
    for plan in plans:
        session.tell(
            render.plan(plan) + (f"\nHeld because {plan.error.message}." if plan.error else "")
        )
    warning = ", and rescue nothing" if no_rescue else ""
    session.confirm(f"Let this through{warning}?", yes)
    for plan in plans:
        session.client.ask(m.Approve(plan.id, plan.digest, rescue=not no_rescue), m.PlanView)
    session.print(plans, lambda: "Approved; the sync is queued.")


@click.command()
@click.argument("mirror", type=MIRROR)
@click.option("--drop", is_flag=True, help="Delete them from the target.")
@yes_option
@with_session
def rescued(session: Session, mirror: int, drop: bool, yes: bool) -> None:
    """List the refs that were saved on the target before being overwritten.

    \b
    Example:
      mirrorctl rescued 1
    """

    def listing(copies: list[m.RescuedView]) -> str:
        return "\n".join(terminal.table([(copy.id, copy.ref) for copy in copies]))

    if drop and sys.stdin.isatty() and not yes:
        session.tell(listing(session.client.ask(m.Rescued(mirror), list[m.RescuedView], None)))
        session.confirm("Delete all rescued refs from the target?", yes)
    copies = session.client.ask(m.Rescued(mirror, drop), list[m.RescuedView], None)
    summary = f"\nDeleted {count(len(copies), 'rescued ref')}." if drop else ""
    session.print(copies, lambda: listing(copies) + summary if copies else "No rescued refs.")


def _held_under(session: Session, rule: str) -> Iterator[m.PlanView]:
    """Yield the held plan of each of a rule's mirrors that has a hold."""
    views = [v for v in session.client.ask(m.Status(), list[m.MirrorView]) if v.rule == rule]
    if not views:
        raise NotFound(Code.NOT_FOUND, f"no mirror follows a rule called {readable(rule)}")
    # Select by error, not by state: a held mirror is `running` during its next attempt.
    for view in filter(render.is_failing, views):
        try:
            yield session.client.ask(m.Approve(view.id), m.PlanView)
        except Failure as failure:
            if failure.problem.code != Code.NOT_HELD:
                raise
