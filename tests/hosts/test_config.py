"""An ssh pool's settings, `init ssh`, and the offer that follows from an entry and its host."""

import json
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from tidemill.cli.commands.setup import init
from tidemill.config.home import Home
from tidemill.config.loader import load_config, parse_config
from tidemill.config.providers import estimate_offers
from tidemill.model.errors import InputError
from tidemill.model.resources import GIB, Resources
from tidemill.providers.ssh.facts import FactsCache, HostFacts, gpu_numbers, offer_of

FACTS = HostFacts(
    system="Linux",
    arch="aarch64",
    python="3.9.2",
    cpus=32,
    memory_bytes=126 * GIB,
    disk_bytes=900 * GIB,
    free_disk_bytes=100 * GIB,
    directory="/home/ada",
    gpus=["Tesla T4, 15360", *["NVIDIA A100-SXM4-40GB, 40960"] * 3],
    visible_gpus=[0, 1, 2, 3],
    gpu_problem="",
    address="10.0.0.5",
    boot_id="",
    container_engine="",
    may_run_programs=True,
    write_problem="",
)


def pool_of(settings, source="config.yaml"):
    return parse_config(f"pools:\n  lab: {{provider: ssh, {settings}}}", source).pools["lab"]


def host_of(entry):
    return pool_of(f"hosts: [{entry}]").hosts[0]


@pytest.mark.parametrize(
    ("typed", "arguments"),
    [
        ("gpu-box", "gpu-box"),
        ("me@10.0.0.5:2222", "-p 2222 me@10.0.0.5"),
        ("ssh://me@box.example.org:22/", "-p 22 me@box.example.org"),
        ("first.last@example.org@box", "first.last@example.org@box"),
        ("'[fd00::5]:2222'", "-p 2222 fd00::5"),
        ("'me@fd00::5'", "me@fd00::5"),
        ("007", "007"),
        ("no", "no"),
        ("10:22", "-p 22 10"),
        ("{host: ' dgx '}", "dgx"),
    ],
)
def test_a_host_is_passed_to_ssh_as_it_was_meant(typed, arguments):
    pool = pool_of(f"hosts: [{typed}]")
    assert pool.login(pool.hosts[0]).arguments == arguments.split()


@pytest.mark.parametrize("hosts", ["[a, b]", "'a, b'", "[a, {host: b}, a]"])
def test_the_hosts_set_the_size_of_the_pool_and_are_no_part_of_its_nodes(hosts):
    pool = pool_of(f"hosts: {hosts}")
    assert ([host.name for host in pool.hosts], pool.max_nodes, pool.environment) == (["a", "b"], 2, "auto")
    assert (
        pool.config_hash == pool_of("hosts: c").config_hash != pool_of("hosts: c, directory: d").config_hash
    )
    assert [host.name for host in pool_of(f"hosts: {hosts}, max_nodes: 1").hosts_in_use] == ["a"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("directory: x", "'hosts' is missing"),
        ("hosts: []", "there is no host"),
        ("hosts: [-oProxyCommand=x]", "expected a host"),
        ("hosts: ['a b']", "other options go in your ssh config"),
        ("hosts: ['a;b']", "expected a host"),
        ("hosts: ['$(a)@b']", "expected a host"),
        ("hosts: ['box:ssh']", "expected a host"),
        ("hosts: ['box:70000']", "not from 1 to 65535"),
        ("hosts: [a, {host: a, cpus: 2}]", "'a' is listed twice"),
        ("hosts: [{cpus: 2}]", "'host' is missing"),
        ("hosts: [{host: a, gpu: 2}]", "unknown key. Did you mean 'gpus'"),
        ("hosts: [{host: a, gpus: [-1]}]", r"hosts\[0\].gpus\[0\]: expected a whole number"),
        ("hosts: [{host: a, gpus: '2,3'}]", r"Write them as a list: \[2, 3\]"),
        ("hosts: [{host: a, memory: 64}]", "has no unit"),
        ("hosts: [{host: a, gpus: [], gpu_model: T4}]", "the host has no GPUs"),
        ("hosts: a, cpus: 4", "A host's own sizes go in its entry"),
        ("hosts: a, directory: /scratch/$USER", "variables .* are not filled in"),
        ("hosts: a, ssh_config: nowhere", "there is no file .*/nowhere"),
        ("hosts: a}\n  more: {base: lab", "would give out the same hosts twice"),
    ],
)
def test_a_mistake_is_named_with_its_line(settings, message):
    with pytest.raises(InputError, match=rf"config.yaml.*\d.*{message}"):
        pool_of(settings)


def test_an_ssh_config_is_found_from_the_configs_folder(tmp_path):
    (tmp_path / "ssh_config").touch()
    pool = pool_of("hosts: a, ssh_config: ./ssh_config", tmp_path / "config.yaml")
    assert pool.login(pool.hosts[0]).arguments == ["-F", str(tmp_path / "ssh_config"), "a"]


def test_init_writes_a_pool_once_and_then_shows_what_to_add():
    def run(*words):
        return CliRunner().invoke(init, words).exception

    assert "Name the machines" in str(run("ssh"))
    assert "expected a host" in str(run("ssh", "gpu box"))
    assert str(run("ssh", "a", "--region", "us-east-1")) == "--region is for `tidemill init ec2`."
    assert str(run("ec2", "a")) == "HOST is for `tidemill init ssh`."
    assert run("ssh", "gpu-box", "me@[fd00::5]:2222", "null") is None
    (pool,) = load_config(Home.from_env()).pools.values()
    assert [host.name for host in pool.hosts] == ["gpu-box", "me@[fd00::5]:2222", "null"]
    assert re.search(r'(?s)exists already.*provider: ssh.*- "other"', str(run("ssh", "other")))


@pytest.mark.parametrize(
    ("entry", "capacity", "gpus"),
    [
        ("a", Resources(32_000, 126 * GIB, 4000, 900 * GIB, "", 16 * GIB), (0, 1, 2, 3)),
        (
            "{host: a, gpus: [2, 3], cpus: 16, memory: 64GiB, scratch: 1GiB}",
            Resources(16_000, 64 * GIB, 2000, GIB, "A100", 40 * GIB),
            (2, 3),
        ),
        ("{host: a, gpus: 1}", Resources(32_000, 126 * GIB, 1000, 900 * GIB, "T4", 16 * GIB), (0,)),
        ("{host: a, gpus: []}", Resources(32_000, 126 * GIB, 0, 900 * GIB), ()),
    ],
)
def test_a_host_offers_what_it_has_unless_its_entry_says_less(entry, capacity, gpus):
    offer = offer_of(host_of(entry), FACTS)
    assert (offer.capacity, offer.arch, offer.problem) == (capacity, "arm64", "")
    assert gpu_numbers(host_of(entry), FACTS) == gpus


def test_only_a_real_change_replaces_a_hosts_node():
    def hash_of(entry="{host: a, gpus: [1, 2]}", **changes):
        return offer_of(host_of(entry), replace(FACTS, **changes)).host_hash

    assert hash_of() == hash_of(memory_bytes=FACTS.memory_bytes - 4096, disk_bytes=GIB, address="10.0.0.6")
    assert (
        len({hash_of(), hash_of("{host: a, gpus: [2, 3]}"), hash_of(cpus=16), hash_of(memory_bytes=GIB)}) == 4
    )


def test_estimates_ask_no_host():
    hosts = ["known", {"host": "planned", "cpus": 8, "memory": "32GiB", "gpus": 2, "gpu_model": "l4"}]
    config = parse_config(json.dumps({"pools": {"lab": {"provider": "ssh", "hosts": hosts}}}))
    pool = config.pools["lab"]
    FactsCache(Home.from_env().path).write(pool.login(pool.hosts[0]), FACTS)
    known, planned = estimate_offers(config, pool)
    assert known == offer_of(pool.hosts[0], FACTS)
    assert planned.capacity[:3] == (8000, 32 * GIB, 2000)
    assert planned.capacity.gpu_model == "L4"
