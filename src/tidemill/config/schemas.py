"""JSON Schemas for the YAML files, made from the definitions that also check them."""

from __future__ import annotations

from typing import Any

from tidemill.config.config_file import config_schema
from tidemill.config.jobs.jobs_file import JOBS_FILE


def json_schema(file: str) -> dict[str, Any]:
    """`file` is "config" or "jobs"."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"Tidemill's {file}.yaml",
        **(config_schema() if file == "config" else JOBS_FILE.schema),
    }
