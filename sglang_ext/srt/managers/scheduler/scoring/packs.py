"""Packs in the scheduler: many scored items that SGLang takes for one request.

SGLang admits a pack and reserves its KV slots as for any prefill. For its forward pass, we set the
positions and stand in for the attention backend. Its keys, values and states are never stored.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.compat.api import PrefillAdder, Req, ScheduleBatch
from sglang_ext.srt.layers import attention, delta
from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.managers.scheduler.req_state import pack_of
from sglang_ext.srt.managers.scheduler.scoring.packing import Packing

logger = logging.getLogger(__name__)


def make_room(req: Req, adder: PrefillAdder) -> bool:
    """Whether `req` may join the batch. Packs share one only with packs, and are never chunked."""
    is_pack, batch = pack_of(req) is not None, adder.can_run_list
    if batch and is_pack != (pack_of(batch[0]) is not None):
        return False
    if is_pack and adder.rem_chunk_tokens is not None:
        needed = adder.ceil_paged_tokens(len(req.origin_input_ids) - req.prefix_len)
        if batch:
            return needed <= adder.rem_chunk_tokens
        adder.rem_chunk_tokens = max(adder.rem_chunk_tokens, needed)  # mixed chunks take a share
    return True


class PackedBatch:
    """A batch of packs. Its keys are the cached roots of all, and then its own tokens."""

    def __init__(self, reqs: list[Req], packing: Packing) -> None:
        self.reqs, self.packing = reqs, packing
        own, cached, first = [], [], 0
        for row, req in enumerate(reqs):
            pack, skipped = pack_of(req), req.prefix_len
            assert pack is not None
            depths, ends = (np.frombuffer(part, np.int32) for part in (pack.depths, pack.ends))
            begins = (np.arange(len(ends)) - skipped).clip(0) + first
            keys = np.stack(np.broadcast_arrays(begins, ends + (first - skipped), depths, row))
            cached.append(keys[:, :skipped])
            own.append(keys[:3, skipped:])
            first += len(ends) - skipped
        roots = np.concatenate(cached, 1)
        self.spans = np.concatenate([roots[:3], *own], 1)
        self.depths = self.spans[2, -first:].astype(np.int64)
        self.root_cells = roots[[3, 2]]  # the request, and the position in it

    @classmethod
    def of(cls, batch: ScheduleBatch, packing: Packing) -> "PackedBatch | None":
        """A pack that has run any other way says so in its result, and its items come again."""
        whole = (pack_of(req) and req.extend_end == len(req.origin_input_ids) for req in batch.reqs)
        servable = not packing.conflict and batch.forward_mode.is_extend() and all(whole)
        return cls(batch.reqs[:], packing) if servable else None

    def forward(self, run: Callable[[], Any], forward_batch: Any) -> Any:
        runner, device = self.packing.runner, forward_batch.positions.device
        forward_batch.positions = to_device(self.depths, device)
        if forward_batch.mrope_positions is not None:
            forward_batch.mrope_positions = forward_batch.positions.repeat(3, 1)
        self.mask, self.slots = attention.SpanMask(self.spans, len(self.depths), device), None
        self.tree, self.kept = self.packing.tree(self.depths, device), dict[int, Any]()
        if self.root_cells.size:
            owners, places = to_device(self.root_cells, device)
            rows = forward_batch.req_pool_indices[owners]
            self.slots = runner.req_to_token_pool.req_to_token[rows, places]
        backend, self.attended = runner.attn_backend, 0
        self.stock_attend, backend.forward = backend.forward, self._layer
        try:
            output = run()
        finally:
            del backend.forward, self.kept
        if self.attended == len(self.packing.layers) + len(self.packing.delta_layers):
            for req in self.reqs:
                req.ext_state.logprobs.prompt.packed = True
        else:
            self.packing.conflict = "this model's attention"
            logger.warning("This model's attention is not plain, so items are no longer packed.")
        return output

    def _layer(self, *args: Any, **kwargs: Any) -> Tensor:
        """A call that we do not understand goes to SGLang, and is not counted."""
        found = self._delta(**kwargs) if "mixed_qkv" in kwargs else self._attend(*args, **kwargs)
        if found is None:
            return self.stock_attend(*args, **kwargs)
        self.attended += 1
        return found

    def _attend(
        self, q: Tensor, k: Any, v: Any, layer: Any, *_: Any, sinks: Any = None, **extras: Any
    ) -> Tensor | None:
        if len(q) != len(self.depths) or any(extra is not None for extra in extras.values()):
            return None
        if k is None:
            k, v = self.kept.get(layer.layer_id, (None, None))
        elif self.slots is not None:
            pool = self.packing.runner.token_to_kv_pool
            k = torch.cat([pool.get_key_buffer(layer.layer_id).index_select(0, self.slots), k])
            v = torch.cat([pool.get_value_buffer(layer.layer_id).index_select(0, self.slots), v])
        if k is None or not q.dtype == k.dtype == v.dtype:
            return None
        if layer.layer_id in self.packing.shared_keys and layer.layer_id not in self.kept:
            self.kept[layer.layer_id] = k.clone(), v.clone()  # a graph would write over them
        q = q.reshape(len(q), layer.tp_q_head_num, -1)
        return attention.attend(q, k, v, self.mask, attention.Form.of(layer, sinks)).flatten(1)

    def _delta(self, layer: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **_: Any) -> Tensor | None:
        is_whole = isinstance(mixed_qkv, Tensor) and len(mixed_qkv) == len(self.depths)
        if self.tree is None or not is_whole or a.ndim != 2:
            return None
        return delta.gated_delta(mixed_qkv, a, b, delta.Layer.of(layer), self.tree)[None]
