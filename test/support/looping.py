"""The rule of `thinking_loop_repeats` in plain Python, and a check of a server against it."""

from support.checkpoints import END_THINK, THINK

CLOSE = [8, 9, END_THINK, 10, 11]


def ends_in_a_loop(block, repeats):
    for length in range(1, min(512, len(block) // repeats) + 1):
        copies = max(repeats, -(-64 // length))
        if block[-length * copies :] == block[-length:] * copies:
            return True
    return False


def first_loop(opening, output, repeats):
    """After how many output tokens the block first ends in a loop, if it ever does."""
    stops = range(len(output) + 1)
    return next((n for n in stops if ends_in_a_loop(opening + output[:n], repeats)), None)


def check_loops(server):
    """For a server of the tiny model with `--reasoning-parser qwen3`. Returns every `meta_info`."""
    never = dict.fromkeys(map(str, (THINK, END_THINK, END_THINK + 1)), -100)
    few = {"logit_bias": {"12": 100, "13": 100}}  # the greedy choice between two soon cycles
    cases = [
        ([], {"logit_bias": {"12": 100}}, 3),
        ([12] * 50, {"logit_bias": {"12": 100}}, 70),
        ([5, 6, 7] * 22, {"logit_bias": never}, 3),
        ([5], few, 4),
        ([5], few | {"temperature": 50, "top_k": 2}, 3),
        ([6], {"logit_bias": never, "temperature": 2}, 3),
    ]
    keys = {"thinking_close": CLOSE}
    requests = [
        {"input_ids": [4, THINK, *opening], "new": 140, "sampling": sampling}
        | {"custom": keys | {"thinking_loop_repeats": repeats}}
        for opening, sampling, repeats in cases
    ]
    closed = requests[0] | {"input_ids": [4]}
    *replies, outside = server.together([*requests, closed])
    assert outside["output_ids"] == [12] * 140 and outside["meta_info"]["thinking_forced"] == 0
    for (opening, _, repeats), reply in zip(cases, replies, strict=True):
        output, forced = reply["output_ids"], reply["meta_info"]["thinking_forced"]
        due = first_loop(opening, output, repeats)
        if END_THINK in output:
            begun = output.index(END_THINK) - 2
            assert due <= begun <= due + 64 and forced == 1
            assert output[begun : begun + 5] == CLOSE[: len(output) - begun]
        else:
            assert (due is None and forced == 0) or due + 64 + 3 > len(output)
    assert [reply["meta_info"]["thinking_forced"] for reply in replies[:3]] == [1] * 3
    assert replies[-1]["meta_info"]["thinking_forced"] == 0
    return [reply["meta_info"] for reply in replies]
