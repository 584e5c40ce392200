"""`update` and `retry`."""

from __future__ import annotations

import functools
from typing import Any

import click

from tidemill.cli.commands.submitting import upload
from tidemill.cli.console import Console
from tidemill.cli.job_options import flag_of, given
from tidemill.cli.output import json_option, note, print_json, say
from tidemill.client.connection import Connection
from tidemill.client.reruns.changing import NO_SWITCHES, RETRY, UPDATE, Switches, change_jobs
from tidemill.common.formatting import some_of
from tidemill.config.jobs.changes import CHANGEABLE


class _ChangeCommand(click.Command):
    """Takes jobs, and the options that can be changed."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        flags = [flag_of(option) for option in CHANGEABLE.values()]
        for flag in flags:
            flag.help = (flag.help or "").partition(" Default: ")[0]  # here, one that is left out stays
        self.params = [
            click.Argument(["refs"], metavar="JOB...", nargs=-1, required=True),
            *flags,
            click.Option(["--unset"], metavar="OPTION", multiple=True, help="Back to its default. Repeats."),
            click.Option(["--dry-run"], is_flag=True, help="Say which jobs this is for, and change nothing."),
            *self.params,
        ]


@click.command(
    cls=_ChangeCommand,
    epilog="""\b
Examples:
  tidemill update train --timeout 12h
  tidemill update sweep --priority 10 --memory 16GiB
  tidemill update 7 8 --queue cloud --unset pool""",
)
@json_option
def update(**options: Any) -> None:
    """Change the options of waiting jobs, or the timeout of running ones. All change, or none.

    Options that you leave out stay as they are.
    """
    _change(UPDATE, options, "Updated", "Would update")


@click.command(
    cls=_ChangeCommand,
    epilog="""\b
Examples:
  tidemill retry sweep
  tidemill retry train --memory 32GiB --timeout 12h
  tidemill retry train --current-code""",
)
@click.option("--current-code", is_flag=True, help="Take a new snapshot of its workdir, and its environment.")
@click.option(
    "--keep-checkpoint/--drop-checkpoint",
    default=None,
    help="Go on from its checkpoint, or delete that and start from the beginning.",
)
@click.option("--cancelled", is_flag=True, help="Also the members of an array that somebody cancelled.")
@json_option
def retry(current_code: bool, keep_checkpoint: bool | None, cancelled: bool, **options: Any) -> None:
    """Run again what failed (of an array, its failed members), and your jobs that the failure cancelled.

    It stays the same job. Options apply to the jobs that you name, and those that you leave out stay.
    """
    switches = Switches(current_code, keep_checkpoint, cancelled)
    _change(RETRY, options, "Queued again", "Would queue again", switches)


def _change(
    route: str,
    options: dict[str, Any],
    did: str,
    would: str,
    switches: Switches = NO_SWITCHES,
) -> None:
    refs, unset, dry_run, as_json = (options.pop(name) for name in ("refs", "unset", "dry_run", "as_json"))
    connection = Connection()
    send = functools.partial(upload, connection, console=Console())
    receipt = change_jobs(
        connection, route, refs, given(options), unset, send, dry_run=dry_run, switches=switches
    )
    if as_json:
        print_json(receipt)
    elif receipt.ids:
        say(f"{would if dry_run else did}: {some_of(receipt.ids)}")
    elif not receipt.notes:
        note("nothing to retry: none had failed")
    for text in receipt.notes:
        note(text)
