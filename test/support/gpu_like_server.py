"""SGLang's server, which here does on the CPU what it keeps for a GPU.

It starts Gemma 4, and it speculates with the overlap scheduler.
"""

import runpy

import torch
from sglang.srt.arg_groups import model_hook, speculative_hook
from sglang.srt.managers import overlap_utils

if not torch.cuda.is_available():
    model_hook.attention_backends_of = lambda _: ("triton", "triton")
    speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None
    overlap_utils.gather_spec_extras = lambda rows, *buffers: [
        None if buffer is None else buffer[rows] for buffer in buffers
    ]

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
