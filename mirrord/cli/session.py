"""What every mirrorctl command has: a client, `--json`, and a way to ask before it acts."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import click
import msgspec

from mirrord.cli.client import Client
from mirrord.cli.options import config_option
from mirrord.cli.output import countdown
from mirrord.config import load_for_client
from mirrord.errors import BadInput, Failure
from mirrord.model.codes import Code

NOT_IN_SYNC = 3

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


class Session:
    def __init__(self, config: str | None, as_json: bool) -> None:
        self.settings, self.settings_fault = load_for_client(config)
        if self.settings_fault:
            click.echo(f"warning: {self.settings_fault.problem.message}", err=True)
        self.client = Client(self.settings)
        self.as_json = as_json

    def print(self, result: object, text: str = "") -> None:
        """Print a command's result: as JSON with `--json`, and otherwise as `text`."""
        click.echo(msgspec.json.encode(result) if self.as_json else text)

    def tell(self, text: str) -> None:
        """Print a remark for a person. With `--json` it goes to stderr, so stdout stays JSON."""
        click.echo(text, err=self.as_json)

    def confirm(self, question: str, yes: bool) -> None:
        """Ask the question unless `yes` is set. Raises a Failure if the user does not agree."""
        if yes:
            return
        try:
            agreed = click.confirm(question, err=True)
        except click.Abort:
            if sys.stdin.isatty():
                raise
            click.echo(err=True)
            raise BadInput(
                Code.BAD_USAGE, "cannot ask for confirmation without a terminal", "Add --yes."
            ) from None
        if not agreed:
            raise Failure(Code.CANCELLED, "nothing was changed")


def with_session(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Give a command `--json`, `--config`, and a Session as its first argument.

    Both options may also come before the command's name.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @config_option
    @functools.wraps(command)
    def wrapper(as_json: bool, config: str | None, **arguments: Any) -> int | None:
        before_name = click.get_current_context().find_root().params
        session = Session(config or before_name.get("config"), as_json or before_name["as_json"])
        with countdown.for_command(as_json=session.as_json):
            return command(session, **arguments)

    return wrapper
