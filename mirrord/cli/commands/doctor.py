"""`mirrorctl doctor`: looks for the usual mistakes, and changes nothing."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from msgspec import Struct

from mirrord import tally
from mirrord.cli.output import alerts, terminal
from mirrord.cli.session import Session, with_session
from mirrord.config import SYSTEM_CONFIG, Settings
from mirrord.control import messages as m
from mirrord.errors import Failure, Unreachable
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.text import count, readable

_SHOWN_OF_A_KIND = 5
# Mirroring works in spite of these, so they are only mentioned.
_REMARKS = (Code.NOT_WATCHED, Code.FILES_NOT_RECORDED)


class Finding(Struct, frozen=True):
    code: Code
    message: str
    hint: str
    mirror: int | None = None


@click.command()
@click.option("--send-alert", is_flag=True, help="Only send a test alert to each channel.")
@with_session
def doctor(session: Session, send_alert: bool) -> int:
    """Find common mistakes, and say how to fix them. Nothing is pushed.

    \b
    Example:
      mirrorctl doctor
    """
    if send_alert:
        return _send_alert(session)
    mirrors: list[m.MirrorView] = []
    is_heard = True
    findings = [_finding(session.settings_fault.problem)] if session.settings_fault else []
    try:
        is_heard = session.client.ask(m.IsHeard(), bool)
        mirrors = [
            view for view in session.client.ask(m.Status(), list[m.MirrorView]) if view.enabled
        ]
        # No timeout, because the daemon reads its whole database.
        concerns = session.client.ask(m.Concerns(check_key=True), list[Problem], None)
        findings += map(_finding, concerns)
        findings += _about_hooks(mirrors, session.client.socket_path)
        findings += _about_targets(
            mirrors, session.client.ask(m.Compare(None), list[m.PlanView], None)
        )
        status = int(any(finding.code not in _REMARKS for finding in findings))
    except Unreachable as failure:
        findings += [_finding(failure.problem), *_about_the_key_file(session.settings)]
        status = failure.exit_status
    except Failure as failure:
        if failure.problem.code != Code.DATABASE_DAMAGED:
            raise
        findings.append(_finding(failure.problem))
        status = 1
    well = f"No mistakes found in the daemon or its {count(len(mirrors), 'enabled mirror')}."
    session.print(findings, "\n".join(_described(findings)) or well)
    if not is_heard:
        session.tell(alerts.NOBODY_IS_TOLD)
    return status


def _send_alert(session: Session) -> int:
    # No timeout, because the daemon limits each channel's time.
    results = session.client.ask(m.SendAlert(), list[m.SentAlert], None)
    if not results:
        cause = "no alert channel is set, so no alert was sent"
        raise Failure(Code.ALERT_FAILED, cause, "Set alert_urls, and run `mirrorctl reload`.")
    session.print(results, "\n".join(map(alerts.sent, results)))
    return int(any(result.error for result in results))


def _about_the_key_file(settings: Settings) -> Iterator[Finding]:
    """Report a missing secret key, which prevents the daemon from starting under systemd."""
    places = (settings.secret_key_file, SYSTEM_CONFIG / "secret.key")
    if not os.environ.get("MIRRORD_SECRET_KEY") and not any(map(os.path.exists, places)):
        cause = f"there is no secret key in {readable(str(settings.secret_key_file))}"
        yield Finding(
            Code.NO_SECRET_KEY, cause, "Put it back; on a new installation, run `mirrord init`."
        )


def _about_hooks(mirrors: Sequence[m.MirrorView], socket: Path) -> Iterator[Finding]:
    """Report hooks that are missing, notify another socket, or never reach the daemon."""
    from mirrord.hooks import servers, socket_access

    hint = "Run `mirrorctl hook install REPO`, or for a whole server add `--server KIND`."
    reported = set()
    by_repo = {view.repo: view for view in mirrors}
    for shown, view in tally.each(by_repo.items(), "hooks checked"):
        repo, heard = os.fsencode(shown), view.hook
        if (problem := socket_access.problem_of(repo, socket)) and problem not in reported:
            reported.add(problem)
            yield _finding(problem)
        try:
            notified = servers.socket_of(repo)
        except Failure:
            notified = str(socket)  # the hook is unreadable, so go by what the daemon has heard
        if notified is None and view.watched:
            continue
        if notified is None and not (heard == "heard" and servers.may_have_a_global_hook(repo)):
            yield Finding(
                Code.HOOK_MISSING, f"{shown} has no hook, so its changes wait for the sweep", hint
            )
        elif notified and os.path.realpath(notified) != os.path.realpath(socket):
            cause = f"the hook of {shown} notifies {readable(notified)}, not this daemon"
            yield Finding(Code.HOOK_MISDIRECTED, cause, hint)
        elif heard == "missed" and not view.watched:
            cause = f"the changes in {shown} are only found by the sweep"
            yield Finding(Code.HOOK_SILENT, cause, f"Its server may not run that hook. {hint}")


def _about_targets(
    mirrors: Sequence[m.MirrorView], plans: Sequence[m.PlanView]
) -> Iterator[Finding]:
    """Report targets that cannot be compared, or that rejected refs, and what tests have found."""
    views = {view.id: view for view in mirrors}
    for plan in plans:
        view = views.get(plan.id)
        # A comparison cannot show a rejection, so take that from the last attempt.
        rejection = view.error if view and view.refs_behind and not plan.in_sync else None
        head = plan.default_branch if plan.default_branch and plan.default_branch.hint else None
        problems = [plan.error or rejection or head, *(view.damage if view else ())]
        if view and view.restore_test_overdue:
            problems.append(view.restore_test_error)
        for problem in dict.fromkeys(filter(None, problems)):
            yield Finding(
                problem.code, f"mirror {plan.id}: {problem.message}", problem.hint, plan.id
            )


def _finding(problem: Problem) -> Finding:
    return Finding(problem.code, problem.message, problem.hint)


def _described(findings: Sequence[Finding]) -> Iterator[str]:
    """Yield the report's lines, with the findings grouped by code."""
    kinds = defaultdict(list)
    for finding in findings:
        kinds[finding.code].append(finding)
    for code, alike in kinds.items():
        yield terminal.paint(code, "yellow" if code in _REMARKS else "red")
        for finding in alike[:_SHOWN_OF_A_KIND]:
            yield from terminal.wrap(finding.message, "  - ", "    ")
        if alike[_SHOWN_OF_A_KIND:]:
            yield f"  - and {len(alike) - _SHOWN_OF_A_KIND:,} more; --json lists all"
        # A hint is not wrapped, because a command that is broken over lines cannot be pasted.
        if alike[0].hint:
            yield f"  To fix: {alike[0].hint}"
