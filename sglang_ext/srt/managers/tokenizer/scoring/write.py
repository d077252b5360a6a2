"""Step 4: each item's result, as views of the arrays that came back, and then the reply."""

import os
import zlib
from itertools import repeat
from typing import Any

import numpy as np

from sglang_ext.api import wire
from sglang_ext.api.errors import Code, ItemError
from sglang_ext.api.results import ARRAYS
from sglang_ext.srt.compat.api import TokenizerManager
from sglang_ext.srt.managers.io_struct import PromptResult
from sglang_ext.srt.managers.tokenizer.scoring.call import Call, bounds_of
from sglang_ext.tokenization import vocabulary


def store(call: Call, items: list[int], result: PromptResult) -> None:
    """Cut the arrays of one prompt, which may be a pack, into the results of its items."""
    call.weights.add(result.weights)
    found, bounds = result.arrays, bounds_of(call.sequences.scored[items])
    arrays = {name: found[name] for name in ARRAYS if name in found}
    arrays |= {name: wire.finite(x) for name, x in arrays.items() if name != "hidden_states"}
    totals = np.add.reduceat(arrays["logprobs"], bounds[:-1], dtype=np.float64)
    is_greedy = np.logical_and.reduceat(found["argmax"] == found["token_ids"], bounds[:-1])
    spans = list(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))
    columns = {name: map(array.__getitem__, spans) for name, array in arrays.items()} | {
        "is_greedy": is_greedy.tolist(),
        "weight_version": repeat(result.weight_version),
        "sum_logprob": totals.clip(wire.LOWEST).tolist(),
    }
    for index, values in zip(items, zip(*columns.values(), strict=False), strict=True):
        call.results[index] = dict(zip(columns, values))  # noqa: B905  (a keyword doubles its time)
    for place in np.flatnonzero(np.isnan(totals)).tolist():
        if result.packed:
            # Attention weighs a neighbour's values by 0, which lets an overflow in them through.
            call.results[items[place]] = None
        elif call.options.on_error == "skip":
            call.fail(items[place], ItemError("the model gave NaN as a logprob", Code.NOT_FINITE))


def reply(call: Call, manager: TokenizerManager, as_json: bool) -> dict[str, Any]:
    """Return the reply. Its arrays are numpy's, unless the call asks for base64 in JSON."""
    options, sequences = call.options, call.sequences
    results = [result or {} for result in call.results]
    is_good, lengths = np.ones(len(results), bool), np.diff(sequences.bounds)
    is_good[list(call.failed)] = False
    lengths[list(call.expanded)] = [len(ids) for ids, _ in call.expanded.values()]
    if options.return_input_ids or options.tokenize_only:
        for index in np.flatnonzero(is_good).tolist():
            ids, positions = call.expanded.get(index) or sequences[index]
            results[index] |= {"input_ids": ids, "positions": positions.astype(np.int32)}
            if options.return_text:
                text = manager.tokenizer.decode(ids[positions].tolist(), skip_special_tokens=False)
                results[index]["text"] = text
    if as_json and options.encoding == "base64":
        results = list(map(wire.encode_arrays, results))
    usage = {
        "prompt_tokens": int(lengths[is_good].sum()),
        "cached_tokens": max(0, call.cached_tokens),
        "scored_tokens": 0 if options.tokenize_only else int(sequences.scored[is_good].sum()),
    }
    found = {"results": results, "usage": usage, "model": _model(manager)}
    found["weights"] = sorted(call.weights)
    if options.tokenize_only:
        checksum = vocabulary.checksum(manager.tokenizer)
        bos = [] if manager.tokenizer is None else manager.ext_encoder.texts.bos
        size = manager.model_config.vocab_size
        found["vocabulary"] = {"size": size, "checksum": checksum, "bos": bos}
    return found


def _model(manager: TokenizerManager) -> dict[str, str | None]:
    """Return what a long run compares from call to call."""
    config, name = manager.model_config, manager.model_path
    template = getattr(manager.tokenizer, "chat_template", None)
    return {
        "name": os.path.realpath(name) if os.path.exists(name) else name,
        "revision": config.revision,
        "dtype": str(config.dtype).removeprefix("torch."),
        "quantization": config.quantization,
        "chat_template": template and f"{zlib.crc32(str(template).encode()):08x}",
    }
