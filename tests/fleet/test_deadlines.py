"""Deadlines through the real commands. Nothing boots, so jobs only get machines."""

from tests.fleet.helpers import wait_for


def test_only_a_job_with_slack_waits_for_spot(cloud, rent):
    home = rent(cloud, market="spot-first")
    cloud.sell_out(market="spot")

    def markets():
        return [each.market for each in cloud.launched()]

    home.submit("--cpus", 2, "--deadline", "12h", "--duration", "1h", "true")
    wait_for(home, lambda: "wait for cheap spot" in (home.json("show", 1)["reason"] or ""), "the wait")
    assert "it has at most 10h59m to spare" in home.cli("show", 1).stdout
    assert markets() == []

    said = home.cli("submit", "--cpus", 2, "--deadline", "1h", "--duration", "2h", "true").stderr
    assert "Job 2 cannot meet its deadline" in said
    wait_for(home, lambda: markets() == ["on-demand"], "a machine for the job with no slack")
    assert "it will be at least 1h0" in home.cli("show", 2).stdout

    cloud.restock()
    home.kill_controller()  # the next one tries every zone at once
    wait_for(home, lambda: home.json("nodes") and markets() == ["on-demand", "spot"], "a spot machine")
    home.cli("down", "--yes")
    assert cloud.leftovers() == []


def test_show_says_whether_a_deadline_was_met(home):
    home.cli("run", "--deadline", "1h", "--duration", "1s", "true")
    assert "cannot meet" in home.cli("run", "--deadline", "1ms", "--duration", "1s", "true").stderr
    assert ", met" in home.cli("show", 1).stdout
    assert ", missed by" in home.cli("show", 2).stdout
