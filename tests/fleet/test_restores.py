"""A restored, cloned or upgraded home meets a fleet that went on without it."""

import json
import shutil

from tests.fleet.helpers import (
    GATED_JOB,
    assert_all_returned,
    assert_ran_once,
    ended,
    open_gate,
    start_gated_job,
    wait_for,
)
from tests.support import eventually
from tests.support.homes import is_alive
from tests.upgrades.releases import FIRST, unpack_release
from tidemill.controller.home.location import location_of


def lose_and_restore(home, archive):
    home.kill_controller()
    shutil.rmtree(home.path)
    home.cli("restore", archive)


def test_jobs_that_ran_after_the_backup_run_again_on_the_same_node(booting_cloud, rent, tmp_path):
    cloud, home = booting_cloud, rent(booting_cloud, max_nodes=1, idle_timeout="10m")
    first, instance = start_gated_job(home, cloud, cpus=2)
    queued = home.client.submit("echo queued", cpus=2)
    home.cli("backup", tmp_path / "saved.tar")
    open_gate(cloud, instance)
    ended(home, queued)

    lose_and_restore(home, tmp_path / "saved.tar")
    assert [ended(home, job).state for job in (first, queued)] == ["succeeded", "succeeded"]
    assert (first.logs(), queued.logs()) == ("before\nafter\n", "queued\n")
    assert cloud.launched() == [instance]


def test_a_machine_from_after_the_backup_is_gone_before_its_job_runs_again(booting_cloud, rent, tmp_path):
    cloud, home = booting_cloud, rent(booting_cloud, max_nodes=1)
    cloud.sell_out()
    job = home.client.submit(GATED_JOB)
    home.cli("backup", tmp_path / "saved.tar")
    cloud.restock()
    home.cli("controller", "restart")  # which forgets what was sold out
    wait_for(home, job.logs, "the job's start")
    (forgotten,) = cloud.instances("running")

    lose_and_restore(home, tmp_path / "saved.tar")
    wait_for(home, job.logs, "the job's second start")
    (instance,) = cloud.instances()
    assert (instance is not forgotten, cloud.peak_live) == (True, 1)
    open_gate(cloud, instance)
    assert_ran_once(home, job)
    assert_all_returned(home, cloud)


def test_a_clone_that_nothing_tells_apart_gives_way_to_the_original(booting_cloud, rent, make_home):
    cloud, home = booting_cloud, rent(booting_cloud, lease="8s")  # for frequent pings
    job, instance = start_gated_job(home, cloud)
    clone = make_home()
    shutil.copytree(home.path, clone.path, ignore=shutil.ignore_patterns("*.sock"))
    saved = json.loads((clone.path / "identity.json").read_text())
    (clone.path / "identity.json").write_text(json.dumps(saved | {"place": location_of(clone.path)}))

    pid = clone.client.status().pid
    eventually(lambda: not is_alive(pid), "the clone to stand down", timeout_s=90)
    assert clone.client.status().home_id != home.client.status().home_id
    assert clone.client.down().terminated == []
    open_gate(cloud, instance)
    assert_ran_once(home, job)
    assert cloud.launched() == [instance]


def test_a_rented_node_of_the_first_release_finishes_its_job(booting_cloud, rent, tmp_path):
    cloud, home = booting_cloud, rent(booting_cloud)
    released = unpack_release(FIRST, tmp_path)
    job_id = home.submit(GATED_JOB, env=released)
    eventually(
        lambda: home.cli("logs", job_id, env=released).stdout, "its start", timeout_s=120, interval_s=2
    )
    (instance,) = cloud.instances("running")

    assert "Replaced" in home.cli("status").stderr
    open_gate(cloud, instance)
    assert_ran_once(home, home.client.job(job_id))
    assert_all_returned(home, cloud)
    assert cloud.launched() == [instance]
