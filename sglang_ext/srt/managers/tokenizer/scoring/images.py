"""An item with images, whose length is known only once SGLang's processor has seen them.

The processor gets the item up to the first scored token after its last image. The rest is appended
as the ids that it already is, since encoding it again could change them.
"""

from typing import Any

import numpy as np
import torch

from sglang_ext.srt.compat.api import TransformersAutoMultimodalProcessor
from sglang_ext.srt.managers.tokenizer.encoder import Images, ItemEncoder


def request_fields(item: np.ndarray, images: Images, encoder: ItemEncoder) -> dict[str, Any]:
    """Return the fields of a `/generate` whose prompt is the processor's share of the item."""
    manager, ids = encoder.manager, item[: images.end].tolist()
    if isinstance(manager.mm_processor, TransformersAutoMultimodalProcessor):
        # It takes only text, and adds BOS even to a text that has it.
        bos = encoder.texts.bos
        ids = ids[len(bos) :] if ids[: len(bos)] == bos else ids
    elif images.as_ids:
        return {"input_ids": ids, "image_data": images.data}
    text = manager.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return {"text": text, "image_data": images.data}


def expanded(
    ids: np.ndarray, positions: np.ndarray, end: int, processed: list[int], media: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return an item's ids and positions, with the processor's ids in place of the first `end`."""
    if media is None or not media.mm_items:
        raise ValueError("the context has no placeholder for an image")
    if media.im_token_id is not None and media.im_token_id in ids[end:]:
        raise ValueError("an image's placeholder belongs in the context, and cannot be scored")
    early = positions[positions < end]
    runs = np.split(early, np.flatnonzero(np.diff(early) > 1) + 1) if len(early) else []
    moved = [run + _shift(run, ids[:end], processed) for run in runs]
    moved.append(positions[len(early) :] + len(processed) - end)
    return np.concatenate([np.array(processed, np.int32), ids[end:]]), np.concatenate(moved)


def _shift(run: np.ndarray, before: np.ndarray, after: list[int]) -> int:
    """Return how far a turn has moved. Where its ids occur several times, their order decides."""

    def occurrences(ids: list[int]) -> list[int]:
        return [
            start
            for start, token in enumerate(ids)
            if token == turn[0] and ids[start : start + len(turn)] == turn
        ]

    turn = before[run].tolist()
    old, new = occurrences(before.tolist()), occurrences(after)
    if len(old) != len(new):
        raise ValueError("a turn before an image cannot be located in the processor's ids")
    return new[old.index(run[0])] - int(run[0])


def append_text(media: Any, ids: list[int]) -> None:
    """Lengthen what the processor gave for each token."""
    if media.padded_input_ids is not None:
        media.padded_input_ids = [*media.padded_input_ids, *ids]
    if (rotary := media.mrope_positions) is not None:
        further = rotary.max() + 1 + torch.arange(len(ids), device=rotary.device)
        media.mrope_positions = torch.cat([rotary, further.expand(len(rotary), -1)], 1)
    if media.token_type_ids is not None:
        types = torch.as_tensor(media.token_type_ids).flatten()
        media.token_type_ids = torch.cat([types, types.new_zeros(len(ids))])
