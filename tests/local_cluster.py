"""A head without CPUs and two workers, in a process of its own. Orders come on its input."""

import json
import socket
import sys
import uuid

from ray.cluster_utils import Cluster


def main():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    small = {"object_store_memory": 200 << 20}
    head = {"num_cpus": 0, "include_dashboard": True, "dashboard_port": port, **small}
    head["dashboard_agent_listen_port"] = 0  # the suite's own Ray may hold the default one
    cluster = Cluster(initialize_head=True, head_node_args=head)

    def add_worker():
        # A folder for each node, or it would unpack a job over another's working folder.
        return cluster.add_node(num_cpus=1, runtime_env_dir_name=uuid.uuid4().hex, **small)

    try:
        workers = [add_worker() for _ in range(2)]
        while True:
            state = {"address": cluster.address, "jobs": f"http://127.0.0.1:{port}"}
            print(
                "STATE", json.dumps(state | {"workers": [w.node_id for w in workers]}), flush=True
            )
            if not (order := sys.stdin.readline().strip()):
                return
            if order == "add":
                workers.append(add_worker())
            else:
                (node,) = (worker for worker in workers if worker.node_id == order)
                workers.remove(node)
                cluster.remove_node(node, allow_graceful=False)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
