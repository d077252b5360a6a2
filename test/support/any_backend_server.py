"""SGLang's server, which here lets Gemma 4 and its draft run on the CPU."""

import runpy

import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.managers import overlap_utils

if not torch.cuda.is_available():  # the draft runs only with overlap, which has this one kernel
    overlap_utils.gather_spec_extras = lambda rows, *buffers: [
        None if buffer is None else buffer[rows] for buffer in buffers
    ]

if __name__ == "__main__":
    model_hook.attention_backends_of = lambda _: ("triton", "triton")
    runpy.run_module("sglang.launch_server", run_name="__main__")
