"""The `mirrord` program."""

import os
from typing import Any, NoReturn

import click

from mirrord import __version__
from mirrord.cli import manage, options, render
from mirrord.cli.client import Client
from mirrord.config import Settings, load_settings
from mirrord.control import messages as m
from mirrord.errors import Failure
from mirrord.policy.url import parse_url
from mirrord.text import readable
from mirrord.vault import create_key_file


@click.group("mirrord", context_settings=options.HELP)
@click.version_option(__version__)
def mirrord() -> None:
    """Mirror git repositories to HTTPS and SSH remotes after each push.

    \b
    Example:
      mirrord run /srv/git/app.git git@example.org:acme/app.git
    """


@mirrord.command()
@click.argument("repo", required=False)
@click.argument("url", required=False)
@options.mirror_options
@manage.no_hook_option
@options.config_option
def run(repo: str | None, url: str | None, no_hook: bool, config: str | None, **given: Any) -> None:
    """Serve in the foreground, until SIGTERM.

    With REPO and URL, first make a secret key, that mirror and its hook, where they are missing.

    \b
    Example:
      mirrord run /srv/git/app.git git@example.org:acme/app.git
    """
    from mirrord.daemon.app import serve
    from mirrord.daemon.logs import logging_to_stderr

    if url is None and (repo is not None or no_hook or any(given.values())):
        raise click.UsageError("a mirror needs both REPO and URL")
    settings = load_settings(config)
    set_up = None
    if repo is not None and url is not None:
        path, identity = options.repo_path(repo), parse_url(url).identity
        if not os.environ.get("MIRRORD_SECRET_KEY"):
            _init(settings, quiet_if_there=True)

        def set_up() -> None:
            client = Client(settings, own_daemon=True)
            mirror = _existing(client, path, identity)
            if mirror is None:
                choices = options.read_choices(url, given, needs_token=True)
                click.echo(manage.added(client.ask(m.Add(path, choices), m.MirrorView)))
            else:
                _resume(mirror, options_given=any(given.values()))
            if not no_hook:
                manage.ensure_hook(client, path)

    with logging_to_stderr():
        serve(settings, set_up)


def _existing(client: Client, repo: bytes, identity: str) -> m.MirrorView | None:
    for mirror in client.ask(m.Status(), list[m.MirrorView]):
        if mirror.repo == readable(repo) and parse_url(mirror.url).identity == identity:
            return mirror
    return None


def _resume(mirror: m.MirrorView, *, options_given: bool) -> None:
    click.echo(f"Mirror {mirror.id} is there already: {mirror.repo} -> {mirror.url}")
    if options_given:
        click.echo(f"It keeps its options. To change them: mirrorctl set {mirror.id} ...")
    if mirror.public_key and mirror.last_success_at is None:
        click.echo(render.deploy_key_steps(mirror))


@mirrord.command()
@options.config_option
def init(config: str | None) -> None:
    """Write a random secret key file. One that exists is never replaced.

    \b
    Example:
      mirrord init
    """
    _init(load_settings(config), quiet_if_there=False)


def _init(settings: Settings, *, quiet_if_there: bool) -> None:
    shown = readable(str(settings.secret_key_file))
    try:
        created = create_key_file(settings.secret_key_file)
    except OSError as error:
        cause = f"cannot write {shown}: {error.strerror}"
        raise Failure(
            "no_secret_key", cause, "The secret_key_file setting names the place."
        ) from None
    if created:
        click.echo(
            f"Wrote a secret key to {shown}. Keep a copy, apart from the database's backups."
        )
    elif not quiet_if_there:
        click.echo(f"{shown} exists already, and was left as it is.")


@mirrord.command()
@click.argument("repo", required=False)
def demo(repo: str | None) -> None:
    """Mirror a scratch clone of REPO, or a sample, to a throwaway SSH server on loopback.

    \b
    Example:
      mirrord demo ~/src/app
    """
    from mirrord.demo.tour import tour

    tour(options.repo_path(repo) if repo else None)


def main() -> NoReturn:
    options.run_program(mirrord)


if __name__ == "__main__":
    main()
