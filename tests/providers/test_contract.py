"""What the controller may count on, from every provider."""

import pytest

from tests.providers.rig import EC2_POOL, FEW_TYPES, Rig
from tests.simulation.machines.provider_rig import SimulatedRig
from tests.support import eventually
from tidemill.providers.base import ProviderError

REAL = ["local", "ec2"]
UNKNOWN_ID = "i-0123456789abcdef0"


@pytest.fixture(params=[*REAL, "simulated"])
def make(request, tmp_path):
    if request.param == "simulated":
        return SimulatedRig
    settings = {"provider": "local", "cpus": 1, "memory": "1GiB", "gpus": 0}
    if request.param == "ec2":
        cloud = request.getfixturevalue("cloud")
        cloud.sell_only(*FEW_TYPES)
        cloud.pending_s = cloud.stopping_s = 0
        settings = EC2_POOL
    return lambda home_id="home1": Rig(tmp_path, settings, home_id)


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


@pytest.mark.parametrize("make", REAL, indirect=True)
def test_another_homes_machines_are_never_touched(make):
    rig, other = make(), make("other")
    theirs = other.launch()
    rig.provider.stop(theirs)
    rig.provider.terminate(theirs)
    assert rig.provider.clean_up() == []
    assert rig.states() == {}
    assert alive(other) == set(theirs)


@pytest.mark.parametrize("make", REAL, indirect=True)
def test_a_machine_can_be_reached_and_cleaned_up_after(make):
    rig = make()
    (instance_id,) = rig.launch()
    rig.provider.refresh_access([rig.pool])
    access = rig.provider.access(rig.pool, instance_id)
    assert (access.local_directory or access.ssh_key).exists()
    assert rig.provider.console(instance_id).host_keys == []
    rig.provider.terminate([instance_id])
    assert rig.provider.clean_up() == rig.provider.clean_up() == []
