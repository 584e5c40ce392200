"""`tidemill clearml`: the autoscaler of a ClearML server."""

from __future__ import annotations

import signal
from dataclasses import asdict
from datetime import datetime, timezone
from typing import TYPE_CHECKING

import click

from tidemill.cli.output import json_option, note, print_json, print_table, say
from tidemill.common.formatting import counted, dollars

if TYPE_CHECKING:
    from tidemill.integrations.clearml.polling import Event
    from tidemill.integrations.clearml.preview import Preview


@click.command()
@click.option(
    "--config-file",
    default="aws_autoscaler.yaml",
    show_default=True,
    metavar="FILE",
    help="ClearML's own file.",
)
@click.option(
    "--pool", metavar="NAME", help="Run the workers on this pool of config.yaml, which may be local."
)
@click.option("--cpus", metavar="N", help="What each worker reserves of a local pool. Default: 1.")
@click.option("--memory", metavar="SIZE", help="Likewise. Default: 1 GiB for each cpu.")
@click.option("--gpus", metavar="N", help="Likewise. Default: none.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable for the workers. Repeats.")
@click.option("--dry-run", is_flag=True, help="Print what it would rent, and change nothing.")
@json_option
def clearml(config_file: str, pool: str | None, dry_run: bool, as_json: bool, **job_options: object) -> None:
    """Start ClearML workers as its queues need them, in place of ClearML's AWS autoscaler.

    The server and its keys come from clearml.conf or CLEARML_API_*. It runs until it is stopped;
    the workers then finish their tasks, and leave when idle. With --json it prints an event a line.
    """
    from tidemill.client.client import Client
    from tidemill.client.local_controller.starting import StoppedError
    from tidemill.integrations.clearml.autoscaler import Autoscaler
    from tidemill.integrations.clearml.credentials import check_extra_conf, find_access
    from tidemill.integrations.clearml.server import ClearmlServer
    from tidemill.integrations.clearml.worker_groups import PoolOptions, notes_on
    from tidemill.integrations.importers.clearml_file import read_clearml_file

    file, options = read_clearml_file(config_file), PoolOptions(pool, job_options)
    check_extra_conf(file.extra_conf)
    access = None if dry_run else find_access()
    for text in notes_on(file, options, access.api_host if access else ""):
        note(text)
    if access is None:
        from tidemill.integrations.clearml.preview import preview

        (print_json if as_json else _print_preview)(preview(file, options, Client()))
        return
    server = ClearmlServer(access)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        Autoscaler(file, options, server, Client(), _print_event if as_json else _note_event).run()
    except KeyboardInterrupt:
        note("stopped. The workers go on, and leave when idle; `tidemill down` ends them now.")
    except StoppedError as error:
        note(str(error))


def _note_event(event: Event) -> None:
    note(f"{datetime.now():%H:%M:%S} {event.message}")


def _print_event(event: Event) -> None:
    at = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    print_json({"at": at, **asdict(event)}, on_one_line=True)


def _print_preview(preview: Preview) -> None:
    print_table(
        ("QUEUE", "RESOURCE", "TYPE", "MARKET", "$/H", "CAP", "WORKERS", "WOULD START"),
        [
            (
                *(line.queue, line.resource, line.instance_type, line.market),
                None if line.hourly_usd is None else dollars(line.hourly_usd),
                *(line.cap, line.workers, line.would_start),
            )
            for line in preview.resources
        ],
        right=("$/H", "CAP", "WORKERS", "WOULD START"),
    )
    if preview.waiting is not None:
        starts = sum(line.would_start or 0 for line in preview.resources)
        tasks = counted(sum(preview.waiting.values()), "task")
        say(f"{tasks} waiting: it would start {counted(starts, 'worker')}.")
    if all(line.hourly_usd is not None for line in preview.resources):
        most_usd = sum((line.hourly_usd or 0.0) * line.cap for line in preview.resources)
        say(f"At every cap, the machines cost {dollars(most_usd)} an hour.")
    for queue in preview.missing_queues:
        say(f"It would create the queue {queue}.")
    for text in preview.notes:
        note(text)
