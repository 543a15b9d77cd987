"""Arguments and options that several commands share, and how a program ends."""

import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import click

from mirrord.cli.client import Client
from mirrord.config import MAX_TOKEN_FILE, load_for_client
from mirrord.config.values import parse_duration
from mirrord.control.messages import MirrorChanges, MirrorView, Selection, Status
from mirrord.errors import BadInput, Failure, NotFound
from mirrord.model.codes import Code
from mirrord.repo.locate import find_enclosing, find_git_dir
from mirrord.text import as_text, readable, without_credentials

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

F = TypeVar("F", bound=Callable[..., Any])


class _MirrorId(click.IntRange):
    name = "mirror id"

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        try:
            client = Client(load_for_client(ctx.find_root().params.get("config"))[0])
            found = client.ask(Status(), list[MirrorView], timeout=2)
        except Failure:
            return []
        return [
            CompletionItem(str(m.id), help=m.url) for m in found if str(m.id).startswith(incomplete)
        ]


MIRROR = _MirrorId(0, 2**63 - 1)
# Only so that the shell completes it: the path need not exist, or be open to us.
PATH = click.Path(readable=False, allow_dash=True)
HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

config_option = click.option("--config", type=PATH, metavar="FILE", help="The settings file.")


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
    token = None if token_file is None else read_token(token_file)
    return MirrorChanges(url=url, token=token, **values)


def read_token(file: str) -> str:
    if file == "-" and sys.stdin.isatty():
        return str(click.prompt("Token", hide_input=True, err=True)).strip()
    try:
        with click.open_file(os.path.expanduser(file), "rb") as opened:
            token = as_text(opened.read(MAX_TOKEN_FILE)).strip()
        cause = None if token.isprintable() else "a token is one line of text, saved as UTF-8"
    except OSError as error:
        cause = str(error.strerror)
    if cause is None:
        return token
    # The name is left out: people pass the token itself here.
    hint = "--token-file takes a file that holds the token, or - for stdin."
    raise BadInput(Code.BAD_TOKEN, f"cannot read the token file: {cause}", hint)


def repo_path(typed: str, *, to_publish: bool = False) -> bytes:
    """The daemon has another working directory, and the repository may be gone or closed to us."""
    if "://" in typed and not os.path.exists(typed):
        raise BadInput(Code.BAD_USAGE, "REPO is a path on this machine, not a URL")
    path = os.fsencode(os.path.expanduser(typed))
    found = find_enclosing(path)
    if to_publish and found and not find_git_dir(path):
        # Publishing cannot be undone, and the enclosing repository may be a home folder's.
        cause = f"{readable(path)} is not a repository, but a folder inside {readable(found)}"
        raise NotFound(Code.NOT_FOUND, cause, "To mirror that whole repository, name it.")
    return found or os.path.realpath(path)


def selection(typed: str | None, everything: bool) -> Selection:
    if everything == (typed is not None):
        raise click.UsageError("name one mirror or repository, or give --all")
    if typed is None:
        return None
    return int(MIRROR(typed)) if typed.isascii() and typed.isdecimal() else repo_path(typed)


def duration(typed: str) -> float:
    try:
        return parse_duration(f"{typed}s" if typed.replace(".", "", 1).isdecimal() else typed)
    except ValueError as error:
        raise click.BadParameter(f"must be {error}") from None


def run_program(program: click.Command) -> NoReturn:
    """Errors go to stderr: the cause, and then what to try."""
    try:
        sys.exit(program.main(standalone_mode=False))
    except Failure as failure:
        cause, hint, status = failure.problem.message, failure.problem.hint, failure.exit_status
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        # A stray argument may be a token.
        said = re.sub(r"(extra arguments?) \(.*", r"\1", error.format_message(), flags=re.DOTALL)
        cause, status = without_credentials(said), error.exit_code
        hint = f"See `{error.ctx.command_path} --help`." if error.ctx else ""
    except UnicodeEncodeError:
        cause, hint, status = "an option holds bytes that are not valid text", "", 2
    except click.Abort:
        cause, hint, status = "cancelled", "", 1
    click.echo(f"error: {readable(cause)}" + (f"\n{readable(hint)}" if hint else ""), err=True)
    sys.exit(status)
