"""The PyTorch twins of block diffusion's kernels, for devices without them."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking import settings as setting
from sglang_ext.srt.layers.remasking.noise import LANES, hashed, race
from sglang_ext.srt.layers.remasking.progress import UNKNOWN, Rows, shared_rows, wanted_rows
from sglang_ext.srt.layers.remasking.settings import DYNAMIC, ENTROPY_BOUNDED, SEQUENTIAL

_CHUNK = 1 << 22  # logits in hand at a time


def draw(
    logits: Tensor, masked: Tensor, steps: Tensor, positions: Tensor, table: Tensor, mask_id: int
) -> Tensor:
    """Return float32 [B, L, 4]: token, logprob, confidence and entropy, where `masked`."""
    draws = logits.new_zeros(masked.numel(), 4, dtype=torch.float32)
    seeds = table.view(torch.int64)[:, setting.SEED // 2]
    keys = hashed(hashed(hashed(seeds, seeds * 0)[:, None], positions), steps[:, None]).view(-1)
    step = max(1, _CHUNK // max(logits.shape[1], LANES))
    for rows in masked.view(-1).nonzero()[:, 0].split(step):
        draws[rows] = _draw_rows(logits[rows], table[rows // masked.shape[1]], keys[rows], mask_id)
    return draws.view(*masked.shape, 4)


def _draw_rows(logits: Tensor, table: Tensor, keys: Tensor, mask_id: int) -> Tensor:
    vocab, factor = logits.shape[1], table[:, setting.FACTOR, None]
    top_k, top_p = table[:, setting.TOP_K], table[:, setting.TOP_P]
    logits = logits.float().nan_to_num(-math.inf, 1e37, -math.inf)
    if 0 <= mask_id < vocab:
        logits[:, mask_id] = -math.inf
    peak, argmax = logits.max(1, keepdim=True)
    scaled = (logits - peak) * factor
    weights = scaled.exp()
    log_sum = weights.sum(1).log()

    cut = (top_k > 1) & (top_k < vocab) | (top_p < 1)
    cutoffs = _cutoffs(logits[cut], weights[cut], top_k[cut], top_p[cut])
    weights[cut] *= logits[cut] >= cutoffs
    lanes = pad(weights, (0, -vocab % LANES)).unflatten(1, (-1, LANES))
    rows, lane = torch.arange(len(logits), device=logits.device), race(lanes.sum(1), keys, 0)
    token = race(lanes[rows, :, lane], keys, LANES) * LANES + lane
    token = torch.where(top_k == 1, argmax[:, 0], token)

    probs = weights / weights.sum(1, keepdim=True)
    entropy = torch.special.entr(probs).sum(1)
    draws = token.float(), scaled[rows, token] - log_sum, probs[rows, token], entropy
    hopeless = peak.new_tensor([mask_id == 0, -math.inf, 0, math.log(vocab)])
    return torch.where(peak > -math.inf, torch.stack(draws, 1), hopeless)


def _cutoffs(logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return the least logit [N, 1] that top-k and then top-p keep."""
    logits, order = logits.sort(descending=True)
    kth = logits.gather(1, top_k.clamp(max=logits.shape[1]).long()[:, None] - 1)
    running = (weights.gather(1, order) * (logits >= kth)).cumsum(1)
    last = (running < top_p[:, None] * running[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p[:, None] < 1, logits.gather(1, last).maximum(kth), kth)


def fix(draws: Tensor, tokens: Tensor, masked: Tensor, steps: Tensor, table: Tensor) -> Tensor:
    """Write the draws that each strategy picks into `tokens`, and return the step's records."""
    drawn, logprob, confidence, entropy = draws.unbind(2)
    block, step = masked.shape[1], steps[:, None]
    strategy, threshold = table[:, setting.STRATEGY, None], table[:, setting.THRESHOLD, None]
    allowed = table[:, setting.STEPS, None].long()
    quota = block // allowed + (step < block % allowed)

    cost = torch.where(strategy == ENTROPY_BOUNDED, entropy, -confidence)
    cost = (cost * (strategy != SEQUENTIAL)).where(masked, math.inf)
    costs, order = cost.sort(stable=True)
    rank = order.argsort()
    picked = torch.where(
        strategy == ENTROPY_BOUNDED,
        (rank == 0) | (costs.cumsum(1).gather(1, rank) < threshold),
        (rank < quota) | (strategy == DYNAMIC) & (confidence > threshold),
    )
    fixed = masked & (picked | (step >= allowed - 1))
    tokens.copy_(drawn.long().where(fixed, tokens))
    return torch.stack([drawn.int().where(fixed, -1), logprob.where(fixed, 0).view(torch.int32)], 2)


def lay_out(
    progress: Tensor,
    tokens: Tensor,
    settings: Tensor,
    table: Tensor,
    count: int,
    block: int,
    mask_id: int,
) -> Rows:
    """Return the `count` rows of the next pass. `table` holds each slot's cells in the KV pool."""
    given, row = shared_rows(wanted_rows(progress), count), torch.arange(count, device=table.device)
    ends = given.cumsum(0)
    slots = torch.searchsorted(ends, row, right=True) % len(progress)
    index = (row + (progress[:, column.STORED] + given - ends)[slots]) * (slots != column.PADDING)
    positions = index[:, None] * block + torch.arange(block, device=table.device)
    ids, cells = (each[slots[:, None], positions].long() for each in (tokens, table))
    masked = ids == UNKNOWN
    steps, ids = progress[slots, column.STEP].long(), ids.masked_fill(masked, mask_id)
    return Rows(slots, (index + 1) * block, steps, ids, positions, cells, masked, settings[slots])


def advance(progress: Tensor, tokens: Tensor, rows: Rows, records: Tensor) -> None:
    """Update `progress` and `tokens` after a pass, from its step's `records` [R, L, 2]."""
    block, denoised, fixed = rows.masked.shape[1], rows.masked.any(1), records[..., 0] >= 0
    stored = rows.lengths // block - denoised.long()
    progress[:, column.STORED].scatter_reduce_(0, rows.slots, stored.int(), "amax")
    cells = rows.slots[:, None], rows.positions
    tokens[cells] = records[..., 0].where(fixed, tokens[cells])
    slots = rows.slots.where(denoised, column.PADDING)
    state, left = progress[slots], (rows.masked & ~fixed).sum(1)
    state[:, column.BLOCK] += denoised & (left == 0)
    state[:, column.STEP] = (rows.steps + 1) * (left > 0)
    state[:, column.MASKS] = left.where(left > 0, block)
    state[:, column.TAKEN] += denoised
    places = state[:, column.HEAD :].unflatten(1, (block, column.PLACE_WORDS))
    words = torch.cat([records, state[:, column.TAKEN, None, None].expand(-1, block, 1)], 2)
    places.copy_(words.where(fixed[..., None], places))
    progress[slots] = state
