"""The options that describe a mirror, shared by `add`, `set` and `mirrord run`."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from mirrord.cli.options import PATH, token_from
from mirrord.control.messages import MirrorChanges

F = TypeVar("F", bound=Callable[..., Any])


def mirror_options(command: F) -> F:
    def patterns(name: str, text: str) -> Callable[[F], F]:
        return click.option(name, multiple=True, metavar="PATTERN", help=text)

    options: list[Callable[[F], F]] = [
        click.option("--username", metavar="USER", help="HTTPS: the token's user (default: git)."),
        click.option(
            "--token-file", type=PATH, metavar="FILE", help="HTTPS: holds the token; - is stdin."
        ),
        click.option(
            "--key-type", type=click.Choice(["ed25519", "rsa"]), help="SSH: the deploy key's type."
        ),
        click.option(
            "--host-key", metavar="'TYPE BASE64'", help="SSH: pin this host key beforehand."
        ),
        click.option("--credential", metavar="NAME", help="Use this named credential."),
        patterns("--only", "Mirror only such refs, as in 'refs/heads/*'. Repeatable."),
        patterns("--include", "Also mirror such refs, as in 'refs/pull/*'. Repeatable."),
        patterns("--exclude", "Never touch such refs. Repeatable."),
        click.option(
            "--divergent",
            type=click.Choice(["rescue", "keep", "overwrite"]),
            help="What happens to other people's work on the target (default: rescue).",
        ),
        click.option("--lfs/--no-lfs", default=None, help="Mirror Git LFS objects (default: yes)."),
        click.option(
            "--publish/--no-publish",
            default=None,
            help="The target may be public, even if the source is not marked public.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def read_changes(url: str | None, given: dict[str, Any], *, needs_token: bool) -> MirrorChanges:
    """`given` holds the values of mirror_options. An empty pattern clears its list."""
    values = dict(given)
    token_file = values.pop("token_file")
    for name in ("only", "include", "exclude"):
        values[name] = tuple(filter(None, values[name])) if values[name] else None
    if url is not None:
        from mirrord.policy.net.url import parse_url

        over_https = parse_url(url).scheme != "ssh"
        needs_token = needs_token and over_https and not values["credential"]
        if token_file is None and needs_token and sys.stdin.isatty():
            token_file = "-"
    token = None if token_file is None else token_from(token_file)
    return MirrorChanges(url=url, token=token, **values)
