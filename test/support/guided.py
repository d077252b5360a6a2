"""Guidance in transformers, and checks of a server against it."""

import torch
from scipy.special import log_softmax

from support.checkpoints import TINY_VOCAB
from support.harness import GPU, TOLERANCE
from support.scored import arrays_of, check_arrays, check_reply, load, pick, random_ids, reference


def guided_rows(model, prompt, negative, output, scale, temperature=1.0, normalized=True):
    """Guided logprobs [n, V] at the output's positions."""
    cond, uncond = (reference(model, ids, output) for ids in (prompt, negative or prompt[-1:]))
    mixed = (uncond + scale * (cond - uncond)) / temperature
    return log_softmax(mixed, 1) if normalized else mixed


def generated(model, prompt, negative, scale, new, **options):
    model, ids = load(model) if isinstance(model, str) else model, torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=new,
        guidance_scale=scale, negative_prompt_ids=negative and torch.tensor([negative]),
        eos_token_id=-1, pad_token_id=0, **options,
    )  # fmt: skip
    return output[0, len(prompt) :].tolist()


def guided(prompt, negative, scale, new, **request):
    keys = {"guidance_scale": scale, "negative_prompt_ids": negative} | request.pop("custom", {})
    return {"input_ids": prompt, "new": new, "custom": keys} | request


def check_guided(model, request, reply, exact=False):
    """Logprobs, and for a greedy request its tokens. `exact` also runs transformers' `generate`."""
    keys, output = request.get("custom") or {}, reply["output_ids"]
    prompt, scale = request["input_ids"], keys.get("guidance_scale", 1)
    assert reply["meta_info"]["prompt_tokens"] == len(prompt)
    if scale == 1 or not output:
        check_reply(model, request, reply)
        return
    negative, heat = keys["negative_prompt_ids"], request.get("sampling", {}).get("temperature")
    rows = guided_rows(model, prompt, negative, output, scale, heat or 1)
    tolerance = TOLERANCE * max(1, 2 * scale - 1) if GPU else TOLERANCE
    if request.get("return_logprob", True):
        top_k = request.get("top_logprobs_num", 0)
        check_arrays(arrays_of(reply, "output"), rows, output, top_k, tolerance=tolerance)
    if not heat:
        assert (pick(rows, output) >= rows.max(1) - tolerance).all()
        if exact and not GPU:
            assert output == generated(model, prompt, negative, scale, len(output))


def mixed_pairs(count, new, vocab=TINY_VOCAB):
    """Plain and guided requests: several scales, and negative prompts short, long and absent."""
    requests = []
    for index in range(count):
        prompt, scale = random_ids(3 + index * 7 % 31, index, vocab), (3, 1, 0.5, 1.5)[index % 4]
        negative = random_ids((40, 0, 5)[index % 3], 1000 + index, vocab) or None
        extra = ({}, {"top_logprobs_num": 2}, {"return_logprob": False}, {}, {})[index % 5]
        extra |= {"sampling": {"temperature": 0.7}} if index % 7 == 6 else {}
        request = guided(prompt, negative, scale, (new, 1, new, 2, new, new)[index % 6], **extra)
        requests.append(request | {"custom": None} if index % 8 == 5 else request)
    return requests


def check_mixed_pairs(server, model, count, new, vocab=TINY_VOCAB, exact=True):
    """Send `mixed_pairs` at once, check each, and return the guided ones' retractions."""
    requests = mixed_pairs(count, new, vocab)
    replies = server.together(requests)
    for request, reply in zip(requests, replies, strict=True):
        assert len(reply["output_ids"]) == request["new"]
        check_guided(model, request, reply, exact)
    server.flush()
    return sum(
        reply["meta_info"]["num_retractions"]
        for request, reply in zip(requests, replies, strict=True)
        if (request["custom"] or {}).get("guidance_scale", 1) != 1
    )


def check_guided_scoring(server, model, vocab=TINY_VOCAB, **options):
    lengths = [(5, None, 3), (20, 3, 40), (2, 35, 17), (1, 1, 1)]
    items = [
        {
            "context": random_ids(context, index, vocab),
            "negative_context": negative and random_ids(negative, 10 + index, vocab),
            "continuation": random_ids(scored, 20 + index, vocab),
        }
        for index, (context, negative, scored) in enumerate(lengths)
    ]
    options |= {"guidance_scale": 2.5, "temperature": 2, "top_k": 3, "candidate_ids": [4, 5]}
    options["return_entropy"] = True
    reply = server.post("/v1/logprobs", items=items, **options)
    for item, result in zip(items, reply["results"], strict=True):
        rows = guided_rows(model, *item.values(), 2.5, 2)
        check_arrays(result, rows, item["continuation"], 3, [4, 5], 2 * TOLERANCE, options)
    assert reply["usage"]["prompt_tokens"] == sum(c + n for c, _, n in lengths)
