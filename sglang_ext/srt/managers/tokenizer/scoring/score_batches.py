"""How a scoring call is cut into requests for SGLang."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sglang_ext.srt.managers.tokenizer.scoring.score_prompts import Prompt

# A part is sent without a pause, so it must be short enough not to hold up the event loop.
_PART_ITEMS = 64
# So many items of one context go to one replica. More would leave the other replicas idle.
_GROUP_ITEMS = 16


class Part(NamedTuple):
    prompts: list[Prompt]
    replica: int | None  # None leaves the choice to SGLang


def split_call(
    prompts: list[Prompt], chunk_tokens: int, replicas: int, most_items: int
) -> list[Part]:
    """A prefill chunk's worth at a time, so the model starts while the rest is still being sent.

    Items of one context lie together and share a replica, whose prefix cache then serves them all.
    """
    groups: dict[bytes, list[Prompt]] = defaultdict(list)
    alone = [Part([prompt], None) for prompt in prompts if prompt.image_fields]
    for prompt in prompts:
        if not prompt.image_fields:
            groups[prompt.input_ids[: prompt.logprob_start_len].tobytes()].append(prompt)
    lanes: dict[int | None, list[Prompt]] = defaultdict(list)
    turn = 0
    for context, group in groups.items():
        for start in range(0, len(group), _GROUP_ITEMS):
            pinned = replicas > 1 and bool(context) and len(group) > 1
            lanes[turn % replicas if pinned else None] += group[start : start + _GROUP_ITEMS]
            turn += pinned
    cut = [
        (place, Part(part, replica))
        for replica, lane in lanes.items()
        for place, part in enumerate(_cut(lane, chunk_tokens, min(most_items, _PART_ITEMS)))
    ]
    return alone + [part for _, part in sorted(cut, key=lambda entry: entry[0])]


def _cut(prompts: list[Prompt], enough: int, most: int) -> Iterator[list[Prompt]]:
    start = tokens = 0
    for stop, prompt in enumerate(prompts, 1):
        tokens += len(prompt.input_ids)
        if tokens >= enough or stop - start == most or stop == len(prompts):
            yield prompts[start:stop]
            start, tokens = stop, 0
