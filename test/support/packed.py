"""Large calls of short items, and checks of them against transformers."""

import re

import numpy as np

from support.checkpoints import TINY_VOCAB
from support.guided import guided_rows
from support.harness import TOLERANCE
from support.scored import EXTRAS, check_arrays, random_ids, reference


def bulk_items(seed, count=80, longest=12, vocab=TINY_VOCAB):
    """Contexts that are equal, that begin alike, and that have one token. Ids repeat often."""
    random = np.random.default_rng(seed)

    def ids(most):
        return random.choice([3, 4, 5, vocab - 1], random.integers(1, most + 1)).tolist()

    contexts = [ids(1)]
    for _ in range(count // 3):
        start = contexts[random.integers(len(contexts))][: random.integers(longest // 2)]
        contexts.append(start + ids(longest // 4))
    return [
        {"context": contexts[random.integers(len(contexts))], "continuation": ids(longest // 3)}
        for _ in range(count)
    ]


def requests_in(server, work):
    """What `work` returns, and how many requests the schedulers prefill for it."""
    before = len(server.log())
    result = work()
    server.flush()
    return result, sum(map(int, re.findall(r"#new-seq: (\d+)", server.log()[before:])))


def check_bulk(server, model, packed=True, longest=12, vocab=TINY_VOCAB, **options):
    """One call with every option. `packed` says whether it must take few requests, or one each."""
    items = bulk_items(0, 80, longest, vocab)
    body = {"top_k": 3, "candidate_ids": [4, vocab - 1], "temperature": 2} | EXTRAS | options
    reply, requests = requests_in(server, lambda: server.post("/v1/logprobs", items=items, **body))
    for item, result in zip(items, reply["results"], strict=True):
        rows = reference(model, item["context"], item["continuation"], 2)
        check_arrays(result, rows, item["continuation"], 3, [4, vocab - 1], asked=body)
    assert packed is None or (requests < len(items)) == packed
    return reply


def check_guided_bulk(server, model, packed=True):
    """Negative contexts are absent, short, and in two items too long to be packed."""
    items = bulk_items(1)
    for index, item in enumerate(items):
        length = 140 if index % 40 == 7 else (0, 1, 5)[index % 3]
        item["negative_context"] = random_ids(length, index) or None
    body = {"items": items, "guidance_scale": 2.5, "top_k": 3}
    reply, requests = requests_in(server, lambda: server.post("/v1/logprobs", **body))
    for item, result in zip(items, reply["results"], strict=True):
        context, continuation, negative = item.values()
        rows = guided_rows(model, context, negative, continuation, 2.5)
        check_arrays(result, rows, continuation, 3, tolerance=4 * TOLERANCE)
    assert (requests < len(items)) == packed


def questions(count, root, length, choices=4):
    """Questions that begin with `root` tokens in common, and their choices of four tokens."""
    return [
        {
            "context": [*random_ids(root, 0), 3 + question, *random_ids(length - 1, question + 1)],
            "continuation": random_ids(4, 1000 + question * choices + choice),
        }
        for question in range(count)
        for choice in range(choices)
    ]


def computed_for(server, model, items):
    """How many tokens the model computes for a call, whose results and usage are checked."""
    replies = []
    computed = server.prefilled(lambda: replies.append(server.post("/v1/logprobs", items=items)))
    [reply] = replies
    for item, result in zip(items, reply["results"], strict=True):
        check_arrays(result, reference(model, *item.values()), item["continuation"])
    usage = reply["usage"]  # an item's last token is never fed
    assert usage["prompt_tokens"] - len(items) - usage["cached_tokens"] == computed
    return computed


def check_neighbours(server, items):
    """Other tokens in one item change its result, and no other."""
    changed = [items[0] | {"continuation": [7] * len(items[0]["continuation"])}, *items[1:]]
    first, second = (
        [result["logprobs"] for result in server.post("/v1/logprobs", items=each)["results"]]
        for each in (items, changed)
    )
    assert first[0] != second[0]
    np.testing.assert_allclose(first[1:], second[1:], atol=TOLERANCE / 10, rtol=0)
