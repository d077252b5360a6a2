"""The fused head on a GPU, beside the bare matmul and the GPU work of SGLang and of vLLM.

vLLM is left out unless it is installed.
"""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from bench import results
from bench.paired import DEVICE, GPU, in_turns, timed
from sglang_ext.srt.layers import fused_logprobs

WIDTHS, VOCAB, ROWS = ((1024, 4096), 151936, 8192) if GPU else ((32, 64), 1000, 16)
# Rows, k and candidates a row, at the larger width. Some of their logits are stored.
WIDE = (300, 20, 0), (ROWS, 256, 0), (ROWS, 1024, 0), (ROWS, 0, 1024)

Inputs = tuple[Tensor, Tensor, Tensor]


def make_inputs(rows: int, width: int) -> Inputs:
    """Logits of deviation 2, plus Zipf's law over the ids, as in real text. Targets follow it."""
    hidden = torch.randn(rows, width, device=DEVICE)
    weight = torch.randn(VOCAB, width, device=DEVICE) * (2 / width**0.5)
    prior = torch.arange(1, VOCAB + 1, device=DEVICE) ** -1.5
    hidden[:, 0], weight[:, 0] = 8, (prior.log() + 15) / 8
    return hidden.bfloat16(), weight.bfloat16(), torch.multinomial(prior, rows, replacement=True)


def sglang_path(inputs: Inputs, k: int) -> Callable[[], Any]:
    """SGLang's own processor, on one request. It ends on the host when k is above 0."""
    from sglang.srt.layers.logits_processor import LogitsMetadata
    from sglang.srt.layers.logprob_processor import InputLogprobProcessor
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    hidden, weight, targets = inputs
    rows = len(hidden)
    indices = torch.arange(rows, device=hidden.device)
    metadata = LogitsMetadata(
        ForwardMode.EXTEND,
        extend_return_top_logprob=k > 0,
        top_logprobs_nums=[k],
        extend_logprob_pruned_lens_cpu=[rows],
        extend_input_logprob_token_ids_gpu=targets,
        sample_indices_cpu=[rows - 1],
        input_logprob_indices_cpu=list(range(rows)),
    )

    def get_logits(states: Tensor, *_: object, **__: object) -> Tensor:
        return (states @ weight.T).float()

    processor = InputLogprobProcessor(len(weight))
    arguments = hidden, indices[-1:], indices, [0] * rows, None, get_logits, metadata
    return lambda: processor.forward(*arguments)[0]


def without_lists(run: Callable[[], Any], k: int) -> Callable[[], Any]:
    """SGLang's path, with its top-k step cut short after the work on the device."""

    def top_k(logits: Tensor, *_: object, precomputed_topk: object = None, **__: object) -> int:
        if precomputed_topk is None:
            logits.topk(k)
        return 0

    return patch("sglang.srt.layers.logprob_processor.get_top_logprobs_chunk", top_k)(run)


def vllm_path(inputs: Inputs, k: int) -> Callable[[], tuple[Tensor, Tensor, Tensor]]:
    """vLLM's `compute_topk_scores`, in its own chunks. It gives ids, logprobs and ranks."""
    from vllm.v1.worker.gpu.sample.prompt_logprob import compute_prompt_logprobs_with_chunking

    hidden, weight, targets = inputs
    return lambda: compute_prompt_logprobs_with_chunking(targets, hidden, lambda h: h @ weight.T, k)


def largest_error(inputs: Inputs, k: int) -> float:
    """Ours against float32, on values and on what the ids stand for. The rivals must agree too."""
    hidden, weight, targets = inputs
    ours = fused_logprobs(hidden, weight, targets, k)
    errors = []
    for start in range(0, len(hidden), 2048):
        span = slice(start, start + 2048)
        expected = (hidden[span].float() @ weight.float().T).log_softmax(1)
        best, part = expected.topk(k).values, ours.rows(span)
        errors += [
            part.logprobs - expected.gather(1, targets[span, None])[:, 0],
            part.top_logprobs - best,
            expected.gather(1, part.top_ids) - best,
        ]
    assert (ours.top_ids.sort().values.diff() > 0).all()

    agree = partial(torch.testing.assert_close, atol=0.13, rtol=0)  # they round logits to bf16
    stock = sglang_path(inputs, k)()
    agree(stock.token_logprobs, ours.logprobs)
    if k:
        parts = (torch.as_tensor(rows).view(-1, k) for rows in stock.top_logprobs_val[0])
        agree(torch.cat([*parts]), ours.top_logprobs.cpu())
    if find_spec("vllm"):
        agree(vllm_path(inputs, k)()[1], torch.cat([ours.logprobs[:, None], ours.top_logprobs], 1))
    return torch.cat([error.flatten() for error in errors]).abs().max().item()


def scratch_mib(run: Callable[[], object]) -> float:
    """Peak memory that a call asks for, beyond what it returns."""
    if not GPU:
        return 0
    torch.cuda.reset_peak_memory_stats()
    result = run()
    stats = torch.cuda.memory_stats()
    del result
    return (stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]) / 2**20


def measure(found: results.Results, inputs: Inputs, k: int, rounds: int) -> None:
    hidden, weight, _ = inputs
    rows, width = hidden.shape
    ours, sglang = partial(fused_logprobs, *inputs, k), without_lists(sglang_path(inputs, k), k)
    variants: dict[str, Callable[[], object]] = {
        "matmul": lambda: hidden @ weight.T,
        "matmul again": lambda: hidden @ weight.T,
        "ours": ours,
        "ours, with entropy and ranks": partial(ours, return_entropy=True, return_ranks=True),
        "SGLang": sglang,
    }
    facts: dict[str, Any] = {"sglang": version("sglang"), "error": largest_error(inputs, k)}
    if find_spec("vllm"):
        variants["vLLM"], facts["vllm"] = vllm_path(inputs, k), version("vllm")
    facts["scratch_mib"] = {name: round(scratch_mib(run)) for name, run in variants.items()}
    # A run of some 50 ms meets the clock that the card's power limit lets it keep.
    calls = max(1, min(100, 12 * 1024 * ROWS // (width * rows)))
    times = in_turns({name: timed(run, calls) for name, run in variants.items()}, rounds)
    found.add(case := {"width": width, "rows": rows, "k": k}, times, **facts)
    found.check(f"{case} error", facts["error"], most=5e-4)


def measure_wide(found: results.Results, inputs: Inputs, k: int, m: int, rounds: int) -> None:
    hidden, weight, _ = inputs
    rows, width = hidden.shape
    ids = torch.randint(VOCAB, (rows, m), device="cuda") if m else None
    ours = partial(fused_logprobs, *inputs, k, candidate_ids=ids)
    last = ours().rows(slice(-256, None))
    expected = (hidden[-256:].float() @ weight.float().T).log_softmax(1)
    agree = partial(torch.testing.assert_close, atol=5e-4, rtol=0)
    agree(last.top_logprobs, expected.topk(k).values)
    agree(last.top_logprobs, expected.gather(1, last.top_ids))
    if ids is not None:
        agree(last.candidate_logprobs, expected.gather(1, ids[-256:]))
    calls = 3 * ROWS // rows
    matmul = timed(lambda: hidden @ weight.T, calls)
    times = in_turns({"matmul": matmul, "matmul again": matmul, "ours": timed(ours, calls)}, rounds)
    case = {"width": width, "rows": rows, "k": k, "candidates": m}
    found.add(case, times, scratch_mib=round(scratch_mib(ours)))


def main() -> None:
    args = results.parser(__doc__, rounds=8).parse_args()
    torch.manual_seed(0)
    with results.Results("head", args.data) as found:
        for width in WIDTHS:
            hidden, weight, targets = inputs = make_inputs(ROWS, width)
            for k in 0, 20, 128:
                measure(found, inputs, k, args.rounds)
            measure(found, (hidden[:16], weight, targets[:16]), 20, args.rounds)
        for rows, k, m in WIDE:
            measure_wide(found, (hidden[:rows], weight, targets[:rows]), k, m, args.rounds)


if __name__ == "__main__":
    main()
