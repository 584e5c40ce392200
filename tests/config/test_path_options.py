"""An --output or --checkpoint that could match nothing is refused, as the files would be lost."""

import pytest

from tidemill.config.jobs.parsing import parse_options
from tidemill.model.errors import InputError


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output": "~/x"}, "out of the workdir"),
        ({"output": "*.{pt,csv}"}, "Repeat the option"),
        ({"checkpoint": "saves/*.pt"}, "is a pattern"),
        ({"output": "runs/{seed}"}, "filled in only in the command"),
        ({"checkpoint": "runs/{seed}"}, "filled in only in the command"),
    ],
)
def test_it_is_refused_with_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        parse_options(["train", "{seed}"], {"each": [{"seed": 1}], **options})


def test_braces_that_are_part_of_a_name_are_taken():
    assert parse_options("true", {"output": ["{a}", r"\{a,b}"]}).spec.outputs == ("{a}", r"\{a,b}")
