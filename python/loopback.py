"""A Ray cluster on this machine that talks to nothing else, for the tests and the benchmark."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

# Ray reads these as it is imported. The second makes it use the loopback address, where it would
# otherwise look for the route to a public one.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@contextmanager
def ray_cluster(nodes: int, cpus_each: int, store_bytes: int = 200 << 20) -> Iterator[Any]:
    """Starts the nodes, and connects this process to the first."""
    import ray
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    node = {
        "node_ip_address": "127.0.0.1",
        "num_cpus": cpus_each,
        "object_store_memory": store_bytes,
        "include_dashboard": False,
    }
    cluster = Cluster()
    try:
        # Even with the dashboard and usage stats off, this server asks the cloud metadata
        # addresses where it runs, and reports that usage stats are off.
        with mock.patch.object(Node, "start_api_server"):
            for _ in range(nodes):
                cluster.add_node(**node)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
