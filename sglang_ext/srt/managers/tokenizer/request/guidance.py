"""Guidance in the tokenizer manager: the negative prompt becomes ids."""

import numpy as np

from sglang_ext.api.params import Params, check_ids
from sglang_ext.srt.compat.api import TokenizedGenerateReqInput, own_attention_fields
from sglang_ext.srt.managers.io_struct import GuidanceRequest
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder


def resolve(
    params: Params, request: TokenizedGenerateReqInput, encoder: ItemEncoder, vocab_size: int
) -> GuidanceRequest | None:
    text, ids = params.negative_prompt, params.negative_prompt_ids
    if text is not None and ids is not None:
        raise ValueError("give at most one of negative_prompt and negative_prompt_ids")
    if ids is not None:
        check_ids(np.array(ids, np.int64), vocab_size, "negative_prompt_ids")
    if params.guidance_scale == 1:
        return None
    for name, used in {
        "beam_width": (request.sampling_params.beam_width or 1) > 1,
        "session_params": request.session_params is not None,
        "input_embeds": request.input_embeds is not None,
        "multi-item scoring": request.multi_item_delimiter_indices is not None,
        "token_indices_to_pool": request.token_indices_to_pool is not None,
        **own_attention_fields(request),
    }.items():
        if used:
            raise ValueError(f"guidance_scale cannot be combined with {name}")
    if text is None and ids is None:
        ids = [request.input_ids[-1]]
    try:
        negative = encoder.prompt(np.array(ids, np.int64) if text is None else text)
    except ValueError as error:
        raise ValueError(f"negative_prompt: {error}") from error
    check_ids(negative, vocab_size, "the negative prompt")
    return GuidanceRequest(params.guidance_scale, negative.tolist())
