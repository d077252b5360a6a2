"""The Triton kernel that mixes a step's guided pairs."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize_on_alignment=["pairs", "scales"])
def mix_rows(
    logits: tl.tensor,
    pairs: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program mixes one BLOCK of one pair in place: two reads and a write, with no reduction."""
    pair = tl.program_id(0) // tl.cdiv(VOCAB, BLOCK)
    block = tl.program_id(0) % tl.cdiv(VOCAB, BLOCK)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    cells = logits + tl.load(pairs + 2 * pair) * stride + ids
    others = logits + tl.load(pairs + 2 * pair + 1) * stride + ids
    cond = tl.load(cells, ids < VOCAB, 0.0).to(tl.float32)
    uncond = tl.load(others, ids < VOCAB, 0.0).to(tl.float32)
    mixed = uncond + tl.load(scales + pair) * (cond - uncond)
    ruled_out = tl.minimum(cond, uncond) == -float("inf")
    tl.store(cells, tl.where(ruled_out, cond, mixed), ids < VOCAB)
