"""Ray's own autoscalers drive the provider. Only the cluster's reports to them are stood in for."""

from types import SimpleNamespace

import pytest
import yaml
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler.v2.autoscaler import Autoscaler
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.core.generated import autoscaler_pb2 as messages

from tests.support import eventually
from tidemill.integrations.ray import NodeProvider

HEAD_TAGS = {"ray-node-type": "head", "ray-user-node-type": "head", "ray-node-status": "up-to-date"}


@pytest.fixture
def cluster(ray_cloud, ray_up, example, tmp_path):
    """A head, and then a cloud where the first choice is sold out, a reply gets lost and listings lag."""
    example["provider"] |= {"disable_node_updaters": True, "worker_liveness_check": False}
    example["upscaling_speed"] = 100
    config = ray_up()
    head_config = config.pop("head_node") | config["available_node_types"]["head"]["node_config"]
    (head,) = NodeProvider(config["provider"], "example").create_node(head_config, HEAD_TAGS, 1)
    path = tmp_path / "cluster.yaml"
    path.write_text(yaml.safe_dump(config))
    ray_cloud.sell_out("c6a.xlarge")
    ray_cloud.lose_reply("RunInstances")
    ray_cloud.visibility_delay_s = 600

    def workers():
        return [instance for instance in ray_cloud.instances() if instance.id != head]

    return SimpleNamespace(path=str(path), head=ray_cloud.instance(head), workers=workers)


def scale_up(cloud, cluster, update):
    """To seven workers, and no more however often it looks while EC2 lists none of them."""
    eventually(lambda: [update(), len(cluster.workers()) >= 7][1], "seven workers")
    for _ in range(5):
        update()
    assert [(worker.type, worker.market) for worker in cluster.workers()] == [("c6i.xlarge", "spot")] * 7
    cloud.advance(600)


def scale_down(cloud, cluster, update):
    eventually(lambda: [update(), not cluster.workers()][1], "the workers to end")
    assert cloud.instances() == [cluster.head]
    assert len(cloud.launched()) == 8


def test_version_1(ray_cloud, cluster):
    metrics = LoadMetrics()
    gcs = SimpleNamespace(drain_nodes=lambda node_ids, timeout: node_ids)
    autoscaler = StandardAutoscaler(cluster.path, metrics, gcs, max_failures=0, update_interval_s=0)

    def report(instance, cpus, idle_s=0, demand=()):
        resources = {"CPU": cpus}
        metrics.update(instance.private_ip, instance.id.encode(), resources, resources, idle_s, list(demand))

    def update():
        autoscaler.update()
        # Ray lists its nodes before it counts its launches, and misses one that ends between the two.
        eventually(lambda: not autoscaler.pending_launches.value, "the launches to end")

    report(cluster.head, 0, demand=[{"CPU": 4}] * 7)
    scale_up(ray_cloud, cluster, update)
    for instance in ray_cloud.instances():
        report(instance, 4, idle_s=3600)
    scale_down(ray_cloud, cluster, autoscaler.update)


def test_version_2(ray_cloud, cluster):
    state = messages.ClusterResourceState()

    def join(instance, node_type, cpus):
        return state.node_states.add(
            node_id=instance.id.encode().ljust(28),
            instance_id=instance.id,
            ray_node_type_name=node_type,
            status=messages.NodeStatus.IDLE,
            idle_duration_ms=3_600_000,
            total_resources={"CPU": cpus},
            available_resources={"CPU": cpus},
        )

    def drain_node(node_id, **_):
        next(
            node for node in state.node_states if node.node_id.hex() == node_id
        ).status = messages.NodeStatus.DEAD
        return True, ""

    gcs = SimpleNamespace(
        address="127.0.0.1:9",
        drain_node=drain_node,
        get_cluster_resource_state=lambda **_: messages.GetClusterResourceStateReply(
            cluster_resource_state=state
        ).SerializeToString(),
    )
    autoscaler = Autoscaler("session", FileConfigReader(cluster.path), gcs)

    def update():
        assert autoscaler.update_autoscaling_state() is not None

    join(cluster.head, "head", 0).total_resources["node:__internal_head__"] = 1
    state.pending_resource_requests.add(count=7).request.resources_bundle["CPU"] = 4
    scale_up(ray_cloud, cluster, update)
    del state.pending_resource_requests[:]
    for worker in cluster.workers():
        join(worker, "worker", 4)
    scale_down(ray_cloud, cluster, update)
