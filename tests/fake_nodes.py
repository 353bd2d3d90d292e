"""Ray's provider of nodes on one machine, as its autoscaler loads it."""

import uuid

from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Provider(FakeMultiNodeProvider):
    def _create_node_with_resources_and_labels(self, *args):
        # A folder for each node, or it would unpack the job over the driver's working folder.
        ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME = uuid.uuid4().hex
        return super()._create_node_with_resources_and_labels(*args)
