"""A Ray cluster of two nodes on loopback. It prints its address, and kills a node when it reads a line."""

import contextlib
import os
import sys

os.environ |= {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_memory_monitor_refresh_ms": "0",
}

import psutil
from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and usage reporting off, this process would ask cloud metadata addresses.
assert callable(Node.start_api_server)
Node.start_api_server = lambda *args, **kwargs: None

node = {
    "node_ip_address": "127.0.0.1",
    "num_cpus": 1,
    "num_gpus": 1,  # only a number to the scheduler
    "resources": {"TPU": 0},  # looking for a TPU can end in a metadata request too
    "include_log_monitor": False,
}
head = node | {"include_dashboard": False, "no_monitor": True}
cluster = Cluster(initialize_head=True, head_node_args=head, enable_token_auth=False)
try:
    second = cluster.add_node(**node)
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        cluster.remove_node(second, allow_graceful=False)
        print("killed", flush=True)
finally:
    cluster.shutdown()
