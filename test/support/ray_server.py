"""`sglang.launch_server`, in a Ray cluster of its own on this host's loopback."""

import runpy

from support import ray_cluster


def allow_a_cpu():
    """SGLang's actor chooses its GPU without asking whether there is one."""
    import torch

    if not torch.cuda.is_available():
        torch.cuda.set_device = lambda device: None


if __name__ == "__main__":
    ray_cluster.start(
        num_cpus=1, num_gpus=1, runtime_env={"worker_process_setup_hook": allow_a_cpu}
    )
    runpy.run_module("sglang.launch_server", run_name="__main__")
