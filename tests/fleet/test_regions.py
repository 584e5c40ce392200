"""One pool over two regions, through the real commands."""

import json

import pytest

from tests.fleet.helpers import ended, start_gated_job, wait_for
from tidemill.model.errors import InputError

EAST, WEST, NOT_ENABLED = "us-east-1", "us-west-2", "af-south-1"


@pytest.fixture
def rent_in(home):
    def configure(cloud, regions, **settings):
        cloud.sell_only("c6a.large")
        pool = {"provider": "ec2", "regions": regions, "instance_types": "c6a.large", "max_nodes": 3}
        home.configure({"pools": {"cloud": pool | settings}})
        return home

    return configure


def test_each_region_has_its_own_prices_images_and_quota_and_down_needs_no_store(cloud, rent_in):
    cloud.set_price_factor(WEST, 0.5)
    cloud.set_quota(4, region=WEST)
    images = {region: cloud.add_image(f"lab in {region}", region).id_in(region) for region in (EAST, WEST)}
    home = rent_in(cloud, {region: {"image": image} for region, image in images.items()})

    home.submit("--cpus", 2, "--array", 5, "true")

    wait_for(home, lambda: len(cloud.instances("running")) == 3, "the machines")
    assert [(each.region, each.request["ImageId"]) for each in cloud.launched()] == [
        *[(WEST, images[WEST])] * 2,
        (EAST, images[EAST]),
    ]
    wait_for(home, lambda: all(node.instance_id for node in home.client.nodes()), "the launches' answers")
    assert {node["instance_id"]: (node["region"], node["hourly_usd"]) for node in home.json("nodes")} == {
        each.id: (each.region, pytest.approx(each.hourly_usd)) for each in cloud.launched()
    }
    assert home.json("cost", "--by", "region")["idle_groups"].keys() == {EAST, WEST}

    home.kill_controller()
    for path in home.path.glob("state.db*"):
        path.unlink()
    rent_in(cloud, [EAST])
    refusal = cloud.fail("*", "UnauthorizedOperation", times=None, region=WEST)
    assert f"unconfirmed: ec2:{WEST}" in home.cli("down", "--yes", code=1).stderr
    assert {each.region for each in cloud.instances()} == {WEST}
    refusal.clear()
    home.cli("down", "--yes")
    assert cloud.leftovers() == []


def test_a_region_that_is_not_enabled_is_named_and_stops_no_other(cloud, rent_in):
    words = f"{NOT_ENABLED} is not enabled for this account.*enable-region --region-name {NOT_ENABLED}"
    home = rent_in(cloud, [NOT_ENABLED])
    with pytest.raises(InputError, match=words):
        home.client.submit(["true"])

    rent_in(cloud, [NOT_ENABLED, WEST])
    findings = json.loads(home.cli("doctor", "--json", code=1).stdout)["findings"]
    (error,) = [each for each in findings if each["status"] == "error"]
    assert (error["region"], error["check"]) == (NOT_ENABLED, "region")
    assert {"offers", "quota", "image"} < {each["check"] for each in findings if each["region"] == WEST}

    home.client.submit(["true"])
    wait_for(home, lambda: cloud.instances("running", region=WEST), "a machine")
    assert error["message"] in home.client.status().pools[0].problem
    home.cli("down", "--yes")
    assert cloud.leftovers() == []


def test_a_region_that_lacks_the_pools_key_pair_is_left_out(cloud, rent_in):
    cloud.client(region=WEST).create_key_pair(KeyName="team")
    home = rent_in(cloud, [EAST, WEST], key_name="team")

    home.client.submit(["true"])

    wait_for(home, lambda: cloud.instances("running", region=WEST), "a machine")
    assert "key_name and region" in home.client.status().pools[0].problem
    home.cli("down", "--yes")
    assert cloud.leftovers() == ["key pair team"]


# It saves only when it is told to stop, so the next attempt's line shows that the last state arrived.
COUNTING_JOB = """
state="$TIDEMILL_CHECKPOINT/step"
if [ -e "$state" ]; then echo "resumed at $(cat "$state")"; exit; fi
save() { head -c 8M /dev/urandom >"$TIDEMILL_CHECKPOINT/weights"; echo $step | tee "$state"; exit 143; }
trap save TERM
step=0; echo before
while :; do step=$((step + 1)); sleep 0.1; done
"""


def test_a_reclaimed_job_goes_on_in_the_other_region(booting_cloud, rent_in):
    cloud, home = booting_cloud, rent_in(booting_cloud, [EAST, WEST], market="spot", idle_timeout="1h")
    cloud.set_price_factor(WEST, 1.5)
    job, first = start_gated_job(home, cloud, COUNTING_JOB, resumable=True)

    cloud.sell_out(zone=f"{EAST}*")
    cloud.reclaim(first.id, notice_s=120)

    view = ended(home, job)
    assert (view.state, [each.outcome for each in view.history]) == ("succeeded", ["interrupted", "exited"])
    assert [each.region for each in cloud.launched()] == [EAST, WEST]
    (saved,) = filter(str.isdigit, job.logs(attempt=1).split())
    assert int(saved) > 0 and job.logs() == f"resumed at {saved}\n"
    cost = home.client.cost(by="region")
    assert cost.transfer_usd == pytest.approx(0.02 * 8 / 1024, rel=0.001)
    assert cost.groups.keys() == {EAST, WEST}

    home.cli("down", "--yes")
    assert cloud.leftovers() == []
