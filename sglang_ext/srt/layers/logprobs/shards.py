"""Tensor parallelism: each rank reduces its shard, and a few numbers per row cross ranks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sglang_ext.srt.layers.logprobs.types import LogitRows, Summary, VocabShard, Wanted


@dataclass(frozen=True)
class ShardedLogits:
    """Whole rows, of which this rank holds the `size` columns from id `first` on."""

    local: LogitRows
    shard: VocabShard
    first: int
    size: int

    @property
    def factor(self) -> Tensor:
        return self.local.factor

    def at(self, ids: Tensor) -> Tensor:
        logits = self.local.at(ids - self.first)
        if self.size == 0:
            logits.fill_(-math.inf)
        return self.shard.all_gather(logits).amax(0)

    def summarize(self, target_logits: Tensor, wanted: Wanted) -> Summary:
        k = wanted.top_k
        ours = wanted._replace(top_k=min(k, self.size))
        part = self.local.summarize(target_logits, ours)
        gathered = self.shard.all_gather(self._pack(part, k))
        values, ids = gathered[..., : 3 + k].view(torch.float32), gathered[..., 3 + k :]
        peaks, log_sums, entropies = values[..., :3].unbind(2)

        peak, owner = peaks.max(0)
        log_masses = (peaks - peak) * self.factor + log_sums
        log_sum = log_masses.logsumexp(0)
        shares = (log_masses - log_sum).exp()
        within = torch.where(shares > 0, shares * entropies, 0)
        entropy = (within + torch.special.entr(shares)).sum(0)

        # Ranks are in id order and each list is sorted, so a stable sort keeps the tie rule.
        logits, order = torch.cat(values[..., 3:].unbind(), 1).sort(descending=True, stable=True)
        return Summary(
            peak=peak,
            log_sum=log_sum,
            argmax=ids[..., 0].gather(0, owner[None])[0],
            top_logits=logits[:, :k],
            top_ids=torch.cat(ids[..., 2:].unbind(), 1).gather(1, order[:, :k]),
            entropy=entropy if wanted.entropy else None,
            ahead=ids[..., 1].sum(0) if wanted.ranks else None,
        )

    def _pack(self, part: Summary, k: int) -> Tensor:
        """Return one int32 message [N, 5 + 2k]: the floats' bits, then the integers."""
        missing = (0, k - part.top_ids.shape[1])
        unused = torch.zeros_like(part.peak)
        entropy = unused if part.entropy is None else part.entropy
        ahead = unused if part.ahead is None else part.ahead
        top_logits = pad(part.top_logits, missing, value=-math.inf)
        values = torch.column_stack([part.peak, part.log_sum, entropy, top_logits])
        top_ids = pad(part.top_ids, missing) + self.first
        ids = torch.column_stack([(part.argmax + self.first).int(), ahead.int(), top_ids.int()])
        if self.size == 0:
            values.fill_(-math.inf)
            ids.zero_()
        return torch.cat([values.view(torch.int32), ids], 1)
