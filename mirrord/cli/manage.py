"""Commands that set mirrors up."""

from pathlib import Path
from typing import Any

import click

from mirrord.cli import options, render
from mirrord.cli.client import Client
from mirrord.cli.options import MIRROR
from mirrord.cli.session import Session, with_session, yes_option
from mirrord.control import messages as m
from mirrord.errors import Failure, Unreachable
from mirrord.text import readable

no_hook_option = click.option("--no-hook", is_flag=True, help="Do not install the hook.")


@click.command()
@click.argument("repo")
@click.argument("url")
@options.mirror_options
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
    choices = options.read_choices(url, given, needs_token=True)
    mirror = session.client.ask(m.Add(path, choices), m.MirrorView)
    if not no_hook:
        ensure_hook(session.client, path)
    session.print(mirror, lambda: added(mirror))


def added(mirror: m.MirrorView) -> str:
    queued = f"The first sync is queued. To follow it: mirrorctl sync {mirror.id} --wait"
    next_step = render.deploy_key_steps(mirror) if mirror.public_key else queued
    return f"Added mirror {mirror.id}: {mirror.repo} -> {mirror.url}\n{next_step}"


def ensure_hook(client: Client, repo: bytes) -> None:
    """The mirror works without its hook, only later, so a failure is a warning."""
    try:
        _install_hook(repo, client.socket_path)
        # A push may have come between the first sync's reading and the hook.
        client.notify(repo)
    except Failure as failure:
        click.echo(f"warning: {failure.problem.message}\n{failure.problem.hint}", err=True)


def _install_hook(repo: bytes, socket: Path) -> Path:
    from mirrord.cli import hooks, reach

    path = hooks.install(repo, socket)
    if warning := reach.warning_about(repo, socket):
        click.echo(warning, err=True)
    return path


@click.command("set")
@click.argument("mirror", type=MIRROR)
@click.option("--url", metavar="URL", help="Another target. Another host needs a new token.")
@click.option("--new-key", is_flag=True, help="SSH: replace the deploy key.")
@options.mirror_options
@with_session
def set_(session: Session, mirror: int, url: str | None, **given: Any) -> None:
    """Change a mirror, or replace its credential.

    Patterns replace the earlier ones of their kind. An empty pattern or host key clears it.

    \b
    Example:
      mirrorctl set 1 --token-file new-token.txt
    """
    choices = options.read_choices(url, given, needs_token=False)
    if choices == m.Choices():
        raise click.UsageError("give at least one option to change")
    [before] = session.client.ask(m.Status(mirror), list[m.MirrorView])
    after = session.client.ask(m.Set(mirror, choices), m.MirrorView)
    needs_key = after.public_key and (after.public_key, after.url) != (
        before.public_key,
        before.url,
    )
    steps = f"\n\n{render.deploy_key_steps(after)}" if needs_key else ""
    session.print(after, lambda: render.show(after) + steps)


@click.command()
@click.argument("mirror", type=MIRROR)
@with_session
def enable(session: Session, mirror: int) -> None:
    """Resume a mirror, and sync it now.

    \b
    Example:
      mirrorctl enable 1
    """
    view = session.client.ask(m.Enable(mirror, True), m.MirrorView)
    session.print(view, lambda: f"Mirror {mirror} is enabled, and a sync is queued.")


@click.command()
@click.argument("mirror", type=MIRROR)
@with_session
def disable(session: Session, mirror: int) -> None:
    """Stop pushing to a mirror, and keep its settings.

    \b
    Example:
      mirrorctl disable 1
    """
    view = session.client.ask(m.Enable(mirror, False), m.MirrorView)
    session.print(view, lambda: f"Mirror {mirror} is disabled.")


@click.command()
@click.argument("mirror", type=MIRROR)
@yes_option
@with_session
def remove(session: Session, mirror: int, yes: bool) -> None:
    """Forget a mirror and wipe its credential. The target is left as it is.

    \b
    Example:
      mirrorctl remove 1 --yes
    """
    [view] = session.client.ask(m.Status(mirror), list[m.MirrorView])
    session.confirm(f"Remove mirror {mirror} ({view.repo} -> {view.url})?", yes)
    session.client.ask(m.Remove(mirror), type(None))
    done = f"Removed mirror {mirror}. Its target is untouched."
    session.print({"id": mirror, "removed": True}, lambda: done)


@click.group()
def hook() -> None:
    """Install or remove the hook that reports pushes.

    \b
    Example:
      mirrorctl hook install /srv/git/app.git
    """


@hook.command("install")
@click.argument("repo")
@with_session
def install_hook(session: Session, repo: str) -> None:
    """Install the post-receive hook. One that is there keeps running.

    \b
    Example:
      mirrorctl hook install /srv/git/app.git
    """
    try:
        session.client.connect().close()
    except Unreachable:
        click.echo("warning: the daemon is not running, so check the socket below", err=True)
    socket = session.client.socket_path
    path = readable(str(_install_hook(options.repo_path(repo), socket)))
    result = {"hook": path, "socket": readable(str(socket)), "installed": True}
    session.print(result, lambda: f"Installed {path}, which notifies {result['socket']}.")


@hook.command("remove")
@click.argument("repo")
@with_session
def remove_hook(session: Session, repo: str) -> None:
    """Remove the hook, and put back the one that was there before.

    \b
    Example:
      mirrorctl hook remove /srv/git/app.git
    """
    from mirrord.cli import hooks

    file, removed = hooks.remove(options.repo_path(repo))
    path = readable(str(file))
    text = f"Removed mirrord from {path}." if removed else f"mirrord has no hook at {path}."
    session.print({"hook": path, "removed": removed}, lambda: text)
