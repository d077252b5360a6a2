"""Block diffusion in plain Python over transformers, and checks of a server against it."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import entr, log_softmax

from support.checkpoints import SDAR_MASK
from support.harness import GPU, TOLERANCE
from support.scored import arrays_of, close, random_ids

STRATEGIES = "sequential", "low_confidence_static", "low_confidence_dynamic", "entropy_bounded"


class Model(NamedTuple):
    net: torch.nn.Module
    block: int = 4
    mask: int = SDAR_MASK


@torch.no_grad()
def block_logprobs(model, ids, temperature=1.0):
    """Logprobs [L, V] of the last block. A token sees its own block and all earlier ones."""
    blocks = torch.arange(len(ids)) // model.block
    mask = torch.zeros(len(ids), len(ids)).masked_fill(blocks > blocks[:, None], -torch.inf)
    output = model.net(
        torch.tensor([ids]), attention_mask=mask[None, None], logits_to_keep=model.block
    )
    rows = output.logits[0].double().numpy()
    rows[:, model.mask] = -np.inf
    return log_softmax(rows / temperature, 1)


def chosen(rows, masked, quota, keys):
    strategy = keys.get("remasking_strategy", "low_confidence_dynamic")
    if strategy == "sequential":
        return masked[:quota]
    if strategy == "entropy_bounded":
        entropy = entr(np.exp(rows)).sum(1)
        order = sorted(masked, key=lambda place: entropy[place])
        return order[: max(1, sum(entropy[order].cumsum() < keys.get("eb_threshold", 0.35)))]
    confidence = np.exp(rows.max(1))
    above = [place for place in masked if confidence[place] > keys.get("dynamic_threshold", 0.9)]
    if strategy == "low_confidence_dynamic" and len(above) >= quota:
        return above
    return sorted(masked, key=lambda place: -confidence[place])[:quota]


def greedy(model, prompt, new, keys):
    """The tokens, and the step that fixed each."""
    ids, fixed_at, passes = list(prompt), {}, itertools.count(1)
    block, steps = model.block, keys.get("denoising_steps", model.block)
    while len(ids) < len(prompt) + new:
        masked = list(range(len(ids) % block, block))
        ids += [model.mask] * len(masked)
        for step in range(steps):
            if masked:
                rows, number = block_logprobs(model, ids), next(passes)
                quota = block // steps + (step < block % steps)
                for place in masked[:] if step == steps - 1 else chosen(rows, masked, quota, keys):
                    ids[place - block] = int(rows[place].argmax())
                    fixed_at[len(ids) - block + place] = number
                    masked.remove(place)
    return ids[len(prompt) :][:new], [fixed_at[len(prompt) + index] for index in range(new)]


def replayed(model, prompt, output, steps, temperature):
    """For the output's whole blocks, each token's logprobs [V] at the step that fixed it."""
    ids, fixed_at, found = [*prompt, *output], [0] * len(prompt) + steps, []
    block = model.block
    for end in range(len(prompt) // block * block + block, len(ids) + 1, block):
        places, rows = range(max(len(prompt), end - block), end), {}
        for step in {fixed_at[place] for place in places}:
            seen = [ids[at] if fixed_at[at] < step else model.mask for at in range(end)]
            rows[step] = block_logprobs(model, seen, temperature)
        found += [rows[fixed_at[place]][place % block] for place in places]
    return found


def denoised(prompt, new, sampling=None, **keys):
    custom = {"return_unmask_steps": True} | keys
    return {"input_ids": prompt, "new": new, "custom": custom, "sampling": sampling or {}}


def check_denoised(model, request, reply):
    """Every logprob, and for a greedy request its tokens and steps."""
    prompt, output = request["input_ids"], reply["output_ids"]
    steps, heat = reply["meta_info"]["first_unmask_steps"], request["sampling"].get("temperature")
    arrays = arrays_of(reply, "output")
    assert len(output) == len(steps) == len(arrays["logprobs"]) == request["new"]
    assert arrays["token_ids"] == output and model.mask not in output
    rows = replayed(model, prompt, output, steps, heat or 1)
    own = [row[token] for row, token in zip(rows, output, strict=False)]
    tolerance = TOLERANCE * (5 if GPU else 1)  # this model's logits are several times as large
    close(arrays["logprobs"][: len(own)], own, tolerance)
    if not heat:
        close(own, [row.max() for row in rows], tolerance)
        if not GPU:
            assert (output, steps) == greedy(model, prompt, len(output), request["custom"])


def mixed_blocks(mask):
    """Each strategy with 1 to 4 steps, prompts of each length modulo 4, and samplers."""
    grid = enumerate(itertools.product(STRATEGIES, range(1, 5)))
    requests = [
        denoised(
            random_ids(1 + (index // 4 + index) % 4 + index % 3 * 4, index, 1000), 9,
            remasking_strategy=strategy, denoising_steps=steps, logprob_arrays=index % 3 == 0,
        )
        for index, (strategy, steps) in grid
    ]  # fmt: skip
    return [
        *requests,
        denoised([5, 6, 7], 9, dynamic_threshold=0.5),
        denoised([5, 6, 7], 9, remasking_strategy="entropy_bounded", eb_threshold=1.5),
        denoised([5, mask, 7, 8, mask], 7),
        denoised([5, 6], 10, {"temperature": 2, "top_k": 5}, denoising_steps=3),
        denoised([7], 11, {"temperature": 0.7, "top_p": 0.9}, remasking_strategy="entropy_bounded"),
    ]


def check_mixed_blocks(server, model):
    requests = mixed_blocks(model.mask)
    for request, reply in zip(requests, server.together(requests), strict=True):
        check_denoised(model, request, reply)
    server.flush()


def check_long_blocks(server, model):
    """Each strategy across a block's end, after prompts of less than a block to over two."""
    block = model.block
    lengths = block - 3, block, 2 * block + 5, 2 * block - 1
    requests = [
        denoised(random_ids(n, n, 1000), block + 3, remasking_strategy=name, denoising_steps=steps)
        for n, name, steps in zip(lengths, STRATEGIES, (3, 2, block, 5), strict=True)
    ]
    requests.append(denoised([5, model.mask], block, {"temperature": 2}, denoising_steps=3))
    for request, reply in zip(requests, server.together(requests), strict=True):
        check_denoised(model, request, reply)
    server.flush()


def block_flag(folder, block):
    (folder / "block.yaml").write_text(f"block_size: {block}\n")
    return f"--dllm-algorithm-config {folder / 'block.yaml'}"
