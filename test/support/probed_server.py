"""`sglang.launch_server`, with probes in its scheduler, which print what they see.

PROBE=twins runs each kernel's PyTorch twin on the very tensors that the kernel gets, and
PROBE=memory reports the allocator's peak around the fused head. Under PROBE=broken, each warm-up of
a kernel fails. Under PROBE=absent, only the first process has the plugin. Under
PROBE=bypassed, a layer attends without a pack's mask, so a pack's values are wrong. Under
PROBE=ahead, the denoising loop runs ahead as it does with CUDA graphs.
"""

import copy
import functools
import json
import os
import runpy
from unittest import mock

import torch

from sglang_ext.srt import layers
from sglang_ext.srt.layers import attention, device, guidance
from sglang_ext.srt.layers.logprobs.scan import record_layout, records
from sglang_ext.srt.layers.remasking import Canvas, Unmasker
from sglang_ext.srt.layers.thinking import BudgetTable


def report(name, **seen):
    print("\nPROBE", json.dumps({"name": name} | seen), flush=True)


def compare(name, found, expected):
    """The largest gap between floats, and how many integers differ."""
    gap = differing = 0
    for ours, theirs in zip(found, expected, strict=True):
        if ours is None or not ours.numel():
            continue
        if ours.is_floating_point():
            gaps = torch.where(ours == theirs, 0, ours - theirs).abs()
            gap = max(gap, gaps.nan_to_num(torch.inf).max().item())
        else:
            differing += (ours != theirs).sum().item()
    report(name, gap=gap, differing=differing, rows=len(found[0]))


def twin(function, *args, **kwargs):
    with mock.patch.object(device, "KERNEL_DEVICES", set()):
        return function(*args, **kwargs)


def head(original, *args, **kwargs):
    compare("head", found := original(*args, **kwargs), twin(original, *args, **kwargs))
    return found


def step(original, logits, tokens, settings, accepted=None):
    def fields(packed):
        kept = packed[:, 0]
        if accepted is not None:
            kept = packed[torch.arange(packed.shape[1]).to(packed) < accepted.lengths[:, None]]
        data = bytearray(kept.cpu().numpy().tobytes())
        shape = settings.top_k, settings.candidate_ids.shape[1]
        return list(map(torch.tensor, record_layout.unpack(data, *shape).values()))

    call = logits, tokens, settings, accepted
    found, name = original(*call), "step" if accepted is None else "speculative step"
    compare(name, fields(found), fields(twin(original, *call)))
    return found


def mix(original, logits, *args):
    twin(original, expected := logits.clone(), *args)
    original(logits, *args)
    compare("guidance", [logits], [expected])


def force(original, table, logits, *args):
    twin(original, other := copy.deepcopy(table), expected := logits.clone(), *args)
    original(table, logits, *args)
    compare("budget", [logits, table.words], [expected, other.words])


def unmask(original, unmasker, logits, tokens, *args):
    from sglang_ext.srt.layers.remasking import reference

    with mock.patch.object(unmasker, "_backend", reference):
        expected = original(unmasker, logits, tokens.clone(), *args)
    found = original(unmasker, logits, tokens, *args)
    same = found[..., 0] == expected[..., 0]
    logprobs = (each[..., 1].view(torch.float32)[same] for each in (found, expected))
    compare("remasking", *zip((found[..., 0], expected[..., 0]), logprobs, strict=True))
    return found


def peak_memory(original, *args, **kwargs):
    before, found = torch.cuda.max_memory_reserved(), original(*args, **kwargs)
    report("memory", before=before, after=torch.cuda.max_memory_reserved())
    return found


def broken(*_):
    raise RuntimeError("no kernel image is available")


def bypass_the_backend(*_):
    from sglang_ext.srt.managers.scheduler.runtime import Runtime

    packing = Runtime.current.packing
    layer, backend = packing.layers[-1], packing.runner.attn_backend

    def attend(q, k, v, batch, **options):
        k, v = (each.view(len(q), layer.tp_k_head_num, -1) for each in (k, v))
        return type(backend).forward(backend, q, k, v, layer, batch, **options)

    layer.forward = attend


def take_the_lead(*_):
    from sglang_ext.srt.managers.scheduler.runtime import Runtime

    Runtime.current.remasking.lead = 4


PROBES = {
    "twins": [
        (layers, "fused_logprobs", head),
        (records, "step_records", step),
        (guidance, "mix_pairs", mix),
        (BudgetTable, "force", force),
        (Unmasker, "__call__", unmask),
    ],
    "memory": [(layers, "fused_logprobs", peak_memory)],
    "broken": [(owner, "warm_up", broken) for owner in (records, guidance, BudgetTable)],
    "absent": [],
    "bypassed": [(attention, "warm_up", bypass_the_backend)],
    "ahead": [(Canvas, "warm_up", take_the_lead)],
}
# SGLang's processes import this module anew, as their main module.
for owner, name, probe in PROBES[os.environ["PROBE"]]:
    probed = functools.partial(probe, getattr(owner, name))
    setattr(owner, name, lambda *args, probed=probed, **kwargs: probed(*args, **kwargs))

if __name__ == "__main__":
    if os.environ["PROBE"] == "absent":
        from sglang.srt.plugins import load_plugins

        load_plugins()
        os.environ["SGLANG_EXT_DISABLE"] = "1"
    runpy.run_module("sglang.launch_server", run_name="__main__")
