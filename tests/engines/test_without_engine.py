"""The runner's parts that need no running engine."""

import os
import socket

import pytest

from tests.support import eventually
from tidemill.controller.agents.engine_keys import key_and_certificate
from tidemill.engines import ray_engine, rendezvous
from tidemill.engines.packing import Request, nodes_to_add
from tidemill.engines.ray_demand import RANK_LABEL, read_load
from tidemill.engines.scaling import Load, Range, Scaler
from tidemill.engines.settings import EngineError, Pace, module_folders

PACE = Pace(grow_after_s=5, idle_s=60, backlog_s=30)
BUSY = None


def wanted_over_time(needs):
    scaler = Scaler()
    bounds = Range(1, 8, PACE)
    return [scaler.decide(Load({0: BUSY}, needed), bounds, now).wanted for now, needed in enumerate(needs)]


def test_only_lasting_demand_rents_and_only_its_lasting_end_cancels():
    assert wanted_over_time([0, 9, 9, 9, 0, 9, 9, 0]) == [1] * 8
    assert wanted_over_time([4] * 6 + [0] + [4] * 2) == [1] * 5 + [4] * 4
    assert wanted_over_time([99] * 6 + [0] * 6) == [1] * 5 + [8] * 6 + [1]


@pytest.mark.parametrize(
    ("idle_s", "needed", "bounds", "decision"),
    [
        ({0: 99, 1: 59, 2: BUSY}, 0, (1, 4), (3, [])),
        ({0: 99, 1: 60, 2: BUSY}, 0, (1, 4), (2, [1])),
        ({0: 99, 1: 70, 2: 80}, 0, (2, 4), (2, [2])),
        ({0: 99, 1: 70, 2: 80}, 3, (1, 4), (3, [])),
        ({0: 99}, 0, (1, 4), (1, [])),
        ({0: BUSY}, 0, (3, 4), (3, [])),
        ({0: 99, 1: BUSY}, 0, (0, 4), (2, [])),
        ({0: 99}, 0, (0, 4), (0, [0])),
        ({0: 99, 1: BUSY, 2: 1}, 9, (2, 2), (2, [2])),
        ({0: BUSY, 1: BUSY}, 9, (0, 0), (1, [1])),
    ],
)
def test_who_leaves(idle_s, needed, bounds, decision):
    assert Scaler().decide(Load(idle_s, needed), Range(*bounds, PACE), 0) == decision


@pytest.mark.parametrize(
    ("requests", "free", "added"),
    [
        ([Request({"CPU": 1}, 9)], [], 3),
        ([Request({"CPU": 1}, 9)], [{"CPU": 1}], 2),
        ([Request({"CPU": 0.1}, 40)], [], 1),
        ([Request({"CPU": 1}, 2), Request({"CPU": 3}, 2)], [], 2),
        ([Request({"CPU": 1, "memory": 6}, 3)], [], 3),
        ([Request({"CPU": 5}), Request({"GPU": 1}), Request({}, 7)], [{}], 0),
        ([Request({"CPU": 1}, 10**9)], [], 10),
        ([Request({"CPU": 1}, apart="a")] * 3, [{"CPU": 4}], 2),
    ],
)
def test_nodes_to_add(requests, free, added):
    assert nodes_to_add(requests, free, {"CPU": 4, "memory": 8}, limit=10) == added


def test_rays_demand_counts_groups_and_floors_and_not_what_no_new_node_could_serve():
    messages = pytest.importorskip("ray.core.generated.autoscaler_pb2")

    def needed(**state):
        totals = {"CPU": 2, "node:10.0.0.1": 1, "CPU_group_ab": 1}
        nodes = [
            {"labels": {RANK_LABEL: "0"}, "status": "RUNNING", "total_resources": totals},
            {"labels": {RANK_LABEL: "1"}, "status": "DEAD", "available_resources": {"CPU": 2}},
            {"labels": {RANK_LABEL: "2"}, "status": "IDLE", "idle_duration_ms": 1500},
        ]
        load, _ = read_load(messages.ClusterResourceState(node_states=nodes, **state), max_nodes=9)
        assert load.idle_s == {0: None, 2: 1.5}
        return load.needed

    def four(amounts, **more):
        return [{"request": {"resources_bundle": amounts, **more}, "count": 4}]

    def group(*rules):
        bundles = [{"resources_bundle": {"CPU": 0.5}, "placement_constraints": [{r: {}} for r in rules]}] * 5
        return [{"bundle_selectors": [{"resource_requests": bundles}]}]

    pinned = [{"label_constraints": [{"label_key": "ray.io/node-id"}]}]
    assert needed() == 0
    assert needed(pending_resource_requests=four({"CPU": 1})) == 4
    assert needed(pending_resource_requests=four({"CPU": 1}, label_selectors=pinned)) == 0
    assert needed(pending_resource_requests=four({"node:10.0.0.1": 1}) + four({"CPU_group_ab": 1})) == 0
    assert needed(pending_gang_resource_requests=group()) == 4
    assert needed(pending_gang_resource_requests=group("anti_affinity")) == 7
    assert needed(pending_gang_resource_requests=group("affinity")) == 0
    assert needed(cluster_resource_constraints=[{"resource_requests": four({"CPU": 1.5})}]) == 4


def test_jobs_that_draw_the_same_ports_each_meet_their_own_head(monkeypatch):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    monkeypatch.setattr(rendezvous, "ports_of", lambda token: ports)
    heads = {token: rendezvous.RendezvousServer("127.0.0.1", token) for token in ("one", "two")}
    for token, head in heads.items():
        head.announce(f"address of {token}")
        line = rendezvous.connect_to_head("127.0.0.1", token, 3, timeout_s=30)
        assert line.receive() == f"address of {token}"
        head.tell(3, rendezvous.DRAIN)
        assert line.receive() == rendezvous.DRAIN
        line.send("two\nlines")
        assert eventually(lambda head=head: head.failure, "the failure") == "rank 3: two\nlines"
        line.close()
    with pytest.raises(EngineError, match="did not answer"):
        rendezvous.connect_to_head("127.0.0.1", "three", 1, timeout_s=0.1)
    with pytest.raises(EngineError, match="could not listen"):
        rendezvous.RendezvousServer("127.0.0.1", "three")


def test_workers_import_from_beside_the_script(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").touch()
    monkeypatch.chdir(tmp_path)
    both = [os.path.abspath("src"), os.getcwd()]
    assert module_folders(["python", "-u", "src/a.py"]) == both
    assert module_folders(["/bin/sh", "-c", "python src/a.py > out"]) == both
    assert module_folders(["python", "-m", "src.a", "gone.py"]) == [os.getcwd()]


def test_every_rank_gets_the_same_key_and_other_jobs_another():
    assert key_and_certificate(b"a" * 32) == key_and_certificate(b"a" * 32) != key_and_certificate(b"b" * 32)


@pytest.mark.parametrize("processes", ["/proc", "/none, as on macOS"])
def test_rays_sockets_fit_however_deep_the_home_is(tmp_path, monkeypatch, processes):
    monkeypatch.setattr(ray_engine, "PROCESSES", processes)
    deep = tmp_path / ("deep" * 50)
    deep.mkdir()
    with ray_engine.short_path(str(deep)) as path, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{path}/{'s' * 75}")
    assert os.listdir(deep) == ["s" * 75] and not os.path.lexists(path)
