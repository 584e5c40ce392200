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
    from tidemill.config.config_file import config_schema
    from tidemill.config.jobs.jobs_file import JOBS_FILE

    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"Tidemill's {file}.yaml"}
    print_json(heading | (config_schema() if file == "config" else JOBS_FILE.schema))
