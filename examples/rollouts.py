"""RL: rollouts at temperature 0.7, rescored to the same logprobs.

The server lives inside this process and has no tokenizer, which is how verl embeds SGLang.
"""

import argparse
import asyncio
import socket
from typing import Any

import numpy as np
import uvicorn
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import kill_process_tree

from sglang_ext import async_score

PROMPTS, TEMPERATURE = [[464, 318, 257], [40, 481, 307, 262]], 0.7


def embed(model: str) -> Any:
    """Start SGLang's processes, and return the tokenizer manager."""
    load_plugins()
    args = ServerArgs(model_path=model, skip_tokenizer_init=True, log_level="error")
    manager, templates, _, schedulers, *_ = Engine._launch_subprocesses(
        args,
        Engine.init_tokenizer_manager_func,
        Engine.run_scheduler_process_func,
        Engine.run_detokenizer_process_func,
    )
    state = http_server._GlobalState(manager, templates, schedulers.scheduler_infos[0])
    http_server.set_global_state(state)
    return manager


async def roll_out(manager: Any) -> list[dict[str, np.ndarray]]:
    sampling = {"max_new_tokens": 24, "temperature": TEMPERATURE, "ignore_eos": True}
    request = GenerateReqInput(
        input_ids=PROMPTS,
        sampling_params=sampling | {"custom_params": {"logprob_arrays": True}},
        return_logprob=True,
    )
    [replies] = [reply async for reply in manager.generate_request(request, None)]
    return [reply["meta_info"]["logprob_arrays"]["output"] for reply in replies]


async def train(manager: Any) -> None:
    with socket.create_server(("127.0.0.1", 0)) as port:
        server = uvicorn.Server(uvicorn.Config(http_server.app, lifespan="off", log_level="error"))
        serving = asyncio.create_task(server.serve([port]))
        rollouts = await roll_out(manager)
        items = [
            {"context": prompt, "continuation": rollout["token_ids"]}
            for prompt, rollout in zip(PROMPTS, rollouts, strict=True)
        ]
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        for name, target, temperature in (
            ("in the process", manager, TEMPERATURE),
            ("over HTTP", url, TEMPERATURE),
            ("at temperature 1, as stock SGLang scores prompts", manager, 1),
        ):
            scores = await async_score(target, items, temperature=temperature)
            gaps = [s.logprobs - r["logprobs"] for s, r in zip(scores, rollouts, strict=True)]
            print(f"Rescored {name}: at most {np.abs(gaps).max():.5f} nats off")
        server.should_exit = True
        await serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    manager = embed(parser.parse_args().model)
    try:
        asyncio.run(train(manager))
    finally:
        kill_process_tree(None, include_parent=False)


if __name__ == "__main__":
    main()
