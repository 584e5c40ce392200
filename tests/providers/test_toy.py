"""A provider that the product has never heard of works from its one registry entry."""

import json
import os
from pathlib import Path

import pytest

from tests.providers import toy
from tidemill.config.config_file import config_schema
from tidemill.config.loader import parse_config
from tidemill.model.errors import InputError

pytestmark = pytest.mark.usefixtures("with_toy")


@pytest.fixture
def toy_home(make_home):
    """Makes homes whose commands and controllers know the toy."""
    path = os.pathsep.join([str(Path(toy.__file__).with_name("startup")), os.environ["PYTHONPATH"]])

    def make(lab=None):
        home = make_home(env={"PYTHONPATH": path})
        home.lab = lab or home.path / "lab"
        pool = {"provider": "toy", "lab": str(home.lab), "hosts": ["ada", "bo"], "cpus": 2}
        home.configure({"pools": {"lab": pool}})
        home.lab.mkdir(exist_ok=True)
        return home

    return make


def hosts_in_use(home):
    return sorted(path.name.split("-")[0] for path in home.lab.glob("*/*-*") if path.is_dir())


def test_its_keys_are_read_and_are_in_the_schema():
    pool = parse_config("pools: {a: {provider: toy, lab: /x, hosts: 'ada, bo', idle_timeout: 1m}}").pools["a"]
    assert (pool.hosts, pool.max_nodes, pool.idle_timeout_s) == (("ada", "bo"), 2, 60)
    forms = config_schema()["properties"]["pools"]["additionalProperties"]["anyOf"]
    (own,) = [form["properties"] for form in forms if "lab" in form["properties"]]
    assert (own["provider"]["enum"], own["cpus"]["maximum"], "region" in own) == (["toy"], 4, False)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("provider: toy, lab: /x, hots: ada", "Did you mean 'hosts'"),
        ("provider: toy", "'lab' is missing"),
        ("provider: toy, lab: /x, cpus: 8", "a.cpus: expected a whole number from 1 to 4"),
        ("provider: toy, lab: /x, Max-Nodes: 2", "a.Max-Nodes: the pool has fewer hosts"),
        ("provider: toy, lab: /x, region: us-east-1", "for ec2 pools, and this pool is toy"),
        ("provider: local, hosts: ada", "for ssh or toy pools, and this pool is local"),
        ("provider: ec2, cpus: 2", "for local or toy pools"),
        ("provider: tyo", "Choose from: local, ec2, ssh, toy"),
        ("lab: /x", "or 'provider: toy'"),
    ],
)
def test_its_mistakes_are_explained_like_any_others(settings, cause):
    with pytest.raises(InputError, match=f"line 1: pools.*{cause}"):
        parse_config(f"pools: {{a: {{{settings}}}}}")


def test_a_pool_inherits_a_key_that_it_must_have():
    pools = parse_config("pools: {a: {provider: toy, lab: /x}, b: {base: a, cpus: 3}}").pools
    assert (pools["b"].lab, pools["b"].cpus, pools["b"].site) == ("/x", 3, pools["a"].site)


def test_jobs_run_on_it_and_down_clears_it_with_no_config(toy_home):
    home = toy_home()
    home.write("in.txt", "sent")
    done = home.cli("run", "cat in.txt | tee out.txt; echo ${FROM_THE_SHELL-}", env={"FROM_THE_SHELL": "!"})
    assert (done.stdout, (home.work / "out.txt").read_text()) == ("sent\n", "sent")

    home.cli("run", "--nodes", "2", "true")
    assert hosts_in_use(home) == ["ada", "bo"]  # both ranks would fit on one
    assert "max_nodes is 2" in home.cli("run", "--nodes", "3", "true", code=None).stderr

    home.cli("controller", "stop")
    (home.path / "config.yaml").unlink()
    report = home.json("down", "--yes")
    assert (len(report["terminated"]), report["unconfirmed"], hosts_in_use(home)) == (2, [], [])


def test_another_home_can_clean_up_after_a_lost_one(cloud, toy_home):
    lost = toy_home()
    lost.cli("run", "true")
    lost.cli("controller", "stop")
    home_id = json.loads((lost.path / "identity.json").read_text())["home_id"]
    assert hosts_in_use(lost) == ["ada"]
    # EC2 is always searched too, which is what the test cloud is here for.
    toy_home(lost.lab).cli("down", "--yes", "--home-id", home_id, "--region", "us-east-1")
    assert hosts_in_use(lost) == []


def test_doctor_tries_a_pool_with_what_it_inherits(toy_home):
    home = toy_home()
    base = {"provider": "toy", "lab": str(home.lab), "hosts": ["ada", "bo"], "min_nodes": 2}
    home.configure({"pools": {"lab": base, "large": {"base": "lab", "cpus": 4}}})
    findings = home.json("doctor", "--launch", "--pool", "large")["findings"]
    assert [each["status"] for each in findings] == ["ok"] * 3


def test_doctor_checks_it_and_tries_it(toy_home):
    home = toy_home()
    findings = home.json("doctor", "--launch")["findings"]
    assert [(each["check"], each["status"]) for each in findings] == [
        ("offers", "ok"),
        ("launch", "ok"),
        ("clean-up", "ok"),
    ]
    home.lab.rename(home.path / "moved")
    assert "Make that folder" in home.cli("doctor", code=1).stdout
