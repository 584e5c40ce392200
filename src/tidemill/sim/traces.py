"""Reads a trace: Tidemill's CSV, the Standard Workload Format, or the output of Slurm's sacct."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from tidemill.inputs.scalars import TRUTH
from tidemill.inputs.tables import Column, Table, parse_table
from tidemill.inputs.text import FilePath, read_text
from tidemill.model.deadlines import after_submit
from tidemill.model.resources import GIB
from tidemill.sim import sacct, swf
from tidemill.sim.jobs import MAX_AMOUNT, MAX_DURATION_S, MAX_JOBS, MAX_SUBMIT_S, Trace, TraceJob, spec_of


def read_trace(path: FilePath, format_name: str | None = None, *, timed: bool = True) -> Trace:
    """The format is told from the text, unless it is named. A CSV needs its times only if `timed`."""
    text = read_text(path)
    if format_name is None:
        is_swf = os.fspath(path).lower().endswith(".swf") or swf.recognises(text)
        format_name = "swf" if is_swf else "sacct" if sacct.recognises(text) else "csv"
    if format_name == "csv":
        return _parse_csv(text, path, timed)
    return swf.parse(text, path) if format_name == "swf" else sacct.parse(text, path)


def _parse_csv(text: str, source: FilePath, timed: bool) -> Trace:
    def column(name: str, maximum: float, *, needed: bool) -> Column:
        return Column(name, numeric=True, required=needed, minimum=0, maximum=maximum, blank_ok=not needed)

    columns = [
        column("submit_s", MAX_SUBMIT_S, needed=timed),
        column("duration_s", MAX_DURATION_S, needed=timed),
        column("cpus", MAX_AMOUNT, needed=True),
        # It may be blank, but a misspelt header must not quietly make every job small.
        Column("memory_gib", numeric=True, minimum=0, maximum=MAX_AMOUNT),
        Column("gpus", numeric=True, minimum=0, maximum=MAX_AMOUNT),
        Column("nodes", numeric=True, required=False, minimum=1, maximum=MAX_AMOUNT, whole=True),
        Column("resumable", required=False),
        Column("deadline_s", numeric=True, required=False, minimum=0.001, maximum=MAX_DURATION_S),
        column("checkpoint_gib", MAX_AMOUNT, needed=False),
    ]
    table = parse_table(text, source, columns, max_rows=MAX_JOBS)
    return Trace([_job(table, row) for row in range(len(table.rows))])


def _job(table: Table, row: int) -> TraceJob:
    cells = dict(zip(table.columns, table.rows[row], strict=True))
    if (resumable := _truth(cells["resumable"] or "0")) is None:
        raise table.error(row, f"resumable: {cells['resumable']!r:.50} is not 0 or 1. Write one of those.")
    size = cells["cpus"], cells["memory_gib"], cells["gpus"] or 0, int(cells["nodes"] or 1)
    spec = spec_of(*size, resumable=resumable)
    if cells["deadline_s"]:  # only then does the core learn how long a job runs
        spec = replace(spec, deadline=after_submit(cells["deadline_s"]), duration_s=cells["duration_s"])
    checkpoint_bytes = round((cells["checkpoint_gib"] or 0) * GIB)
    return TraceJob(row, cells["submit_s"] or 0.0, cells["duration_s"] or 0.0, spec, checkpoint_bytes)


def _truth(text: str) -> bool | None:
    """A spreadsheet may write TRUE, or 1.00."""
    return text[0] == "1" if re.fullmatch("[01]([.,]0*)?", text) else TRUTH.get(text.lower())
