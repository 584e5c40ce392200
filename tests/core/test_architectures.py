"""A job whose packages exist for one processor architecture alone."""

from dataclasses import replace

import pytest

from tests.simulation.harness import Simulation, job, offers_of


@pytest.mark.parametrize("shape", [{}, {"nodes": 2}, {"exclusive": True}])
def test_a_cheaper_type_of_another_architecture_is_neither_rented_nor_reused(shape):
    sim = Simulation()
    offers = [
        replace(each, arch="arm64") if each.instance_type == "c.small" else each for each in offers_of()
    ]
    sim.controller.offers = {"pool": offers}
    sim.submit(job(600))
    sim.until_running(within_s=600)
    assert [each.offer.arch for each in sim.cloud.instances.values()] == ["arm64"]
    sim.submit(job(archs=("x86_64",), **shape))
    assert sim.finish() == {"succeeded": 2}
    archs = [each.offer.arch for each in sim.cloud.instances.values()]
    assert archs == ["arm64"] + ["x86_64"] * shape.get("nodes", 1)
