"""`mirrorctl add`, `set`, `enable`, `disable`, `remove` and `move`."""

import os
from collections.abc import Callable
from typing import Any

import click

from mirrord import tally
from mirrord.cli import lookup, options
from mirrord.cli.commands.hook import ensure_hook
from mirrord.cli.mirror_options import mirror_options, read_changes
from mirrord.cli.output import render
from mirrord.cli.session import Session, with_session, yes_option
from mirrord.control import messages as m
from mirrord.errors import NotFound
from mirrord.model.codes import Code
from mirrord.text import count, readable

no_hook_option = click.option("--no-hook", is_flag=True, help="Do not install the hook.")
_one_or_none = click.argument("which", metavar="[MIRROR|REPO]", type=options.MIRROR, required=False)
_all_option = click.option("--all", "everything", is_flag=True, help="Every mirror and every rule.")


@click.command()
@click.argument("repo", type=options.PATH)
@click.argument("url")
@mirror_options
@no_hook_option
@with_session
def add(session: Session, repo: str, url: str, no_hook: bool, **given: Any) -> None:
    """Mirror REPO to URL, from now on.

    \b
    Examples:
      mirrorctl add /srv/git/app.git git@example.org:acme/app.git
      mirrorctl add . https://example.org/acme/app.git --username ci --token-file token.txt
    """
    path = options.repo_path(repo, to_publish=True)
    changes = read_changes(url, given, needs_token=True)
    mirror = session.client.ask(m.Add(path, changes), m.MirrorView)
    if not no_hook:
        ensure_hook(session.client, path)
    session.print(mirror, added(mirror))
    advise_on_key(session.tell, mirror, given["recovery_key"])


def added(mirror: m.MirrorView) -> str:
    """Return the text that announces a new mirror, and says what to do next."""
    queued = f"The first sync is queued. To follow it: mirrorctl sync {mirror.id} --wait"
    own_key = mirror.public_key and not mirror.credential
    what_next = render.deploy_key_instructions(mirror) if own_key else queued
    sides = render.visibility(mirror.source_public, mirror.target_public).capitalize()
    if mirror.options.encrypt:
        sides = "The target gets encrypted snapshots"
    if missed := render.not_mirrored(mirror):
        what_next = f"Not mirrored: {missed}\n{what_next}"
    return f"Added mirror {mirror.id}: {mirror.repo} -> {mirror.url}\n{sides}.\n{what_next}"


def advise_on_key(tell: Callable[[str], None], mirror: m.MirrorView, file: str | None) -> None:
    """If a recovery key was given, say where to store it and how to restore with it."""
    if file:
        from mirrord.cli import recovery_key

        tell(f"\n{recovery_key.advice(file, mirror.url)}")


@click.command("set")
@options.mirror_argument
@click.option("--url", metavar="URL", help="Another target. Another host needs a new token.")
@click.option("--new-key", is_flag=True, help="SSH: replace the deploy key.")
@mirror_options
@with_session
def set_(session: Session, which: str, url: str | None, **given: Any) -> None:
    """Change a mirror, or replace its credential.

    Patterns replace the option's earlier patterns. An empty value clears the list, or the host key.

    \b
    Example:
      mirrorctl set 1 --token-file new-token.txt
    """
    changes = read_changes(url, given, needs_token=False)
    if changes == m.MirrorChanges():
        raise click.UsageError("give at least one option to change")
    before = lookup.one(session.client, which)
    after = session.client.ask(m.Set(before.id, changes), m.MirrorView)
    needs_key = after.public_key and (
        after.public_key != before.public_key or after.url != before.url
    )
    instructions = f"\n\n{render.deploy_key_instructions(after)}" if needs_key else ""
    if needs_key and after.old_public_key:
        instructions += "\nUntil the target accepts it, the mirror goes on with the old key."
    session.print(after, render.show(after) + instructions)
    if after.recipient != before.recipient:
        advise_on_key(session.tell, after, given["recovery_key"])


@click.command()
@_one_or_none
@options.rule_option
@_all_option
@with_session
def enable(session: Session, which: str | None, rule: str | None, everything: bool) -> None:
    """Resume a mirror, a rule or all, and sync now.

    \b
    Examples:
      mirrorctl enable 1
      mirrorctl enable --rule backup
    """
    _switch(session, which, rule, everything, enabled=True)


@click.command()
@_one_or_none
@options.rule_option
@_all_option
@with_session
def disable(session: Session, which: str | None, rule: str | None, everything: bool) -> None:
    """Pause a mirror, a rule or all. The settings stay.

    A disabled rule gives each new repository a disabled mirror.

    \b
    Examples:
      mirrorctl disable 1
      mirrorctl disable --all
    """
    _switch(session, which, rule, everything, enabled=False)


def _switch(
    session: Session, which: str | None, rule: str | None, everything: bool, *, enabled: bool
) -> None:
    chosen = options.selection(which, everything, rule)
    if not isinstance(chosen, m.OfRule | None):
        mirror = lookup.one(session.client, which or "").id
        view = session.client.ask(m.Enable(mirror, enabled), m.MirrorView)
        state = "enabled, and a sync is queued" if enabled else "disabled"
        session.print(view, f"Mirror {mirror} is {state}.")
        return
    views = session.client.ask(m.EnableMany(chosen, enabled), list[m.MirrorView], None)
    number = count(len(views), "mirror")
    if enabled:
        session.print(views, f"Enabled {number}." + (" Their syncs are queued." if views else ""))
    else:
        resume = f"mirrorctl enable {options.rule_or_all(rule)}"
        later = "A disabled rule gives new repositories disabled mirrors."
        session.print(views, f"Disabled {number}. {later}\nTo resume: {resume}")


@click.command()
@_one_or_none
@click.option("--rule", metavar="NAME", help="Remove the retired mirrors of this rule.")
@yes_option
@with_session
def remove(session: Session, which: str | None, rule: str | None, yes: bool) -> None:
    """Delete a mirror and its credential. The target is left as it is.

    \b
    Example:
      mirrorctl remove 1 --yes
    """
    if (which is None) == (rule is None):
        raise click.UsageError("name one mirror or repository, or give --rule")
    if rule is None:
        views = [lookup.one(session.client, which or "")]
        what = f"mirror {views[0].id}"
        session.confirm(f"Remove {what} ({views[0].repo} -> {views[0].url})?", yes)
    else:
        views = session.client.ask(m.Status(), list[m.MirrorView])
        views = [view for view in views if view.rule == rule and view.retired]
        if not views:
            raise NotFound(Code.NOT_FOUND, f"rule {readable(rule)} has no retired mirrors")
        what = f"{count(len(views), 'retired mirror')} of rule {readable(rule)}"
        session.confirm(f"Remove {what}?", yes)
    for view in tally.each(views, "mirrors removed"):
        session.client.ask(m.Remove(view.id), type(None))
    removed = [{"id": view.id, "removed": True} for view in views]
    session.print(removed if rule else removed[0], f"Removed {what}. No target was touched.")
    if any(view.recipient for view in views):
        session.tell("The snapshots stay there, and no longer expire. Keep their recovery key.")


@click.command()
@click.argument("old", type=options.PATH)
@click.argument("new", type=options.PATH)
@with_session
def move(session: Session, old: str, new: str) -> None:
    """Tell mirrord that a repository has moved. Its mirrors' targets and keys stay the same.

    \b
    Example:
      mirrorctl move /srv/git/app.git /srv/git/tools/app.git
    """
    was = os.fsencode(os.path.abspath(os.path.expanduser(old)))
    # The old path may be a symbolic link now, so only its parent is resolved.
    was = os.path.join(os.path.realpath(os.path.dirname(was)), os.path.basename(was))
    path = options.repo_path(new, to_publish=True)
    if path.endswith(b"/.git") and not was.endswith(b".git"):
        was += b"/.git"  # OLD names a working tree
    views = session.client.ask(m.Move(was, path), list[m.MirrorView], None)
    lines = [f"{readable(path)} now has {count(len(views), 'mirror')}."]
    lines += [
        f"Rule {view.rule} does not match it there, so mirror {view.id} is retired. "
        f"To continue mirroring: mirrorctl enable {view.id}"
        for view in views
        if view.retired
    ]
    session.print(views, "\n".join(lines))
