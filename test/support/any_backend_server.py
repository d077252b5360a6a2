"""SGLang's server, which here lets Gemma 4 take the CPU's attention backend."""

import runpy

from sglang.srt.arg_groups import model_hook

if __name__ == "__main__":
    model_hook.attention_backends_of = lambda _: ("triton", "triton")
    runpy.run_module("sglang.launch_server", run_name="__main__")
