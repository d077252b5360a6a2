"""`fused_logprobs`: logprobs of hidden states under a head, and the choice of their path."""

import itertools
from typing import Any

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs import checks, reference, types
from sglang_ext.srt.layers.logprobs.backward.passes import recorded_logprobs
from sglang_ext.srt.layers.logprobs.chunks import runs_kernels, score_head
from sglang_ext.srt.layers.logprobs.types import Call, Head, Logprobs, Side, VocabShard, Wanted

# For a handful of rows, launches cost more than memory traffic: a matmul and one scan win. For a
# short top k they win at twice as many, since the fused head reads the weight again for it.
# Their logits take at most 320 MiB.
_FEW_ROWS, _FEW_LOGITS = 256, 80 << 20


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
    logit_scale: float | None = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    shard: VocabShard | None = None,
    ignore_index: int | None = -100,
) -> Logprobs:
    """Score `targets` [N] under the logits `hidden` [N, H] @ `weight` [V, H].T, never holding them.

    A logit gets `bias` [V], `logit_scale`, `softcap` and `temperature` (a number, or one per row),
    in that order. `candidate_ids` is [m] or [N, m]. Rows of `weight` from `vocab_size` on are
    padding, and an id outside the vocabulary scores minus infinity. With `shard`, `weight` and
    `bias` are this rank's part, `vocab_size` is the whole, and every rank gets the whole result.
    Its values have gradients for `hidden`, `weight` and `bias`. A target of `ignore_index` scores
    0, with no gradient. N may be several dimensions, which the results keep.

    Half precision on CUDA runs the Triton kernels, as does float32 `hidden` under such a `weight`
    whose width is a multiple of 128. All else runs blocked PyTorch. Neither syncs.
    """
    rows, head = checks.checked_head(hidden, weight, bias, logit_scale, softcap)
    checks.check_rows(hidden, temperature, targets, candidate_ids)
    shape, wanted = hidden.shape[:-1], Wanted(top_k, return_entropy, return_ranks)
    vocab_size = checks.checked_vocab_size(vocab_size, weight, shard)
    if not 0 <= top_k <= vocab_size:
        raise ValueError(f"top_k must be between 0 and {vocab_size}, not {top_k}")
    if candidate_ids is not None:
        candidate_ids = checks.flat(candidate_ids.long().expand(*shape, -1), shape)
    targets, temperature = checks.flat(targets, shape), checks.flat(temperature, shape)
    out = _scores(
        rows, head, targets, temperature, Call([], vocab_size, shard, candidate_ids, wanted)
    )
    if ignore_index is not None:
        out.logprobs.masked_fill_(targets.long() == ignore_index, 0)
    return out if len(shape) == 1 else Logprobs(*checks.unflat(out, shape))


def _scores(
    hidden: Tensor, head: Head, targets: Tensor, temperature: float | Tensor, asked: Call
) -> Logprobs:
    """Choose the path. `asked` has no side yet, and only the candidates as its ids."""
    (_, vocab_size, shard, candidate_ids, wanted), rows = asked, len(hidden)
    weight, bias, top_k = head.weight, head.bias, wanted.top_k
    if checks.is_recorded(hidden, weight, bias):
        side = Side.of(hidden, head, checks.inverse(temperature, hidden))
        ids = targets.long()[:, None]
        ids = ids if candidate_ids is None else torch.cat([ids, candidate_ids], 1)
        call = Call([side], vocab_size, shard, ids, wanted)
        return recorded_logprobs(call, has_candidates=candidate_ids is not None)

    candidates = None if candidate_ids is None else candidate_ids.shape[1]
    out = Logprobs.empty(rows, wanted, candidates, hidden.device)
    plain = shard is None and bias is None and head.softcap is None and hidden.dtype == weight.dtype
    few = min(_FEW_ROWS * (2 if 0 < top_k <= 128 else 1), _FEW_LOGITS // vocab_size)
    if plain and 0 < rows <= few and runs_kernels(hidden, weight, top_k):
        from sglang_ext.srt.layers.logprobs.scan.launchers import scan_into

        logits = _float32_matmul(hidden, weight[:vocab_size])
        scan_into(out, logits, targets, temperature, head.scale, candidate_ids)
    else:
        side = Side(hidden, head, checks.inverse(temperature, hidden))
        score_head(Call([side], vocab_size, shard), targets, candidate_ids, out)
    return out


def warm_up(weight: Tensor, **options: Any) -> None:
    """Compile every kernel that this head needs, whatever the rows and k of later calls.

    `options` are the head's own, such as `softcap` and `vocab_size`.
    """
    size = options.get("vocab_size") or len(weight)
    shapes = (0, 0), (1, 0), (types.SHORT_K + 1, 0), (1, 4096), (types.MAX_KERNEL_K, 4096)
    inputs = [weight[:1].repeat(rows, 1) for rows in (1, 2 * _FEW_ROWS + 1)]
    if runs_kernels(wide := weight[:1].float(), weight):
        inputs.append(wide)
    for hidden, (top_k, many), extras in itertools.product(inputs, shapes, (False, True)):
        targets, ids = (hidden.new_zeros(n, dtype=torch.int64) for n in (len(hidden), many))
        asked: Any = {"candidate_ids": ids if many else None, "return_ranks": extras}
        fused_logprobs(hidden, weight, targets, min(top_k, size), **asked, **options)


def _float32_matmul(hidden: Tensor, weight: Tensor) -> Tensor:
    if hidden.is_cuda:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return reference.head_logits(hidden, Head(weight))
