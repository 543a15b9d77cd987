"""The `mirrorctl` program."""

from typing import NoReturn

import click

from mirrord import __version__
from mirrord.cli import inspect, manage, operate, options


@click.group(
    "mirrorctl",
    invoke_without_command=True,
    context_settings=options.HELP,
    commands=[
        *(manage.add, manage.set_, manage.enable, manage.disable, manage.remove, manage.hook),
        *(inspect.status, inspect.show, inspect.log, inspect.verify),
        *(operate.sync, operate.approve, operate.rescued),
    ],
)
@options.config_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.version_option(__version__)
@click.pass_context
def mirrorctl(context: click.Context, config: str | None, as_json: bool) -> None:
    """Manage the mirrors of a running mirrord. With no command, show their status.

    \b
    Example:
      mirrorctl add /srv/git/app.git git@example.org:acme/app.git
    """
    if context.invoked_subcommand is None:
        context.invoke(inspect.status)


def main() -> NoReturn:
    options.run_program(mirrorctl)
