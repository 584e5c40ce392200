"""How long a job with an environment takes, beside uv alone and an empty job, on a local pool.

The project has a src package and a uv.lock. Each first job, like each `uv sync`, starts with an empty cache
and downloads from your own index. The job imports only its own package, so that no import hides
Tidemill's share of the time.
"""

import argparse
import shutil
import statistics
import subprocess
from functools import partial

import uv
from support import Report, bench, seconds

PYPROJECT = """
[project]
name = "model"
version = "1.0"
dependencies = {requirements!r}

[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
"""
COMMAND = ["python", "-c", "import model; print(model.EDIT)"]


def one_round(requirements, edits):
    """The seconds of an empty job, `uv sync`, a first job, `uv run` and a job after an edit."""
    with bench() as place:
        root = place.work.parent
        # Both get cached bytecode, as after `pip install`, however this copy was installed.
        place.env.update(PYTHONDONTWRITEBYTECODE="", UV_CACHE_DIR=str(root / "jobs-cache"))
        place.env.pop("VIRTUAL_ENV", None)
        alone = place.env | {
            "UV_CACHE_DIR": str(root / "own-cache"),
            "UV_PROJECT_ENVIRONMENT": str(root / "venv"),
        }

        def run_uv(*words):
            subprocess.run(
                [uv.find_uv_bin(), "-q", *words],
                cwd=place.work,
                env=alone,
                check=True,
                stdout=subprocess.DEVNULL,
            )

        def edit(number):
            (place.work / "src/model/__init__.py").write_text(f"EDIT = {number}\n" + "#" * number)

        def job(number):
            assert place.cli("run", "--environment", "auto", "--", *COMMAND) == str(number)

        def empty_job():
            place.cli("run", "--no-workdir", "--", "true")

        (place.work / "src/model").mkdir(parents=True)
        (place.work / "pyproject.toml").write_text(PYPROJECT.format(requirements=requirements))
        edit(0)
        run_uv("lock")
        shutil.rmtree(root / "own-cache")
        empty_job()
        sync_s = seconds(lambda: run_uv("sync"))
        first_s = seconds(lambda: job(0))
        later = []
        for number in range(1, edits + 1):
            edit(number)
            actions = empty_job, partial(run_uv, "run", *COMMAND), partial(job, number)
            later.append([seconds(action) for action in actions])
        empty_s, run_s, second_s = map(statistics.median, zip(*later, strict=True))
        return empty_s, sync_s, first_s, run_s, second_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requirement", action="append", help="default: numpy, pandas and scikit-learn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--edits", type=int, default=7)
    args = parser.parse_args()
    requirements = args.requirement or ["numpy", "pandas", "scikit-learn"]
    rounds = [one_round(requirements, args.edits) for _ in range(args.rounds)]
    empty_s, sync_s, first_s, run_s, second_s = map(statistics.median, zip(*rounds, strict=True))
    report = Report()
    report.figure("an empty job", empty_s, "s")
    report.figure("uv sync", sync_s, "s")
    report.figure("the first job", first_s, "s")
    report.figure("ratio to uv sync and an empty job", first_s / (sync_s + empty_s), "x", at_most=1.3)
    report.figure("uv run", run_s, "s")
    report.figure("a job after an edit", second_s, "s")
    report.figure("ratio to uv run and an empty job", second_s / (run_s + empty_s), "x", at_most=1.5)
    report.finish()


if __name__ == "__main__":
    main()
