"""Logprobs in transformers, and checks of a server against them."""

import functools

import numpy as np
import torch
import transformers

from sglang_ext import score
from support.checkpoints import TINY_VOCAB
from support.harness import TOLERANCE

EXTRAS = {"return_entropy": True, "return_ranks": True}


@functools.lru_cache(maxsize=3)
def load(name):
    """Only eager attention applies a softcap."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


@torch.no_grad()
def logits(model, ids):
    """Row i gives the token after `ids[i]`."""
    model = load(model) if isinstance(model, str) else model
    return model(torch.tensor([list(ids)])).logits[0].double()


def reference(model, context, continuation, temperature=1.0):
    """Logprobs [n, V] at the continuation's positions."""
    rows = logits(model, [*context, *continuation[:-1]])[len(context) - 1 :]
    return (rows / temperature).log_softmax(1).numpy()


@torch.no_grad()
def head_inputs(model, context, continuation):
    """The hidden states [n, H] from which the continuation's tokens are scored."""
    ids = torch.tensor([[*context, *continuation[:-1]]])
    return load(model).base_model(ids).last_hidden_state[0, len(context) - 1 :].numpy()


def check_hidden_states(server, model, count=3, length=40, tolerance=TOLERANCE):
    """So many items' states, through the client."""
    rows = [random_ids(length + item % 3, item) for item in range(count)]
    items = [{"context": ids[:2], "continuation": ids[2:]} for ids in rows]
    for ids, found in zip(rows, score(server.url, items, return_hidden_states=True), strict=True):
        assert found.hidden_states.dtype == np.float32
        close(found.hidden_states, head_inputs(model, ids[:2], ids[2:]), tolerance)


def pick(rows, ids):
    ids = np.asarray(ids)
    return np.take_along_axis(rows, ids.reshape(len(rows), -1), 1).reshape(ids.shape)


def close(actual, expected, tolerance=TOLERANCE):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def check_arrays(arrays, rows, ids, top_k=0, candidates=None, tolerance=TOLERANCE, asked=()):
    """Every array, against reference `rows`. `asked` holds the options of the request."""
    for name in "entropy", "ranks":
        assert f"return_{name}" not in asked or arrays.get(name) is not None, f"{name} is missing"
    assert list(arrays["token_ids"]) == list(ids)
    near = functools.partial(close, tolerance=tolerance)
    own = pick(rows, ids)
    near(arrays["logprobs"], own)
    if top_k:
        best = -np.sort(-rows)[:, :top_k]
        near(arrays["top_logprobs"], best)
        near(pick(rows, arrays["top_ids"]), best)
        assert all(len(set(row)) == top_k for row in arrays["top_ids"])
    if candidates is not None:
        each = np.broadcast_to(candidates, (len(rows), np.shape(candidates)[-1]))
        near(arrays["candidate_logprobs"], pick(rows, each))
    if arrays.get("entropy") is not None:
        near(arrays["entropy"], torch.special.entr(torch.tensor(rows).exp()).sum(1))
    if arrays.get("ranks") is not None:
        least, most = ((rows > own[:, None] + margin).sum(1) for margin in (tolerance, -tolerance))
        assert (least + 1 <= arrays["ranks"]).all() and (arrays["ranks"] <= most).all()


def arrays_of(reply, side):
    """The `"input"` or `"output"` side of a reply as arrays, whichever form it came in."""
    meta = reply["meta_info"]
    if "logprob_arrays" in meta:
        return meta["logprob_arrays"]["prompt" if side == "input" else "output"]
    skip = int(side == "input")
    tokens, top, chosen = (
        meta.get(f"{side}_{kind}_logprobs", [])[skip:] for kind in ("token", "top", "token_ids")
    )
    return {
        "token_ids": [entry[1] for entry in tokens],
        "logprobs": [entry[0] for entry in tokens],
        "top_ids": [[entry[1] for entry in row] for row in top],
        "top_logprobs": [[entry[0] for entry in row] for row in top],
        "candidate_logprobs": [[entry[0] for entry in row or ()] for row in chosen],
    }


def logprob_fields(reply):
    if isinstance(reply, list):
        return [logprob_fields(part) for part in reply]
    return {key: value for key, value in reply["meta_info"].items() if "logprob" in key}


def check_reply(model, request, reply):
    """Both sides of the reply to `Server.generate(**request)`, against transformers."""
    prompt, output, meta = request["input_ids"], reply["output_ids"], reply["meta_info"]
    if not request.get("return_logprob", True):
        assert not [key for key in meta if "logprob" in key or key.startswith("_ext")]
        return
    shape = request.get("top_logprobs_num", 0), request.get("token_ids_logprob")
    custom = request.get("custom") or {}
    if (start := request.get("logprob_start_len", -1)) >= 0:
        scored = prompt[start + 1 :]
        rows = reference(model, prompt[: start + 1], scored, custom.get("prompt_temperature", 1))
        check_arrays(arrays_of(reply, "input"), rows, scored, *shape, asked=custom)
    if output:
        sampling = request.get("sampling", {})
        heat = 1 if sampling.get("top_k") == 1 else sampling.get("temperature") or 1
        rows = reference(model, prompt, output, heat)
        check_arrays(arrays_of(reply, "output"), rows, output, *shape, asked=custom)


def random_ids(length, seed, vocab=TINY_VOCAB):
    return np.random.default_rng(seed).integers(3, vocab, length).tolist()


def mixed_requests(count, new, vocab=TINY_VOCAB):
    """Prompts of different lengths; lists, arrays and nothing; greedy and sampled; several k."""
    arrays = {"logprob_arrays": True} | EXTRAS
    kinds = [
        {"logprob_start_len": 0},
        {"logprob_start_len": 0, "top_logprobs_num": 3, "custom": arrays},
        {"return_logprob": False},
        {"logprob_start_len": 2, "top_logprobs_num": 5, "token_ids_logprob": [1, vocab - 1]},
        {"top_logprobs_num": 2, "sampling": {"temperature": 0.7}},
        {
            "logprob_start_len": 1,
            "token_ids_logprob": [7],
            "custom": arrays | {"prompt_temperature": 2},
            "sampling": {"temperature": 0.7},
        },
        {"logprob_start_len": 0, "top_logprobs_num": 2, "new": 0},
    ]
    return [
        {"input_ids": random_ids(5 + index, index, vocab), "new": new} | kinds[index % len(kinds)]
        for index in range(count)
    ]


def check_mixed(server, model, count, new, vocab=TINY_VOCAB):
    """Send `mixed_requests` at once, check each, and return their `meta_info`."""
    requests = mixed_requests(count, new, vocab)
    replies = server.together(requests)
    for request, reply in zip(requests, replies, strict=True):
        assert len(reply["output_ids"]) == request["new"]
        check_reply(model, request, reply)
    return [reply["meta_info"] for reply in replies]
