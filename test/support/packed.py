"""Large calls of short items, and checks of them against transformers."""

import re

import numpy as np

from support.checkpoints import TINY_VOCAB
from support.scored import EXTRAS, check_arrays, reference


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
