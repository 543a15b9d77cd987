"""`mirrorctl restore`: restores repositories. The package `restore` does the work."""

import os
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial

import click

from mirrord.cli import lookup, options
from mirrord.cli.client import Client
from mirrord.cli.output import countdown, restored
from mirrord.cli.session import Session, with_session, yes_option
from mirrord.control import messages as m
from mirrord.errors import Failure, NotFound
from mirrord.model.codes import Code
from mirrord.model.outcome import Problem
from mirrord.restore.report import Report, RestoreOptions
from mirrord.text import precise_time, readable, shell_word
from mirrord.users import as_invoker


class _InvokersClient(Client):
    """Connects as whoever ran the command, even while root acts as a repository's owner."""

    def connect(self) -> socket.socket:
        with as_invoker():
            return super().connect()


@click.command()
@options.which_argument
@click.option("--rule", metavar="NAME", help="Every repository of this rule.")
@click.option("--all", "everything", is_flag=True, help="Every repository that has a mirror.")
@click.option("--from", "url", metavar="URL", help="All that this URL has; needs no settings.")
@click.option("--recovery-key", type=options.PATH, metavar="FILE", help="With --from: its key.")
@click.option("--credential", metavar="NAME", help="With --from: log in with this credential.")
@click.option(
    "--token-file", type=options.PATH, metavar="FILE", help="With --from: a token's file."
)
@click.option(
    "--client-cert", type=options.PATH, metavar="FILE", help="With --from: a PEM certificate."
)
@click.option("--jump", metavar="[USER@]HOST[:PORT]", help="With --from: go through this SSH host.")
@click.option(
    "--at",
    type=options.past_time,
    metavar="TIME",
    help="Restore the state at this time: ISO 8601, or a duration ago.",
)
@click.option("--ref", metavar="REF", help="With --at: only this ref.")
@click.option("--apply", is_flag=True, help="With --at: move the refs back, after asking.")
@yes_option
@options.earlier_option
@click.option("--to", type=options.PATH, metavar="DIR", help="Restore into this directory.")
@click.option("--dry-run", is_flag=True, help="Show what would be restored; write nothing.")
@click.option(
    "--jobs",
    type=click.IntRange(1, 32),
    default=16,
    metavar="N",
    help="Restore this many at once (default: 16).",
)
@click.option(
    "--fsck-ignore",
    multiple=True,
    metavar="ID",
    help="Accept objects that fail this check of git fsck. Repeatable.",
)
@with_session
def restore(
    session: Session,
    which: str | None,
    rule: str | None,
    everything: bool,
    url: str | None,
    recovery_key: str | None,
    at: float | None,
    ref: str | None,
    apply: bool,
    yes: bool,
    earlier: int,
    to: str | None,
    dry_run: bool,
    jobs: int,
    fsck_ignore: tuple[str, ...],
    **login: str | None,
) -> int:
    """Restore repositories from their targets or kept history.

    Without --apply, nothing in an existing repository is overwritten: if a ref cannot be
    fast-forwarded, the old value is saved under refs/mirrord/recovered/. With --apply, what is
    overwritten is kept. After an interruption, run the command again.

    \b
    Examples:
      mirrorctl restore /srv/git/app.git --at 2h --ref main --apply
      mirrorctl restore --all --at 2h --apply
      mirrorctl restore --all
      mirrorctl restore --from git@backup.example.org:all.git --recovery-key recovery.key
    """
    from mirrord.cli.commands import undo
    from mirrord.repo.locate import is_git_dir
    from mirrord.restore import batch, job, kept_refs, renamed

    if [which is not None, rule is not None, everything, url is not None].count(True) != 1:
        raise click.UsageError("name one mirror or repository, or give --rule, --all or --from")
    if url is None and any(value is not None for value in (recovery_key, *login.values())):
        raise click.UsageError("--recovery-key and the options for a login need --from")
    if url is not None and (ref or earlier or apply):
        raise click.UsageError("--from goes with none of --ref, --earlier and --apply")
    if at is None and (ref or earlier):
        raise click.UsageError("--ref and --earlier need --at")
    if apply and (at is None or to is not None or earlier):
        raise click.UsageError("--apply needs --at, and goes with neither --to nor --earlier")
    if yes and not apply and url is None:
        raise click.UsageError("--yes needs --apply or --from")
    if not all(message.isascii() and message.isalnum() for message in fsck_ignore):
        raise click.UsageError("--fsck-ignore takes the id of a message, such as badTimezone")
    if to == "":
        raise click.UsageError("--to is empty")
    directory = os.fsencode(os.path.abspath(os.path.expanduser(to))) if to else None
    source = None if which is None else options.source(which, enclosing=False)
    restore_options = RestoreOptions(
        directory, dry_run, which is not None, bool(ref), isinstance(source, int), fsck_ignore
    )
    client = _InvokersClient(session.settings)
    if url is not None:
        from mirrord.cli.restore_from.run import Run
        from mirrord.cli.restore_from.steps import restore_from

        run = Run(session, client, restore_options, jobs, yes)
        return restore_from(run, url, recovery_key, at, login)

    def request_for(source: m.Source, mirror_ids: list[int]) -> m.Describe:
        if at is None:
            return m.DescribeLatest(mirror_ids)
        return m.DescribePast(source, round(at * 1000), os.fsencode(ref) if ref else None, earlier)

    def how_to_apply(done: Sequence[Report], selection: str) -> str:
        if at is None or to or earlier or not any(r.recovered or r.differing for r in done):
            return ""
        only_ref = f" --ref {shell_word(ref)}" if ref else ""
        command = f"mirrorctl restore {selection} --at {precise_time(round(at * 1000))}{only_ref}"
        return f"To move the refs back, and keep what that drops:\n  {command} --apply"

    if which is not None and source is not None:
        # A past state needs no mirror: it can come from kept history alone.
        views = lookup.all_of(client, which, enclosing=False) if at is None else []
        only = job.Job(readable(which), request_for(source, [v.id for v in views]), restore_options)
        if apply:
            return undo.run(session, client, [only], {}, 1, dry_run=dry_run, yes=yes)
        typed = shell_word(source) if isinstance(source, bytes) else str(source)
        done = [job.run(client, only)]
        return _conclude(session, _show(session, done, 1, how_to_apply(done, typed)))
    sources = _sources(client, rule)
    unknown = None
    if rule and at is None:
        try:
            unknown = _unknown_targets(client, rule)
        except Failure:
            if not sources:
                raise  # otherwise it is tried again at the end, and reported then
    if not (sources or (unknown and unknown.targets)):
        cause = (
            f"rule {readable(rule)} has no mirrors, and no targets"
            if rule
            else "there are no mirrors"
        )
        raise NotFound(
            Code.NOT_FOUND,
            cause,
            "" if rule else "If the database was lost, give --rule or --from.",
        )
    drops: dict[str, list[m.DropView]] = {}
    if apply and at is not None:
        # A repository that has dropped nothing since then is not even opened.
        names = set(map(readable, kept_refs.meanings(os.fsencode(ref or ""))))
        for drop in lookup.drops(client, rule, (round(at * 1000) + 1) / 1000):
            if not ref or drop.ref in names:
                drops.setdefault(drop.repo, []).append(drop)
        sources = {repo: ids for repo, ids in sources.items() if repo in drops}
    requests = {repo: request_for(ids[0], ids) for repo, ids in sources.items()}
    for target in unknown.targets if unknown else ():
        # An existing repository is skipped: the rule will add its mirror, and check the target.
        if directory or not is_git_dir(target.repo):
            requests.setdefault(readable(target.repo), m.DescribeUnknown(target))
    parts = _replaced_parts(client, rule, list(requests)) if directory and requests else None
    many = [
        job.Job(repo, request, restore_options, parts) for repo, request in sorted(requests.items())
    ]
    if apply:
        return undo.run(session, client, many, drops, jobs, dry_run=dry_run, yes=yes)
    reports = batch.run_all(partial(job.run, client), job.failed, many, jobs, countdown.redraw)
    done = _show(session, reports, len(many))
    if suspects := {j.repo for j in many if isinstance(j.request, m.DescribeUnknown)}:
        for report in renamed.name_older_copies(done, suspects):
            session.tell(restored.older_copy(report))
    if at is None and unknown is None:
        done += _show(session, _left_on_targets(client, rule, done), 1)
    if advice := how_to_apply(done, options.rule_or_all(rule)):
        session.tell(advice)
    return _conclude(session, done)


def offer_kept_refs(client: Client, request: m.History, begins_at: str, typed: str) -> list[str]:
    """Lines about the targets' kept refs from before the history begins, as after a lost database.

    `typed` is the repository as a shell word. A target is asked only if it may have such refs.
    """
    from mirrord.restore import kept_refs

    begins = datetime.fromisoformat(begins_at).timestamp()
    try:
        views = [] if request.earlier else client.ask(m.Status(request.source), list[m.MirrorView])
        with_kept_refs = [
            view.id
            for view in views
            if view.refs
            and view.refs.kept
            and not 0 < view.options.keep_on_target < time.time() - begins
        ]
        if not with_kept_refs:
            return []
        source = client.ask(m.DescribeLatest(with_kept_refs), m.SourceView, None)
    except Failure as failure:
        if failure.problem.code in (Code.NOT_FOUND, Code.NOT_ALLOWED):
            return []  # it has no mirror whose target this user may read
        raise
    kept, errors = kept_refs.on_targets(client, source, request.ref)
    # A kept ref's time is rounded up to a second.
    earlier = [copy for copy in kept if request.since <= copy.at and copy.at - 1 < begins]
    if request.ref:
        earlier = [copy for copy in earlier if copy.original in kept_refs.meanings(request.ref)]
    return [*errors, *restored.kept_on_targets(earlier, begins, typed)]


def _sources(client: Client, rule: str | None) -> dict[str, list[int]]:
    """All the mirrors of each chosen repository."""
    views = client.ask(m.Status(), list[m.MirrorView], None)
    chosen = (view for view in views if rule is None or (view.rule == rule and not view.retired))
    sources: dict[str, list[int]] = {view.repo: [] for view in chosen}
    for view in views:
        sources.get(view.repo, []).append(view.id)
    return sources


def _unknown_targets(client: Client, rule: str) -> m.RuleTargetsView:
    """The rule's targets that have no mirror."""
    found = client.ask(m.ListRuleTargets(rule), m.RuleTargetsView, None)
    for name in found.unplaced:
        click.echo(f"warning: {name} is left out: the rule maps no path to that target", err=True)
    return found


def _left_on_targets(client: Client, only: str | None, done: Sequence[Report]) -> Iterator[Report]:
    """Yield a failure for each repository that is on a rule's server, but has no mirror.

    After the database was lost, the mirrors are only a part of what there is to restore.
    """
    from mirrord.repo.locate import is_git_dir

    try:
        rules = client.ask(m.Rules(), list[m.RuleView], None)
    except Failure as failure:
        if failure.problem.code == Code.NOT_ALLOWED:
            return  # the rules' repositories are an administrator's to restore
        raise
    knew_of_loss = any(r.new or r.created or r.forwarded or r.repaired for r in done)
    for rule in (rule for rule in rules if only in (None, rule.name)):
        command = f"mirrorctl restore --rule {shell_word(rule.name)}"
        try:
            targets = _unknown_targets(client, rule.name).targets
        except Failure as failure:
            code = failure.problem.code
            cause = f"the targets of rule {rule.name} cannot be listed: {failure.problem.message}"
            if code == Code.WRONG_KIND_OF_TARGET:
                click.echo(f"warning: {failure.problem.message}. {failure.problem.hint}", err=True)
            # Some servers cannot list repositories. If anything was restored, the database has
            # survived the loss, so its mirrors are complete. Otherwise it may have been lost too.
            elif code == Code.FORGE_UNKNOWN and knew_of_loss:
                click.echo(f"warning: only targets with a mirror were restored; {cause}", err=True)
            else:
                problem = Problem(code, cause, failure.problem.hint)
                yield Report(rule.root, rule.root, "failed", error=problem)
            continue
        for target in (target for target in targets if not is_git_dir(target.repo)):
            cause = "it exists on a target, but has no mirror"
            problem = Problem(Code.RESTORE_FAILED, cause, f"To restore it: {command}")
            yield Report(readable(target.repo), readable(target.repo), "failed", error=problem)


def _replaced_parts(client: Client, rule: str | None, repos: Sequence[str]) -> int:
    """How many leading parts of the paths --to replaces: the rule's root, or what all share."""
    top = os.path.commonpath([os.path.dirname(repo.removesuffix("/.git")) for repo in repos])
    for known in client.ask(m.Rules(), list[m.RuleView], None) if rule else ():
        root = os.path.realpath(known.root)
        if known.name == rule and os.path.commonpath([top, root]) == root:
            top = root
    return len(top.rstrip("/").split("/"))


def _show(
    session: Session, reports: Iterable[Report], total: int, advice: str = ""
) -> list[Report]:
    is_silent = total == 1 and session.as_json
    return restored.show_each(
        reports, total, (lambda _: None) if is_silent else session.tell, advice
    )


def _conclude(session: Session, done: Sequence[Report]) -> int:
    """Print the JSON or the total, and return the exit status."""
    if session.as_json:
        session.print(sorted(done, key=lambda report: report.repo))
    elif len(done) != 1:
        click.echo(restored.total(done))
    return int(any(report.result in ("failed", "incomplete") for report in done))
