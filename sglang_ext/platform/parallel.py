"""Several ranks on one machine."""

import os
import sys
import tempfile
from collections.abc import Callable

import psutil
import torch

_FOLDER = "SGLANG_EXT_RENDEZVOUS"
_folders: list[tempfile.TemporaryDirectory[str]] = []  # removed when the process ends


def keep_local() -> None:
    """Let the ranks meet in a private folder and talk over loopback.

    Torch's TCP rendezvous listens on every interface, whatever host it is given.
    """
    _folders.append(tempfile.TemporaryDirectory(prefix="sglang-ext-"))
    os.environ[_FOLDER] = _folders[-1].name
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def allow_dp_attention() -> None:
    """Choose SGLang's own PyTorch code for what the ranks exchange, in place of its kernels."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.model_executor import forward_batch_info

    forward_batch_info._is_cpu, dp_attention.memcpy_func = True, dp_attention.memcpy_cpu
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1  # of a row of padding
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor


def rendezvous(original: Callable[..., str], *, dist_port: int) -> str:
    method, folder = original(dist_port=dist_port), os.environ.get(_FOLDER)
    ours = folder and os.path.isdir(folder) and method.endswith(f":{dist_port}")
    return f"file://{folder}/{dist_port}" if ours else method


def share_cores(original: object, *, numa_index: int, world_size: int) -> None:
    """Give each rank an equal share of the cores. SGLang wants a NUMA node per rank."""
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
        torch.set_num_threads(max(1, cores // world_size))
