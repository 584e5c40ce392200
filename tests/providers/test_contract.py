"""What the controller may count on, from every provider."""

import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from tests.providers import toy
from tests.providers.rig import EC2_POOL, FEW_TYPES, Rig
from tests.simulation.machines.provider_rig import SimulatedRig
from tests.support import eventually
from tidemill.config.loader import parse_config
from tidemill.config.providers import PROVIDERS, definition_of, estimate_offers, pool_as_launched
from tidemill.config.settings import PoolConfig
from tidemill.providers.base import ProviderError, open_provider

UNKNOWN_ID = "i-0123456789abcdef0"


def local_pool(request):
    return {"cpus": 1, "memory": "1GiB", "gpus": 0}


def ec2_pool(request):
    cloud = request.getfixturevalue("cloud")
    cloud.sell_only(*FEW_TYPES)
    cloud.pending_s = cloud.stopping_s = 0
    return EC2_POOL


def ssh_pool(request):
    lab = request.getfixturevalue("lab")
    return lab.pool(lab.add_host("box"))


def toy_pool(request):
    return {"lab": str(request.getfixturevalue("tmp_path")), "hosts": ["ada", "bo", "cy"]}


# For each provider: makes ready whatever stands in for it, and returns a pool's settings.
POOLS = {"local": local_pool, "ec2": ec2_pool, "ssh": ssh_pool, "toy": toy_pool}
INIT_OPTIONS = {"ec2": {"region": "us-east-1"}, "ssh": {"hosts": ["gpu-box"]}}
REGISTERED = [*PROVIDERS, *toy.ENTRY]
registered = pytest.mark.parametrize("make", REGISTERED, indirect=True)
pytestmark = pytest.mark.usefixtures("with_toy")


@pytest.fixture(params=[*REGISTERED, "simulated"])
def make(request, tmp_path):
    if request.param == "simulated":
        return SimulatedRig
    settings = {**POOLS[request.param](request), "provider": request.param}
    return lambda home_id="home1": Rig(tmp_path, settings, home_id)


def test_every_provider_has_a_way_to_run_the_contract():
    assert POOLS.keys() == PROVIDERS.keys()


def alive(rig):
    return {one for one, state in rig.states().items() if state in ("pending", "running")}


def test_offers_are_usable_and_preparing_rents_nothing(make):
    rig = make()
    assert all(
        o.capacity.millicpus > 0 and o.capacity.memory_bytes > 0 and o.hourly_usd >= 0 for o in rig.offers()
    )
    assert rig.prepare()
    assert rig.states() == {}


def test_the_same_parameters_never_launch_twice(make):
    rig = make()
    parameters = rig.prepare(2)
    first = rig.provider.launch(parameters)
    rig.restart()
    ids = {machine.instance_id for machine in first}
    assert {machine.instance_id for machine in rig.provider.launch(parameters)} == alive(rig) == ids
    assert len(ids) == 2
    assert len({machine.launch_id for machine in [*first, *rig.provider.machines()]} - {""}) == 1
    assert all(machine.address and machine.private_address for machine in rig.provider.machines())

    rig.provider.terminate(sorted(ids))
    eventually(lambda: not alive(rig))
    with pytest.raises(ProviderError) as raised:
        rig.provider.launch(parameters)
    assert raised.value.failure.fault == "spent-token"


def test_ending_is_repeatable_and_passes_over_unknown_ids(make):
    rig = make()
    stopped, ended, kept = rig.launch(3)
    assert len(alive(rig)) == 3
    for _ in range(2):
        rig.provider.stop([UNKNOWN_ID, stopped])
        rig.provider.terminate([UNKNOWN_ID, ended])
    rig.provider.terminate([])
    eventually(lambda: rig.states([ended])[ended] == "terminated")
    assert alive(rig) == {kept}


@registered
def test_another_homes_machines_are_never_touched(make):
    rig, other = make(), make("other")
    theirs = other.launch()
    rig.provider.stop(theirs)
    rig.provider.terminate(theirs)
    assert rig.provider.clean_up() == []
    assert rig.states() == {}
    assert alive(other) == set(theirs)


@registered
def test_a_machine_can_be_reached_and_cleaned_up_after(make):
    rig = make()
    (instance_id,) = rig.launch()
    stored = pool_as_launched("pool", json.loads(json.dumps(rig.pool.stored_settings())))
    assert stored.stored_settings() == rig.pool.stored_settings()
    rig.provider.refresh_access([stored])
    access = rig.provider.access(stored, instance_id)
    assert Path(access.local_directory or access.ssh_key or access.host.login.config_file).exists()
    assert rig.provider.console(instance_id).host_keys == []
    assert rig.provider.registry_login("python:3.12") == ""
    assert instance_id in " ".join(rig.provider.clean_up())
    rig.provider.terminate([instance_id])
    assert rig.provider.clean_up() == rig.provider.clean_up() == []


@registered
def test_it_stops_machines_if_and_only_if_it_says_so(make):
    rig = make()
    (instance_id,) = ids = rig.launch()
    rig.provider.stop(ids)
    can_stop = rig.pool.capabilities.can_stop
    eventually(lambda: rig.states(ids)[instance_id] == ("stopped" if can_stop else "terminated"))
    rig.provider.start(ids)
    assert alive(rig) == ({instance_id} if can_stop else set())


@registered
def test_its_offers_and_its_estimates_agree_with_its_capabilities(make):
    rig = make()
    capabilities, offers, estimates = (
        rig.pool.capabilities,
        rig.offers(),
        estimate_offers(rig.config, rig.pool),
    )
    assert {offer.hourly_usd > 0 for offer in [*offers, *estimates]} == {capabilities.costs_money}
    assert {offer.instance_type for offer in estimates} == {offer.instance_type for offer in offers}
    assert {offer.arch for offer in offers} <= set(rig.pool.archs)
    # A lease powers the machine off, which must never happen to one that others use.
    assert capabilities.owns_machines or not capabilities.has_lease


@registered
def test_its_machines_are_found_again_from_the_stored_site_alone(make):
    rig = make()
    ids = rig.launch()
    stored = json.loads(json.dumps(rig.pool.site.to_json()))
    site = definition_of(stored["provider"]).site_type.from_json(stored)
    assert site == rig.pool.site
    assert [machine.instance_id for machine in open_provider(site, rig.owner).machines()] == ids


@registered
def test_its_checks_pass_and_rent_nothing(make):
    rig = make()
    checks = rig.provider.checks(rig.config, rig.pool)
    statuses = {finding.status for finding in checks.run()}
    assert "ok" in statuses
    assert "error" not in statuses
    assert checks.offers
    assert rig.states() == {}


@pytest.mark.parametrize("name", REGISTERED)
def test_its_keys_are_its_pools_fields_and_its_first_config_loads(name):
    definition = definition_of(name)
    keyed = {key.target for key in (*definition.keys, *definition.private_keys)}
    pool_type = definition.pool_type
    assert keyed == {each.name for each in fields(pool_type)} - {each.name for each in fields(PoolConfig)}
    assert {*pool_type.machine_fields, *pool_type.stored_fields} <= keyed
    (pool,) = parse_config(definition.first_config(INIT_OPTIONS.get(name, {}))).pools.values()
    assert (type(pool), pool.provider) == (pool_type, name)


@pytest.mark.parametrize("name", PROVIDERS)
def test_reading_its_settings_imports_no_provider_and_no_other_definition(name):
    script = (
        "import sys; from tidemill.config.loader import parse_config\n"
        "parse_config(sys.argv[1]); print(*sys.modules)"
    )
    text = definition_of(name).first_config(INIT_OPTIONS.get(name, {}))
    modules = subprocess.check_output([sys.executable, "-c", script, text], text=True).split()
    loaded = [each for each in modules if each.endswith((".definition", ".provider", "botocore"))]
    assert loaded == [f"{PROVIDERS[name]}.definition"]
