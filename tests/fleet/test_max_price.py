"""A pool's max_price, while the spot price moves. Nothing boots, so the job only waits for a machine."""

from tests.fleet.helpers import wait_for


def test_a_machine_ends_when_its_price_passes_max_price_and_a_cheaper_type_takes_over(cloud, rent):
    home = rent(cloud, market="spot", max_price=0.1, instance_types=["c6a.large", "m6a.large"])
    cloud.set_spot_price("c6a.large", 0.03)
    cloud.set_spot_price("m6a.large", 0.09)
    job = home.client.submit(["sleep", "1"])
    (first,) = wait_for(home, lambda: cloud.instances("running"), "a machine")
    assert (first.type, first.max_price) == ("c6a.large", 0.1)

    cloud.set_spot_price("c6a.large", 0.11)
    cloud.advance(121)
    (second,) = wait_for(home, lambda: cloud.launched()[1:], "another machine")
    assert first.reason[0] == "Server.SpotInstanceTermination"
    assert (second.type, second.max_price) == ("m6a.large", 0.1)

    cloud.set_spot_price("m6a.large", 0.11)
    cloud.advance(121)
    wait_for(home, lambda: "max_price" in job.info().reason, "the job to name the cause")
    assert job.info().state == "queued" and len(cloud.launched()) == 2
