"""`tidemill schema`: JSON Schemas, with which an editor checks and completes the YAML files."""

from __future__ import annotations

import click

from tidemill.cli.output import json_option, print_json


@click.command()
@click.argument("file", type=click.Choice(["config", "jobs"]))
@json_option
def schema(file: str, as_json: bool) -> None:
    """Print the JSON Schema of config.yaml or jobs.yaml. It is JSON with or without --json.

    \b
    Example:
      tidemill schema config > config.schema.json
    """
    from tidemill.config.schemas import json_schema

    print_json(json_schema(file))
