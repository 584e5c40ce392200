import pytest

from tidemill.config.jobs.parsing import parse_options
from tidemill.integrations.snakemake.needs import job_options
from tidemill.model.errors import InputError
from tidemill.model.resources import MIB, Resources


def spec_of(threads=1, states_disk=True, **resources):
    return parse_options(["true"], job_options(threads, resources, states_disk=states_disk)).spec


def test_resources_become_needs():
    spec = spec_of(8, mem_mb=4000, disk_mb=50_000, runtime=90, gpu=2, gpu_model="L4", tidemill_pool="big")
    assert spec.need == Resources(8000, 4 * 10**9, 2000, 50 * 10**9, "L4")
    assert (spec.timeout_s, spec.pool) == (5400, "big")


def test_snakemake_has_room_for_itself_and_its_guess_at_the_disk_is_left_out():
    assert spec_of(0, states_disk=False, mem_mb=5, disk_mb=50_000, gpu=0).need == Resources(1000, 512 * MIB)


@pytest.mark.parametrize("name", ["tidemill_pol", "mem_mb"])
def test_a_wrong_resource_is_named(name):
    with pytest.raises(InputError, match=f"resource {name}"):
        spec_of(**{name: "lots"})
