"""The homes, backups and configs of a release open whole."""

import json
import subprocess
import sys

import pytest

from tests.support.homes import LOCAL_CONFIG
from tests.upgrades.releases import FIRST, FIXTURES, unpack
from tidemill.config.loader import parse_config
from tidemill.config.settings import GIB

FILES = FIXTURES / FIRST


def put_in_place(home, released):
    """As if that release had made the home in this very folder."""
    home.configure(LOCAL_CONFIG)
    home.cli("status", env=released)
    home.cli("down", "--yes", env=released)
    place = json.loads((home.path / "identity.json").read_text())["place"]
    for path in home.path.glob("state.db*"):
        path.unlink()
    unpack(FILES / "home.tar.gz", home.path)
    saved = json.loads((home.path / "identity.json").read_text())
    (home.path / "identity.json").write_text(json.dumps(saved | {"place": place}))


@pytest.mark.parametrize("kind", ["home", "backup"])
def test_history_files_and_unfinished_work_are_all_there(home, released, kind, tmp_path):
    if kind == "home":
        put_in_place(home, released)
    else:
        home.cli("restore", FILES / "backup.tar.gz")
    home.cli("wait", "running", "waiting")

    unpack(FILES / "home.tar.gz", tmp_path)
    assert home.client.status().home_id == json.loads((tmp_path / "identity.json").read_text())["home_id"]
    jobs = {job["id"]: job for job in home.json("jobs", "--all")}
    for then in json.loads((FILES / "jobs.json").read_text()):
        kept = then if then["ended_at"] else {key: then[key] for key in ("name", "command", "submitted_at")}
        assert {key: jobs[then["id"]][key] for key in kept} == kept
    logs = {ref: home.client.job(ref).logs() for ref in ("made", "3.1", "running", "waiting")}
    assert logs == {
        "made": "said\nwarned\n",
        "3.1": "two words\n",
        "running": "attempt 2\n",
        "waiting": "from the snapshot\nmade\nsealed blue\n",
    }
    home.client.job("made").fetch(home.work)
    assert (home.work / "out.txt").read_text() == "made\n"
    assert [
        (each["name"], each["role"]) for each in json.loads(home.cli("token", "list", "--json").stdout)
    ] == [("ada", "admin")]
    next_id = int(home.client.submit("true").id)
    assert next_id == 6 if kind == "home" else next_id > 100_000


def test_a_config_means_what_it_meant(home, released):
    text = (FILES / "config.yaml").read_text()
    config = parse_config(text, "config.yaml")
    cloud = config.pools["cloud"]
    assert (cloud.idle_timeout_s, cloud.max_price, cloud.environment) == (420, 1.5, "none")
    assert (config.pools["here"].memory_bytes, config.queues["urgent"]) == (12 * GIB, ("steady",))
    assert (config.budget.per_user.daily_usd, config.retention_s) == (30, 14 * 86400)

    # A changed hash would retire every machine at the upgrade.
    script = (
        "import sys; from tidemill.config.loader import parse_config\n"
        "print(*(pool.config_hash for pool in parse_config(sys.argv[1], '').pools.values()))"
    )
    then = subprocess.check_output(
        [sys.executable, "-c", script, text], env=home.environ(released), text=True
    )
    assert [pool.config_hash for pool in config.pools.values()] == then.split()
