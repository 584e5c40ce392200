"""`tidemill import`: the files of other autoscalers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from tidemill.cli.output import json_option, print_json

if TYPE_CHECKING:
    from tidemill.integrations.importers.draft import Imported

_FILE = click.argument("file", type=click.Path())


@click.group("import")
def import_command() -> None:
    """Turn a Ray or ClearML file into a config.

    The config goes to stdout, and the keys that could not be mapped to stderr. No secret is copied.

    \b
    Examples:
      tidemill import ray cluster.yaml > config.yaml
      tidemill import ray --provider-yaml cluster.yaml > cluster-tidemill.yaml
      tidemill import clearml aws_autoscaler.yaml > config.yaml
    """


@import_command.command()
@_FILE
@click.option(
    "--provider-yaml", is_flag=True, help="Print the cluster file, switched to Tidemill's provider."
)
@json_option
def ray(file: str, provider_yaml: bool, as_json: bool) -> None:
    """Print a config with a pool for each node type of a Ray cluster file."""
    from tidemill.integrations.importers.ray_config import import_ray
    from tidemill.integrations.importers.ray_provider import switch_provider

    _print(switch_provider(file) if provider_yaml else import_ray(file), as_json)


@import_command.command()
@_FILE
@json_option
def clearml(file: str, as_json: bool) -> None:
    """Print a config with the resources and queues of a ClearML aws_autoscaler.yaml."""
    from tidemill.integrations.importers.clearml_config import import_clearml

    _print(import_clearml(file), as_json)


def _print(imported: Imported, as_json: bool) -> None:
    if as_json:
        print_json({"yaml": imported.text, "notes": imported.notes})
        return
    click.echo(imported.text.encode(), nl=False)  # UTF-8, whatever the terminal's locale
    for note in imported.notes:
        click.echo("".join(char if char.isprintable() else "?" for char in note), err=True)
