import pytest

from tidemill.config.jobs.dotenv_file import read_dotenv
from tidemill.config.jobs.parsing import parse_options
from tidemill.model.errors import InputError

TEXT = """\
# Keys for the lab's services
export HF_TOKEN=hf_abc  # a comment
NAME = "José's run"
LITERAL='${NAME} # as typed'
JOINED=${HF_TOKEN}/${ABSENT:-x}/${OUTSIDE}
URL=postgres://u:p#1@db/x?a=b
KEY="line one
line two"
EMPTY=
OUTSIDE
"""
VALUES = {
    "HF_TOKEN": "hf_abc",
    "NAME": "José's run",
    "LITERAL": "${NAME} # as typed",
    "JOINED": "hf_abc/x/out",
    "URL": "postgres://u:p#1@db/x?a=b",
    "KEY": "line one\nline two",
    "EMPTY": "",
    "OUTSIDE": "out",
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIDE", "out")
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".env"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_the_same_however_it_was_saved(path, encoding, newline):
    path.write_text(TEXT, encoding, newline=newline)
    assert read_dotenv(path) == VALUES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('B="hunter2', "quote is left open"),
        ("B: hunter2", "NAME=VALUE"),
        ("hunter2", "NAME=VALUE"),
        ("B=\u201chunter2\u201d", "curly quotes"),
        ("B=hunter2${ABSENT}", "not set"),
    ],
)
def test_a_doubtful_line_is_named_by_number_and_never_quoted(path, line, cause):
    path.write_text(f"A=1\n\n{line}\n")
    with pytest.raises(InputError, match=f"3.*{cause}") as refusal:
        read_dotenv(path)
    assert "hunter2" not in str(refusal.value)


def test_its_values_are_secrets_and_other_options_win(path):
    path.write_text("A=file\nB=file\nOUTSIDE=file\n")
    job = parse_options(["true"], {"env_file": ".env", "env": ["B=typed"], "secret": ["OUTSIDE"]})
    assert (job.secret_values, job.spec.env) == ({"A": "file"}, {"B": "typed"})
    assert set(job.spec.secrets) == {"A", "OUTSIDE"}


def test_a_variable_by_name_must_be_set(path):
    assert parse_options(["true"], {"env": ["OUTSIDE"]}).spec.env == {"OUTSIDE": "out"}
    with pytest.raises(InputError, match="no variable of that name"):
        parse_options(["true"], {"env": ["ABSENT"]})
