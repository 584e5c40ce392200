"""Draws replays as an SVG: nodes, cost and waiting jobs over time, with a line for each replay."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from html import escape

from tidemill.sim.results import Result, Steps

COLUMNS = 400
_LEFT, _WIDTH, _RIGHT = 70, 800, 30
_TITLE_HEIGHT, _PANEL_HEIGHT, _AXIS_HEIGHT, _LEGEND_LINE = 30, 130, 24, 18
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_MOST_TICKS = 8


def draw(results: Sequence[Result]) -> str:
    nodes = [result.nodes_over_time() for result in results]
    waiting = [result.waiting_over_time() for result in results]
    times = [steps[end][0] for steps in (*nodes, *waiting) if steps for end in (0, -1)] or [0.0]
    first_s, span_s = min(times), max(max(times) - min(times), 1.0)
    edges = [first_s + span_s * column / COLUMNS for column in range(COLUMNS + 1)]
    unit, unit_s = next((pair for pair in _TIME_UNITS if span_s >= 3 * pair[1]), _TIME_UNITS[-1])
    panels = {
        "Nodes": [_peaks(steps, edges) for steps in nodes],
        "Cost so far, in dollars": [_totals(result.hourly_usd_over_time(), edges) for result in results],
        "Waiting jobs": [_peaks(steps, edges) for steps in waiting],
    }
    parts, top = [], 8
    for index, result in enumerate(results):
        summary, top = result.summary(), top + _LEGEND_LINE
        label = "".join(char for char in result.scenario.label if char.isprintable())
        words = f"{label}: ${summary['cost_usd']:,.2f}, mean wait {summary['mean_wait_s']:,.0f} s"
        parts.append(f'<path d="M{_LEFT} {top - 4}h20" stroke="{_colour(index)}" stroke-width="3"/>')
        parts.append(_text(_LEFT + 26, top, words))
    for title, lines in panels.items():
        parts += _panel(title, lines, top + _TITLE_HEIGHT, span_s / unit_s)
        top += _TITLE_HEIGHT + _PANEL_HEIGHT + _AXIS_HEIGHT
    parts.append(_text(_LEFT + _WIDTH / 2, top + 10, f"{unit} since the first job", "middle"))
    width, height = _LEFT + _WIDTH + _RIGHT, top + _AXIS_HEIGHT
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" role="img">'
        '<title>Nodes, cost and waiting jobs over time</title><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _panel(title: str, lines: list[list[float]], top: float, span: float) -> list[str]:
    highest = max(map(max, lines)) or 1.0
    tick = _tick(highest * 2)
    ceiling, bottom = math.ceil(highest / tick) * tick, top + _PANEL_HEIGHT
    parts = [f'<text x="{_LEFT}" y="{top - 8}" font-weight="bold">{title}</text>']
    for number in range(round(ceiling / tick) + 1):
        y = bottom - _PANEL_HEIGHT * number * tick / ceiling
        parts.append(f'<path d="M{_LEFT} {y:.1f}h{_WIDTH}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 6, y + 4, f"{number * tick:,.10g}", "end"))
    for number in range(int(span / _tick(span)) + 1):
        at = number * _tick(span)
        parts.append(_text(_LEFT + _WIDTH * at / span, bottom + 15, f"{at:,.10g}", "middle"))
    for index, values in enumerate(lines):
        points = " ".join(
            f"{_LEFT + _WIDTH * column / COLUMNS:.0f},{bottom - _PANEL_HEIGHT * value / ceiling:.1f}"
            for column, value in enumerate(values)
        )
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{_colour(index)}" stroke-width="1.3"/>'
        )
    return parts


def _peaks(steps: Steps, edges: list[float]) -> list[float]:
    """The highest level up to each edge since the one before, so that no short peak is lost."""
    levels = [0.0, *(level for _, level in steps)]
    ends = [bisect.bisect(steps, (edge, math.inf)) for edge in edges]
    return [max(levels[start : end + 1]) for start, end in itertools.pairwise([0, *ends])]


def _totals(hourly: Steps, edges: list[float]) -> list[float]:
    totals, position, rate, total, since_s = [], 0, 0.0, 0.0, edges[0]
    for edge in edges:
        while position < len(hourly) and hourly[position][0] <= edge:
            total += rate * (hourly[position][0] - since_s) / 3600
            since_s, rate = hourly[position]
            position += 1
        totals.append(total + rate * (edge - since_s) / 3600)
    return totals


def _tick(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _MOST_TICKS))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= _MOST_TICKS)


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]
