import json

import pytest

from tests.orchestrator.loopback_cluster import LoopbackCluster, free_port

pytestmark = pytest.mark.slow

COMMAND_LISTS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
HEAD_ID = "fff" + "f" * 48 + "00000"


def test_the_autoscaler_sees_the_demand_and_adds_all_the_nodes_of_a_stage(project):
    """Ray's real autoscaler, with the provider of its own tests, which starts nodes on this machine."""
    port = free_port()
    config = {
        "cluster_name": "growing",
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": HEAD_ID,
            "gcs_address": f"127.0.0.1:{port}",
        },
        "max_workers": 2,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "gpu": {
                "resources": {"CPU": 1, "GPU": 2, "object_store_memory": 10**8},
                "node_config": {},
                "max_workers": 2,
            },
        },
        "auth": {},
        "idle_timeout_minutes": 5,
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_commands": [] for kind in COMMAND_LISTS},
    }
    head_id = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD_ID)
    cluster = LoopbackCluster(
        {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", **head_id}
    )
    try:
        path = project.write("autoscaling.json", json.dumps(config))
        cluster.add_node("head", num_cpus=1, gcs_server_port=port, autoscaling_config=str(path))
        project.env |= cluster.client_env | {"RAY_ADDRESS": cluster.address}
        project.sweep("stages: {a: {cmd: [bash, -c, ran $CUDA_VISIBLE_DEVICES], resources: {gpus: 2}}}")
        assert "the most on any node is 2 GPUs" in project.run("+sweep=s", "stages.a.resources.gpus=8", code=2)
        assert "waits for the autoscaler" in project.run("+sweep=s")
        assert project.ran() == ["0,1"]
        # Both parts would fit on the node that is up now.
        project.sweep("stages: {b: {cmd: [bash, -c, ran part $NODE_RANK], resources: {cpus: 0.5, gpus: 1, nodes: 2}}}")
        assert "waits for the autoscaler to add 2 nodes" in project.run("+sweep=s")
        assert project.ran() == ["0,1", "part 0", "part 1"]
    finally:
        cluster.close()
