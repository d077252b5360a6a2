"""Tiny draft models of the kinds that read a target's hidden states."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import TINY_VOCAB, tiny_llama
from support.scored import load

CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
FAVOURITE = 12  # the token that a block draft always proposes


def tally(metas):
    """How many drafts were accepted, and how many rejected."""
    accepted, proposed = (
        sum(m.get(f"spec_num_{kind}_drafts", 0) for m in metas) for kind in ("correct", "proposed")
    )
    return accepted, proposed - accepted


def _layer(prefix, inputs):
    """The shapes of a layer of `tiny_llama`'s width."""
    rows = {"q": 256, "k": 128, "v": 128}
    shapes = {f"self_attn.{name}_proj": (size, inputs) for name, size in rows.items()}
    others = "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    shapes |= dict.fromkeys(others, (256, 256))
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _save(folder, config, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    save_file({f"{name}.weight": w for name, w in weights.items()}, folder / "model.safetensors")
    return folder


def deeper_copy(folder, target):
    """A model of its own shape that mostly agrees with `target`: it has a third, faint layer."""
    model = transformers.LlamaForCausalLM.from_pretrained(tiny_llama(folder, num_hidden_layers=3))
    model.load_state_dict(load(target).state_dict(), strict=False)
    extra = model.model.layers[2]
    for output in extra.self_attn.o_proj, extra.mlp.down_proj:
        output.weight.data *= 0.1
    model.save_pretrained(folder)
    return folder


def random_eagle3(folder, target):
    config = load(target).config.to_dict() | {"num_hidden_layers": 1}
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": TINY_VOCAB}
    shapes = {"fc": (256, 768), "lm_head": (TINY_VOCAB, 256)} | _layer("midlayer", 512)
    torch.manual_seed(0)
    return _save(folder, config, {name: torch.randn(shape) / 20 for name, shape in shapes.items()})


def random_eagle(folder, target):
    config = load(target).config.to_dict() | {"num_hidden_layers": 1}
    config |= {"architectures": ["LlamaForCausalLMEagle"]}
    shapes = {"fc": (256, 512)} | _layer("layers.0", 256)
    torch.manual_seed(0)
    return _save(folder, config, {name: torch.randn(shape) / 20 for name, shape in shapes.items()})


def add_mtp(target):
    """Add a draft to `tiny_qwen3_5`. It passes the last token's embedding to the target's head."""
    stored = load_file(path := f"{target}/model.safetensors")
    last = "model.language_model.layers.3."
    for name in [name for name in stored if name.startswith(last)]:
        stored[name.replace(last, "mtp.layers.0.")] = torch.zeros_like(stored[name])
    for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        stored[f"mtp.{norm}.weight"] = torch.zeros(128, dtype=torch.bfloat16)
    stored["mtp.fc.weight"] = torch.eye(128, 256, dtype=torch.bfloat16)
    stored["model.language_model.embed_tokens.weight"] *= 30  # so that the target often agrees
    save_file(stored, path, {"format": "pt"})
    return target


def gemma4_assistant(folder, target):
    """Gemma 4's draft, whose layers do nothing. It proposes the last token again."""
    theirs = load(target)
    text = theirs.config.to_dict() | {"num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text["layer_types"], width = text["layer_types"][:2], text["hidden_size"]
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=width)
    model = transformers.Gemma4AssistantForCausalLM(config).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
    model.pre_projection.weight.copy_(torch.eye(width, 2 * width))
    model.lm_head.weight.copy_(theirs.lm_head.weight)
    model.bfloat16().save_pretrained(folder)
    return folder


def block_draft(folder, algorithm):
    """A target, and a DFLASH or DSPARK draft whose layer does nothing.

    The draft's input is FAVOURITE's embedding, which the target's head maps to that same token.
    """
    target = tiny_llama(folder / "target", num_hidden_layers=4)
    stored = load_file(path := f"{target}/model.safetensors")
    stored["lm_head.weight"][FAVOURITE] = stored["model.embed_tokens.weight"][FAVOURITE] * 0.3
    stored["model.embed_tokens.weight"][FAVOURITE] *= 30  # so the target repeats it too
    save_file(stored, path, {"format": "pt"})

    config = load(target).config.to_dict() | {
        "model_type": "qwen3", "num_hidden_layers": 1, "num_target_layers": 4, "block_size": 4,
        "dflash_config": {"target_layer_ids": [1], "mask_token_id": FAVOURITE},
        "architectures": ["DFlashDraftModel"],
    }  # fmt: skip
    shapes = {"fc": (256, 256)} | _layer("layers.0", 256)
    if algorithm == "DSPARK":
        config |= {"markov_rank": 16, "markov_head_type": "vanilla"}
        config |= {"architectures": ["Qwen3DSparkModel"], "enable_confidence_head": False}
        shapes |= {f"markov_head.markov_w{n}": (TINY_VOCAB, 16) for n in (1, 2)}
    norms = ["norm", "hidden_norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    weights = {name: torch.zeros(shape) for name, shape in shapes.items()}
    weights |= {name: torch.ones(256) for name in norms}
    weights |= {f"layers.0.self_attn.{name}_norm": torch.ones(64) for name in "qk"}
    return target, _save(folder / "draft", config, weights)
