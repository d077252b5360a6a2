"""A thinking budget in plain Python, from the whole history, and checks of a server against it."""

import numpy as np

from support.checkpoints import END_THINK, THINK, TOOL_CALL
from support.harness import GPU, TOLERANCE
from support.scored import arrays_of, close, reference


def forced_tokens(prompt, output, budget, start, ends, close, assumed_open=False):
    """What is forced at each output position and the one after, or None; and the closes begun."""
    history, forced, closes, owed = [*prompt, *output], [], 0, []
    starts = [
        n for n in range(len(prompt) + 1) if n >= len(start) and prompt[n - len(start) : n] == start
    ]
    since, is_open = max(starts, default=0), bool(starts)
    for n in range(since, len(history) + 1):
        seen = history[since:n]
        if owed:
            owed = owed[1:]
            since, is_open = (since, True) if owed else (n, False)
        elif any(
            seen[-len(marker) :] == marker for marker in ([*ends, close] if is_open else [start])
        ):
            since, is_open = n, not is_open
        if n == len(prompt) and assumed_open and not is_open:
            since, is_open = n, True
        if n >= len(prompt):
            if is_open and not owed and n - since >= budget:
                begun = max(
                    j
                    for j in range(len(close))
                    if j <= n - since and history[n - j : n] == close[:j]
                )
                owed, closes = close[begun:], closes + (n < len(history))
            forced.append(owed[0] if owed else None)
    return forced, closes


def budgeted(prompt, budget, new, **keys):
    return {"input_ids": prompt, "new": new, "custom": {"thinking_token_budget": budget} | keys}


def check_budgeted(model, request, reply, rows=None, **ids):
    """Forced tokens are exactly the contract's, and all others are the model's greedy choice."""
    keys, prompt, output = request["custom"], request["input_ids"], reply["output_ids"]
    end = ids.get("end", keys.get("thinking_end", [END_THINK]))
    exits = ids.get("exits", [[token] for token in keys.get("thinking_exits", [TOOL_CALL])])
    forced, closes = forced_tokens(
        prompt, output, keys["thinking_token_budget"],
        ids.get("start", keys.get("thinking_start", [THINK])), [end, *exits],
        ids.get("close", keys.get("thinking_close", end)), request.get("require_reasoning", False),
    )  # fmt: skip
    assert len(output) == request["new"] and reply["meta_info"]["thinking_forced"] == closes
    rows = reference(model, prompt, output) if rows is None else rows
    free = np.array([token is None for token in forced[:-1]])
    assert [token for token, due in zip(output, forced, strict=False) if due is not None] == [
        due for due in forced[:-1] if due is not None
    ]
    own = rows[np.arange(len(output)), output]
    if not request.get("sampling", {}).get("temperature"):
        assert (own >= rows.max(1) - (TOLERANCE if GPU else 0))[free].all()
        if request.get("return_logprob", True):
            close(arrays_of(reply, "output")["logprobs"], np.where(free, own, 0))
    return closes


def check_budgets(server, model):
    """For a server of the tiny model with `--reasoning-parser qwen3`. Returns every `meta_info`."""
    repeats, long_close = [5, 6, 7, 5, 6, 7, 5, 6, THINK], [8, 9, END_THINK, 10, 11, 12]
    own = server.generate(repeats, new=12, return_logprob=False)["output_ids"]
    requests = [budgeted(repeats, budget, 14) for budget in range(10)] + [
        budgeted([THINK, 5, END_THINK, 6, THINK], 4, 8),
        budgeted([THINK, *range(3, 203), THINK], 8, 12),
        budgeted([THINK, 5, 6, 7, 8, 9], 3, 4),
        budgeted([THINK, 5, TOOL_CALL, 6], 2, 8),
        budgeted([5, 6], 3, 8) | {"require_reasoning": True},
        budgeted(repeats, 4, 16, thinking_close=long_close),
        budgeted(repeats, 5, 16, thinking_close=long_close) | {"sampling": {"temperature": 0.7}},
        # Markers made of the model's own tokens: it opens, begins the close, and closes by itself.
        budgeted(repeats, 3, 12, thinking_start=[THINK, *own[:2]]),
        budgeted(repeats, 5, 12, thinking_close=[*own[3:5], 8, END_THINK]),
        budgeted(repeats, 8, 12, thinking_end=own[2:4]),
    ]
    metas = []
    for logprobs in True, False, True:  # NGRAM learns from the first round
        requests = [request | {"return_logprob": logprobs} for request in requests]
        replies = server.together(requests)
        closes = [check_budgeted(model, *pair) for pair in zip(requests, replies, strict=True)]
        assert [reply["output_ids"].index(END_THINK) for reply in replies[:10]] == list(range(10))
        if not GPU:
            assert closes == [1] * 13 + [0] + [1] * 5 + [0]
            assert replies[-2]["output_ids"][3:7] == [*own[3:5], 8, END_THINK]
        metas += [reply["meta_info"] for reply in replies]
    biased = budgeted(repeats, 3, 6) | {"sampling": {"logit_bias": {"12": 100}}}
    output = server.generate(**biased, return_logprob=False)["output_ids"]
    assert output == [12, 12, 12, END_THINK, 12, 12]
    return metas


def check_budgets_by_ids(server, model):
    """For any server, with or without a tokenizer."""
    keys = {"thinking_start": [7, 8], "thinking_end": [9], "thinking_close": [10, 9, 11]}
    requests = [budgeted([*range(20, 20 + 5 * n), 7, 8], n, 10, **keys) for n in range(6)]
    for request, reply in zip(requests, server.together(requests), strict=True):
        assert check_budgeted(model, request, reply, exits=[]) == 1
    # Without logprobs, a batch takes another path. The last request has no budget.
    bare = [request | {"return_logprob": False} for request in requests]
    *replies, free = server.together([*bare, bare[0] | {"custom": None}])
    for request, reply in zip(bare, replies, strict=True):
        assert check_budgeted(model, request, reply, exits=[]) == 1
    rows = reference(model, bare[0]["input_ids"], free["output_ids"])
    assert (rows[np.arange(10), free["output_ids"]] >= rows.max(1) - TOLERANCE).all()


def check_budget_with_a_grammar(server):
    request = budgeted([5, 6, THINK], 5, 30) | {"require_reasoning": True}
    request["sampling"] = {"regex": "(yes|no)!", "ignore_eos": False}
    for logprobs in True, False:
        reply = server.generate(**request, return_logprob=logprobs)
        assert reply["output_ids"].index(END_THINK) == 5
        assert reply["text"].partition("</think>")[2] in ("yes!", "no!")
    # A stop token that `min_new_tokens` masks is forced all the same.
    masked = {"min_new_tokens": 6, "stop_token_ids": [END_THINK], "ignore_eos": False}
    request = budgeted([5, THINK], 2, 8) | {"sampling": masked | {"temperature": 0.7}}
    assert server.generate(**request, return_logprob=False)["output_ids"][2] == END_THINK
    reply = server.generate(**request)
    assert reply["output_ids"][2] == END_THINK
    assert arrays_of(reply, "output")["logprobs"][2] == 0
