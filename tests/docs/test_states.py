"""The diagrams and tables of states agree with the changes that the product allows."""

import re

from tests.docs import pages
from tidemill.model.jobs import JOB_CHANGES
from tidemill.model.nodes import NODE_CHANGES

PAGE = "docs/reference/states.md"
JOB_ARROWS, NODE_ARROWS = (
    set(re.findall(r"(\w+) --> (\w+)", text)) for text in pages.blocks(PAGE, "mermaid")
)
ROWS = {state.strip("`"): cells for state, *cells in pages.table_rows(PAGE)}


def arrows(changes):
    return {(state.value, following.value) for state in changes for following in changes[state]}


def test_every_state_is_explained():
    assert list(ROWS) == [state.value for state in (*JOB_CHANGES, *NODE_CHANGES)]


def test_the_job_diagram_has_every_change():
    assert arrows(JOB_CHANGES) == JOB_ARROWS


def test_the_node_diagram_reaches_every_state_by_allowed_changes():
    assert arrows(NODE_CHANGES) >= NODE_ARROWS
    assert {state for arrow in NODE_ARROWS for state in arrow} == {state.value for state in NODE_CHANGES}


def test_the_node_table_has_every_change():
    listed = {
        (state.value, following)
        for state in NODE_CHANGES
        for following in re.findall(r"`(\w+)`", ROWS[state.value][-1])
    }
    assert listed == arrows(NODE_CHANGES)
