"""`mirrorctl approve` and `rescued`: releasing holds, and the copies of overwritten work."""

import sys

import click

from mirrord import tally
from mirrord.cli import lookup, options
from mirrord.cli.output import render, terminal
from mirrord.cli.session import Session, with_session, yes_option
from mirrord.control import messages as m
from mirrord.errors import Failure
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.text import count

# So many approvals share a request and a transaction, which syncs wait for.
_APPROVALS_AT_ONCE = 200


@click.command()
@click.argument("named", metavar="[MIRROR|REPO]...", type=options.MIRROR, nargs=-1)
@click.option("--rule", metavar="NAME", help="Every held mirror of this rule.")
@yes_option
@click.option("--no-rescue", is_flag=True, help="Overwrite the target's own work with no copy.")
@with_session
def approve(
    session: Session, named: tuple[str, ...], rule: str | None, yes: bool, no_rescue: bool
) -> None:
    """Show the changes that are held, and allow exactly those.

    With no mirror and no rule, this covers everything that the site-wide hold has stopped.

    \b
    Examples:
      mirrorctl approve 1
      mirrorctl approve
    """
    if not named and rule is None:
        _approve_site(session, yes, no_rescue)
        return
    mirrors = [lookup.one(session.client, which).id for which in named]
    plans = [session.client.ask(m.Approve(mirror), m.PlanView) for mirror in dict.fromkeys(mirrors)]
    if rule:
        of_rule = session.client.ask(m.HeldPlans(m.OfRule(rule)), list[m.PlanView], None)
        plans += [plan for plan in of_rule if plan.id not in mirrors]
    if not plans:
        raise Failure(Code.NOT_HELD, "no mirror of that rule waits for approval")
    _show_and_approve(session, plans, yes, no_rescue)
    session.print(plans, "Approved; the sync is queued.")


def _approve_site(session: Session, yes: bool, no_rescue: bool) -> None:
    site = session.client.ask(m.SiteHold(), m.SiteHoldView, None)
    if not site.is_on:
        raise click.UsageError(
            "there is no site-wide hold, so name a mirror or repository, or give --rule"
        )
    if site.plans:
        _show_and_approve(session, site.plans, yes, no_rescue)
    else:
        session.confirm("The site-wide hold stops nothing at present. End it?", yes)
    if later := session.client.ask(m.SiteHold(end=True), m.SiteHoldView).plans:
        raise Failure(
            Code.PLAN_CHANGED,
            f"what was shown is approved, but the site-wide hold has stopped "
            f"{count(len(later), 'mirror')} since then",
            "Run `mirrorctl approve` again.",
        )
    session.print(site.plans, "Approved; the site-wide hold has ended.")


def _show_and_approve(
    session: Session, plans: list[m.PlanView], yes: bool, no_rescue: bool
) -> None:
    for plan in plans:
        session.tell(
            render.plan(plan) + (f"\nHeld because {plan.error.message}." if plan.error else "")
        )
    warning = ", and rescue nothing" if no_rescue else ""
    session.confirm(f"Let this through{warning}?", yes)
    refusals: list[Problem] = []
    with tally.counting(len(plans), "mirrors approved") as note_done:
        for start in range(0, len(plans), _APPROVALS_AT_ONCE):
            note_done(start - len(refusals))
            batch = [(p.id, p.digest or "") for p in plans[start : start + _APPROVALS_AT_ONCE]]
            refusals += session.client.ask(m.ApproveMany(batch, not no_rescue), list[Problem])
    if refusals:
        first, approved = refusals[0], len(plans) - len(refusals)
        among = f"{approved:,} of {len(plans):,} mirrors were approved; " if plans[1:] else ""
        raise Failure(first.code, among + first.message, first.hint)


@click.command()
@options.mirror_argument
@click.option("--drop", is_flag=True, help="Delete them from the target.")
@yes_option
@with_session
def rescued(session: Session, which: str, drop: bool, yes: bool) -> None:
    """List the copies of work that others pushed to a target.

    mirrord saves such work under refs/mirrord/rescued/ on the target before it overwrites a ref.

    \b
    Example:
      mirrorctl rescued 1
    """

    def ask(request: m.Rescued) -> list[m.RescuedView]:
        return session.client.ask(request, list[m.RescuedView], None)

    def listing(copies: list[m.RescuedView]) -> str:
        rows = [(copy.id, copy.ref) for copy in copies]
        return "\n".join(terminal.table(rows)) or "No rescued refs."

    if not drop:
        for view in lookup.each_to_read(session, which):
            copies = ask(m.Rescued(view.id))
            session.print(copies, listing(copies))
        return
    mirror = lookup.one(session.client, which).id
    if sys.stdin.isatty() and not yes:
        session.tell(listing(ask(m.Rescued(mirror))))
        session.confirm("Delete all rescued refs from the target?", yes)
    copies = ask(m.Rescued(mirror, drop=True))
    summary = f"\nDeleted {count(len(copies), 'rescued ref')}." if copies else ""
    session.print(copies, listing(copies) + summary)
