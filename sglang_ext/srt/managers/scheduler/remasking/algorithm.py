"""The `Remasking` algorithm of SGLang's diffusion loop: one batched step, and a trace."""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from sglang_ext.srt.compat.api import DllmAlgorithm, Req, declare_resolution, resolving_view
from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.layers.logprobs.record_layout import FIXED_WORDS
from sglang_ext.srt.layers.remasking import Settings, Unmasker

MAX_RUNNING_REQUESTS = 64
# SGLang still runs a refused request for one block.
_REFUSED = Settings("sequential", 1, 1.0, 0.0, 1.0, 1, 1.0, 0)


@dataclass
class Block:
    """A block that is being denoised. SGLang carries it from pass to pass."""

    first: int  # its first position that is not the prompt's or an earlier output's
    masks: int
    earlier_steps: int
    steps: list[int]
    records: array  # a record per position (see `record_layout`), with a token and its logprob
    step: int = 0


class Remasking(DllmAlgorithm):
    batch: "Denoising"  # set as each batch is launched, since SGLang passes `step` no requests

    @classmethod
    def configure_server_args(cls, server_args: Any) -> None:
        if resolving_view(server_args).max_running_requests is None:
            declare_resolution(server_args, "Remasking", max_running_requests=MAX_RUNNING_REQUESTS)

    def step(self, forward_batch: Any, full_logits: Tensor, states: list[Any]) -> list[bool]:
        return self.batch.step(forward_batch, full_logits, states)


class Denoising:
    """The requests of a batch, for as many passes as it stays the same."""

    def __init__(self, reqs: list[Req], algorithm: Remasking) -> None:
        self.reqs, self.block_size, self.mask_id = reqs, algorithm.block_size, algorithm.mask_id
        self._unmask: Unmasker | None = None

    def step(self, forward_batch: Any, full_logits: Tensor, states: list[Any]) -> list[bool]:
        """A block is done once a pass has seen all of its tokens, and so has saved their KV."""
        reqs = self.reqs
        states[:] = blocks = [
            old or self._block(req) for req, old in zip(reqs, states, strict=True)
        ]
        done = [block.masks == 0 for block in blocks]
        if all(done):
            return done

        tokens = forward_batch.input_ids.view(len(reqs), self.block_size)
        if self._unmask is None:
            settings = [
                req.ext_state.trace.settings if req.ext_state.trace else _REFUSED for req in reqs
            ]
            self._unmask = Unmasker(settings, self.mask_id, tokens.device)
        masked = tokens == self.mask_id
        if forward_batch.dllm_prompt_mask is not None:
            masked &= ~forward_batch.dllm_prompt_mask
        steps = to_device(np.array([block.step for block in blocks]), tokens.device)
        positions = forward_batch.positions.view_as(tokens).long()
        # The one sync of a pass: SGLang's loop needs to know on the host which blocks are done.
        fixed = self._unmask(full_logits, tokens, masked, steps, positions).cpu().numpy()

        rows, places = np.nonzero(fixed[..., 0] >= 0)
        found = zip(rows.tolist(), places.tolist(), fixed[rows, places].tolist(), strict=True)
        for row, place, (token, logprob) in found:
            block = blocks[row]
            block.masks -= 1
            block.steps[place] = block.earlier_steps + block.step + 1
            block.records[place * FIXED_WORDS] = token
            block.records[place * FIXED_WORDS + 1] = logprob
        for req, block, was_done in zip(reqs, blocks, done, strict=True):
            block.step += not was_done
            if block.masks == 0 and not was_done and req.ext_state.trace is not None:
                _publish(req, block)
        return done

    def _block(self, req: Req) -> Block:
        size, made = self.block_size, len(req.output_ids)
        masks = min(size, max(0, req.extend_end - len(req.origin_input_ids) - made))
        steps = req.ext_state.trace.steps if req.ext_state.trace else []
        earlier = max(steps[max(0, made - size) : made], default=0)
        return Block(
            size - masks, masks, earlier, [0] * size, array("i", [0]) * (size * FIXED_WORDS)
        )


def _publish(req: Req, block: Block) -> None:
    """Store by position, before SGLang commits the tokens. What a stop cuts off is never sent."""
    made = len(req.output_ids)
    req.ext_state.trace.steps[made:] = block.steps[block.first :]
    if (logprobs := req.ext_state.logprobs) and logprobs.output:
        logprobs.output.write(made, block.records[block.first * FIXED_WORDS :].tobytes())
