"""Logprobs of hidden states under a head, a chunk of rows at a time."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import has_kernels
from sglang_ext.srt.layers.logprobs import reference
from sglang_ext.srt.layers.logprobs.shards import ShardedLogits
from sglang_ext.srt.layers.logprobs.types import (
    MAX_KERNEL_K,
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    SHORT_K,
    Head,
    LogitRows,
    Logprobs,
    VocabShard,
    Wanted,
)

# For a handful of rows, launches cost more than memory traffic: a matmul and one scan win. For a
# short top k they win at twice as many, since the fused head reads the weight again for it.
# Their logits take at most 320 MiB.
_FEW_ROWS, _FEW_LOGITS = 256, 80 << 20
# Float32 rows run as two bf16 terms, each of which must fill whole blocks of the matmuls.
_SPLIT_WIDTH = 128


def fused_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    top_k: int = 0,
    temperature: float | Tensor = 1.0,
    *,
    candidate_ids: Tensor | None = None,
    return_entropy: bool = False,
    return_ranks: bool = False,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    shard: VocabShard | None = None,
) -> Logprobs:
    """Score `targets` [N] under the logits `hidden` [N, H] @ `weight` [V, H].T, never holding them.

    A logit gets `bias` [V], `logit_scale`, `softcap` and `temperature` (a number, or one per row),
    in that order. `candidate_ids` is [m] or [N, m]. Rows of `weight` from `vocab_size` on are
    padding, and an id outside the vocabulary scores minus infinity. With `shard`, `weight` and
    `bias` are this rank's part, `vocab_size` is the whole, and every rank gets the whole result.

    Half precision on CUDA runs the Triton kernels, as does float32 `hidden` under a bf16 `weight`
    whose width is a multiple of 128. All else runs blocked PyTorch. Neither syncs.
    """
    _check_tensors(hidden, weight, targets, temperature, candidate_ids, bias)
    rows, stored_size = len(hidden), len(weight)
    if vocab_size is None and shard is None:
        vocab_size = stored_size
    if vocab_size is None or vocab_size < 1 or (shard is None and vocab_size > stored_size):
        raise ValueError(f"vocab_size is {vocab_size}, and weight has {stored_size} rows")
    if not 0 <= top_k <= vocab_size:
        raise ValueError(f"top_k must be between 0 and {vocab_size}, not {top_k}")
    for name, value in ("logit_scale", logit_scale), ("softcap", softcap):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, not {value}")

    first = 0 if shard is None else shard.rank * stored_size
    size = max(0, min(stored_size, vocab_size - first))
    # A rank that holds only padding scores one row of it, which the merge discards.
    if size < stored_size:
        weight = weight[: max(1, size)]
        bias = None if bias is None else bias[: max(1, size)]
    head = Head(weight, bias, logit_scale, softcap)
    wanted = Wanted(top_k, return_entropy, return_ranks)
    if candidate_ids is not None:
        candidate_ids = candidate_ids.long().expand(rows, -1)
    candidates = None if candidate_ids is None else candidate_ids.shape[1]
    out = Logprobs.empty(rows, wanted, candidates, hidden.device)

    plain = shard is None and bias is None and softcap is None and hidden.dtype == weight.dtype
    few = min(_FEW_ROWS * (2 if 0 < top_k <= 128 else 1), _FEW_LOGITS // len(weight))
    if plain and 0 < rows <= few and runs_kernels(hidden, weight, top_k):
        from sglang_ext.srt.layers.logprobs.scan import scan_into

        logits = _float32_matmul(hidden, weight)
        scan_into(out, logits, targets, temperature, logit_scale, candidate_ids)
        return out

    # Chunks follow the padded size, which all ranks share, so their collectives line up.
    step, logit_rows = _backend(hidden, head, stored_size, top_k, candidates or 0)
    for start in range(0, rows, step):
        span = slice(start, start + step)
        chunk = hidden[span]
        heat = temperature[span] if isinstance(temperature, Tensor) else temperature
        lazy = logit_rows(chunk, _inverse(heat, chunk))
        if shard is not None:
            lazy = ShardedLogits(lazy, shard, first, size)
        ids = None if candidate_ids is None else candidate_ids[span]
        score_rows(lazy, targets[span].long(), ids, out if rows <= step else out.rows(span))
        del lazy  # it may hold the chunk's logits
    return out


def score_rows(
    logits: LogitRows, targets: Tensor, candidate_ids: Tensor | None, out: Logprobs
) -> None:
    """Fill `out`, whose shapes say what is wanted."""
    wanted = Wanted(out.top_ids.shape[1], out.entropy is not None, out.ranks is not None)
    target_logits = logits.at(targets[:, None])
    summary = logits.summarize(target_logits, wanted)
    peak, factor, log_sum = summary.peak[:, None], logits.factor[:, None], summary.log_sum[:, None]

    def normalize(values: Tensor, into: Tensor) -> None:
        torch.sub(values, peak, out=into).mul_(factor).sub_(log_sum)

    normalize(target_logits, out.logprobs[:, None])
    out.argmax.copy_(summary.argmax)
    if wanted.top_k:
        normalize(summary.top_logits, out.top_logprobs)
        out.top_ids.copy_(summary.top_ids)
    if candidate_ids is not None and out.candidate_logprobs is not None:
        normalize(logits.at(candidate_ids), out.candidate_logprobs)
    if summary.entropy is not None and out.entropy is not None:
        out.entropy.copy_(summary.entropy)
    if summary.ahead is not None and out.ranks is not None:
        torch.add(summary.ahead, 1, out=out.ranks)


def score_logits(
    logits: Tensor,
    rows: Tensor,
    targets: Tensor,
    temperatures: Tensor,
    candidate_ids: Tensor | None,
    out: Logprobs,
    exact: bool = False,
) -> None:
    """Fill `out` from some `rows` of `logits` that exist. For `exact`, see `reference.blocks`."""
    if len(rows) and not exact and scans(logits, out.top_ids.shape[1]):
        from sglang_ext.srt.layers.logprobs.scan import scan_into

        scan_into(out, logits[rows], targets, temperatures, 1.0, candidate_ids)
        return
    for span, block in reference.blocks(logits, rows, temperatures, exact):
        ids = None if candidate_ids is None else candidate_ids[span]
        score_rows(block, targets[span], ids, out.rows(span))


def warm_up(weight: Tensor, **options: Any) -> None:
    """Compile every kernel that this head needs, whatever the rows and k of later calls.

    `options` are the head's own, such as `softcap` and `vocab_size`.
    """
    size = options.get("vocab_size") or len(weight)
    shapes = (0, 0), (1, 0), (SHORT_K + 1, 0), (1, 4096), (MAX_KERNEL_K, 4096)
    inputs = [weight[:1].repeat(rows, 1) for rows in (1, 2 * _FEW_ROWS + 1)]
    if runs_kernels(wide := weight[:1].float(), weight):
        inputs.append(wide)
    for hidden, (top_k, many), extras in itertools.product(inputs, shapes, (False, True)):
        targets, ids = (hidden.new_zeros(n, dtype=torch.int64) for n in (len(hidden), many))
        asked: Any = {"candidate_ids": ids if many else None, "return_ranks": extras}
        fused_logprobs(hidden, weight, targets, min(top_k, size), **asked, **options)


def scans(logits: Tensor, top_k: int = 0) -> bool:
    """Whether the Triton kernels serve this device and this k."""
    return has_kernels(logits.device) and top_k <= MAX_KERNEL_K


def runs_kernels(hidden: Tensor, weight: Tensor, top_k: int = 0) -> bool:
    """Whether the fused head serves these tensors, which takes tensor cores and half precision."""
    half = hidden.dtype == weight.dtype and hidden.dtype in (torch.bfloat16, torch.float16)
    splits = (hidden.dtype, weight.dtype) == (torch.float32, torch.bfloat16)
    return (half or (splits and weight.shape[1] % _SPLIT_WIDTH == 0)) and scans(hidden, top_k)


def _backend(
    hidden: Tensor, head: Head, stored_size: int, top_k: int, candidates: int
) -> tuple[int, Callable[[Tensor, Tensor], LogitRows]]:
    """The rows per chunk, and what turns a chunk and its inverse temperatures into logits."""
    if runs_kernels(hidden, head.weight, top_k):
        from sglang_ext.srt.layers.logprobs import head as kernels

        storing = kernels.storing_rows(stored_size, head.weight.shape[1], top_k, candidates)
        return storing or kernels.chunk_rows(stored_size, top_k), kernels.prepare(head, storing > 0)
    return reference.block_rows(stored_size), lambda chunk, factor: reference.StoredLogits(
        reference.head_logits(chunk, head), factor
    )


def _float32_matmul(hidden: Tensor, weight: Tensor) -> Tensor:
    if hidden.is_cuda:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return reference.head_logits(hidden, Head(weight))


def _inverse(temperature: float | Tensor, rows: Tensor) -> Tensor:
    if isinstance(temperature, Tensor):
        return temperature.float().clamp(MIN_TEMPERATURE, MAX_TEMPERATURE).reciprocal()
    inverse = 1 / min(max(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
    return torch.full((len(rows),), inverse, dtype=torch.float32, device=rows.device)


def _check_tensors(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float | Tensor,
    candidate_ids: Tensor | None,
    bias: Tensor | None,
) -> None:
    if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1]:
        raise ValueError(
            f"hidden must be [N, H] and weight [V, H], not {list(hidden.shape)} "
            f"and {list(weight.shape)}"
        )
    rows = hidden.shape[:1]
    per_row = candidate_ids is not None and candidate_ids.ndim > 1
    for name, tensor, shape in (
        ("hidden", hidden, hidden.shape),
        ("weight", weight, weight.shape),
        ("targets", targets, rows),
        ("temperature", temperature, rows),
        ("bias", bias, weight.shape[:1]),
        ("candidate_ids", candidate_ids, rows if per_row else ()),
    ):
        if not isinstance(tensor, Tensor):
            continue
        found = tensor.shape[:-1] if name == "candidate_ids" else tensor.shape
        if found != shape or tensor.ndim == 0:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, which does not fit {len(hidden)} rows "
                f"and a weight of {list(weight.shape)}"
            )
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, and hidden on {hidden.device}")
        if tensor.is_floating_point() and name in ("targets", "candidate_ids"):
            raise ValueError(f"{name} must hold integers, not {tensor.dtype}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"fused_logprobs has no backward pass, and {name} wants a gradient: "
                "detach it, or call under torch.no_grad()"
            )
    if not isinstance(temperature, Tensor) and not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a finite number above 0, not {temperature}")
