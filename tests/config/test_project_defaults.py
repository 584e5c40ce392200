import pytest

from tidemill.config.jobs.parsing import parse_options
from tidemill.model.errors import InputError
from tidemill.model.resources import GIB

DEFAULTS = 'gpus = 1\ngpu-memory = "24GiB"\nmemory = "8GiB"\nexclusive = true\nenv = { A = "1", B = "2" }\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def spec(**options):
    return parse_options(["python", "train.py"], options).spec


@pytest.mark.parametrize(
    ("name", "heading"),
    [("pyproject.toml", "[tool.tidemill]\n"), ("tidemill.toml", ""), ("tidemill.toml", "[tool.tidemill]\n")],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_defaults_apply_and_the_command_line_wins(project, name, heading, encoding):
    (project / name).write_text(heading + DEFAULTS, encoding, newline="\r\n")
    plain = spec()
    assert (plain.need.gpu_memory_bytes, plain.need.memory_bytes, plain.exclusive) == (
        24 * GIB,
        8 * GIB,
        True,
    )
    own = spec(gpus=0, memory="2GiB", exclusive=False, env=["B=3"])
    assert (own.need.milligpus, own.need.memory_bytes, own.exclusive) == (0, 2 * GIB, False)
    assert own.env == {"A": "1", "B": "3"}


def test_they_and_their_paths_are_the_workdirs(project):
    (project / "inner").mkdir()
    (project / "inner" / "tidemill.toml").write_text('retries = 3\nenv-file = ".env"\n')
    (project / "inner" / ".env").write_text("KEY=inner\n")
    (project / ".env").write_text("KEY=outer\n")
    assert spec().retries == 0
    job = parse_options(["true"], {"workdir": "inner"})
    assert (job.spec.retries, job.secret_values) == (3, {"KEY": "inner"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("memroy = 1", "memroy.*memory"),
        ("memory = 8GiB", "not valid TOML.*line 2"),
        ("array = 4", "belongs to one job"),
        ('retries = "many"', "tool.tidemill.retries"),
    ],
)
def test_a_bad_default_is_refused_with_its_file(project, text, cause):
    (project / "pyproject.toml").write_text(f"[tool.tidemill]\n{text}\n")
    with pytest.raises(InputError, match=rf"pyproject\.toml.*{cause}"):
        spec()


def test_two_files_with_defaults_are_refused(project):
    (project / "pyproject.toml").write_text("[tool.tidemill]\nretries = 1\n")
    (project / "tidemill.toml").write_text("retries = 2\n")
    with pytest.raises(InputError, match="Keep one"):
        spec()


def test_a_pyproject_that_says_nothing_to_tidemill_cannot_stop_a_job(project):
    (project / "pyproject.toml").write_text("[project\nname =")
    assert spec().retries == 0


def test_a_variable_is_as_it_was_typed_and_an_unset_one_is_named(project):
    (project / "tidemill.toml").write_text(
        "cpus = 0.5\nexclusive = true\n[env]\nPYTHON = 3.10\nQUIET = false"
    )
    spec = parse_options("true", {}).spec
    assert spec.env == {"PYTHON": "3.10", "QUIET": "false"}
    assert (spec.need.millicpus, spec.exclusive) == (500, True)
    (project / "tidemill.toml").write_text('env = ["NEVER_SET_HERE"]')
    with pytest.raises(InputError, match="NEVER_SET_HERE"):
        parse_options("true", {})


def test_a_default_dotenv_file_that_the_job_replaces_is_still_not_sent(project):
    (project / "tidemill.toml").write_text('env-file = "usual"\n')
    for name in ("usual", "own"):
        (project / name).write_text(f"{name}=1\n")
    job = parse_options(["true"], {"env_file": "own"})
    assert (job.secret_values, {path.name for path in job.secret_files}) == ({"own": "1"}, {"usual", "own"})
