"""A tiny model of any architecture of transformers, by shrinking its default config."""

import contextlib
import re
import warnings

import torch
import transformers

_SIZES = {
    r"(.*vocab_size.*)": 64,
    r"hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|embedding_dim|embedding_size|lru_width"
    r"|word_embed_proj_dim|attention_hidden_size|input_embedding_size|output_embedding_size": 64,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size)|d_ff|dff|d_inner|n_inner": 32,
    r"(num_|n_)?(hidden_|decoder_|encoder_)?layers?|num_blocks|depth": 2,
    r"(num_|n_)?(attention_|decoder_attention_|encoder_attention_|key_value_|kv_)?heads?": 2,
    r"(global_|v_|qk_rope_|qk_nope_|index_|swa_|swa_v_)?head_dim|kv_channels|.*lora_rank"
    r"|rotary_dim|hidden_size_per_layer_input": 32,
    r"qk_head_dim": 64,
    r"mamba_(n|num)_heads": 4,
    r"mamba_(d_head|head_dim)": 32,
    r"mamba_d_ssm": 128,
    r".*chunk_size|.*d_state|.*state_size": 16,
    r"num_kv_shared_layers": 0,
    r".*experts|num_experts_per_tok|moe_topk|moe_k": 2,
    r"n_group|topk_group|n_groups": 1,
    r".*token_(id|index)": 1,
}
_ODD = re.compile(r".*(logits?_|head_|output_).*(scal|cap|mult).*")


def _shrunk(settings):
    found, layers = {}, settings.get("num_hidden_layers")
    for key, value in settings.items():
        if key == "per_layer_config":
            value = {}
        elif isinstance(value, dict):
            value = _shrunk(value)
        elif _ODD.fullmatch(str(key)) and type(value) in (int, float, type(None)):
            value = 1.75
        elif key == "is_decoder":
            value = True
        elif type(value) is int or (value is None and re.search("head_dim|experts|value_h", key)):
            value = next((n for x, n in _SIZES.items() if re.fullmatch(x, str(key))), value)
        elif isinstance(value, list) and len(value) == layers:
            value = [32, 32] if "size" in key else [value[0], value[-1]]
        elif isinstance(value, list) and str(key).endswith(("layer_types", "block_type")):
            value = [value[0], value[-1]]
        found[key] = value
    return found


@torch.no_grad()
def tiny_model(kind, folder):
    """The model as transformers loads it from `folder`, or None if it cannot be built so."""
    auto = transformers.AutoModelForCausalLM
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        default = transformers.AutoConfig.for_model(kind)
        config = type(default).from_dict(_shrunk(default.to_dict()))
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > 5e7:
                return None
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        for tensor in model.get_output_embeddings().parameters():
            tensor.normal_()
        model.save_pretrained(folder)
        model = auto.from_pretrained(folder)
        if model(torch.arange(3, 9)[None], use_cache=False).logits.isfinite().all():
            return model
    return None
