"""`sglang.launch_server`, in a Ray cluster of its own on this host's loopback."""

import os
import runpy
from unittest import mock


def allow_a_cpu():
    """SGLang's actor chooses its GPU without asking whether there is one."""
    import torch

    if not torch.cuda.is_available():
        torch.cuda.set_device = lambda device: None


if __name__ == "__main__":
    # The first keeps Ray to the loopback, on Linux too.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray
    from ray._private.node import Node

    # Even with reports off, Ray's API server asks the clouds' metadata addresses where it runs.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=1,
            num_gpus=1,
            object_store_memory=80 * 2**20,
            runtime_env={"worker_process_setup_hook": allow_a_cpu},
        )
    runpy.run_module("sglang.launch_server", run_name="__main__")
