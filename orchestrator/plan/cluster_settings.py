"""The `cluster` section. The relay reads it too, so it imports nothing of Hydra."""

import os
from dataclasses import dataclass

from orchestrator.errors import UsageError
from orchestrator.plan.fields import Fields

CLUSTER_FIELDS = ("address", "cpus", "gpus", "memory", "dashboard", "autoscale")


@dataclass(frozen=True)
class ClusterSettings:
    address: str | None
    """None for an embedded Ray."""
    cpus: int | None
    gpus: int | None
    memory: int | None
    dashboard: bool
    autoscale: bool | None
    """None to ask the cluster."""


def read_cluster(section: object) -> ClusterSettings:
    fields = Fields("cluster", section, CLUSTER_FIELDS)
    address = fields.text("address") or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise UsageError(
            f"cluster.address: {address} is not a head node's HOST:PORT (6379 by default). The driver must see the "
            "cluster's files, so run it on a node, or through `ray job submit`."
        )
    return ClusterSettings(
        address=None if address == "local" else address,
        cpus=fields.count("cpus", least=1),
        gpus=fields.count("gpus"),
        memory=fields.size("memory"),
        dashboard=fields.flag("dashboard", True),
        autoscale=None if fields.values.get("autoscale", "auto") == "auto" else fields.flag("autoscale", False),
    )
