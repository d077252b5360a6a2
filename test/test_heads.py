"""`load_head` against the logits of transformers' own models."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support.architectures import tiny_model
from support.checkpoints import reconfigure
from support.harness import GPT2
from transformers.models.auto import modeling_auto

from sglang_ext import load_head
from sglang_ext.api import wire

SMALL = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def saved(folder, kind="llama", shard="50GB", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if (bias := model.get_output_embeddings().bias) is not None:
        bias.data.normal_()
    model.save_pretrained(folder, max_shard_size=shard)
    return model


@torch.no_grad()
def check(head, model):
    ids = torch.arange(3, 9)[None]
    inputs, layer = [], model.get_output_embeddings()
    with layer.register_forward_pre_hook(lambda _, given: inputs.extend(given)):
        expected = model(ids, use_cache=False).logits
    logits = inputs[-1] @ head.weight.T
    logits = (logits if head.bias is None else logits + head.bias) * head.logit_scale
    if head.softcap:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 4.0}),
        ("gpt_neox", {}),
        ("phi", {}),
        ("recurrent_gemma", {"logits_soft_cap": 3.0, "lru_width": 32, "num_hidden_layers": 3}),
        ("mpt", {"logit_scale": "inv_sqrt_d_model"}),
    ],
)
def test_kinds_of_heads(tmp_path, kind, options):
    model = saved(tmp_path, kind, **options)
    check(load_head(tmp_path), model)


def test_every_causal_architecture_is_exact_or_refused(tmp_path):
    """Each gets odd values for whatever its config calls a scale or a cap."""
    counts = Counter()
    for kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if (model := tiny_model(kind, tmp_path / kind)) is None:
            counts["not built"] += 1
            continue
        try:
            head = load_head(tmp_path / kind)
        except ValueError:
            counts["refused"] += 1
            continue
        check(head, model)
        counts["exact"] += 1
    print(counts)
    assert counts["exact"] > 135 and counts["refused"] < 30


def test_a_stored_head_counts_though_the_config_ties_it(tmp_path):
    model = saved(tmp_path)
    reconfigure(tmp_path, tie_word_embeddings=True)
    check(load_head(tmp_path), model)


def test_a_key_that_the_config_omits_has_its_classs_default(tmp_path):
    model, path = saved(tmp_path, "gemma2"), tmp_path / "config.json"
    config = json.loads(path.read_text())
    assert config.pop("final_logit_softcapping") == 30
    path.write_text(json.dumps(config))
    check(head := load_head(tmp_path), model)
    assert head.softcap == 30


@pytest.mark.parametrize(
    "changes", [{"architectures": ["NormHeadForCausalLM"]}, {"model_type": "own"}]
)
def test_a_model_that_transformers_lacks_is_refused(tmp_path, changes):
    saved(tmp_path)
    reconfigure(tmp_path, **changes)
    with pytest.raises(ValueError, match="cannot be loaded by itself"):
        load_head(tmp_path)


def test_a_name_on_the_hub():
    check(load_head(GPT2), transformers.AutoModelForCausalLM.from_pretrained(GPT2))


def test_no_other_shard_is_needed(tmp_path):
    model = saved(tmp_path, shard="8KB")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(files.values()) - {files["lm_head.weight"]}
    for name in others:
        (tmp_path / name).unlink()
    assert others
    check(load_head(str(tmp_path)), model)
    assert load_head(tmp_path, dtype=torch.bfloat16).weight.dtype == torch.bfloat16


def test_a_pickled_checkpoint(tmp_path):
    model = saved(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"no model\.safetensors"):
        load_head(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    check(load_head(tmp_path), model)


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["weight", "weight_scale"], "quantised"), (["qweight"], "quantised"), ([], "no tensor")],
)
def test_a_head_that_is_not_plain_is_refused(tmp_path, names, cause):
    saved(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    weight = tensors.pop("lm_head.weight")
    tensors |= {f"lm_head.{name}": weight.clone() for name in names}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=cause):
        load_head(tmp_path)


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=2, max_size=2))
def test_bfloat16_travels_as_it_is_and_arrives_as_float32(values):
    tensor = torch.tensor([values]).bfloat16()
    sent = wire.encode(tensor.view(torch.int16).numpy().view(wire.BFLOAT16))
    assert (sent["dtype"], sent["shape"]) == ("bfloat16", [1, 2])
    found = wire.decode_arrays({"hidden_states": sent})["hidden_states"]
    np.testing.assert_array_equal(found, tensor.float().numpy(), strict=True)
