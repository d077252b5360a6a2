"""Models of published shapes with seeded random weights, which are made as an Engine loads."""

import itertools
import string
import zlib
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from bench.paired import DEVICE, GPU

VOCAB = 151936
THINK, END_THINK = 151667, 151668  # Qwen3's own, which SGLang's logit processor has built in
# Width, its MLP's, layers, heads, and KV heads. The tiny one rehearses a benchmark's checks.
SHAPES = {
    "0.6B": (1024, 3072, 28, 16, 8),
    "1.7B": (2048, 6144, 28, 16, 8),
    "8B": (4096, 12288, 36, 32, 8),
    "tiny": (64, 192, 2, 2, 1),
}


def _hybrid(width: int, mlp_width: int, depth: int, heads: int, value_heads: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    return {
        "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 248320,
        "hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": depth,
        "num_attention_heads": heads, "num_key_value_heads": heads // 4, "head_dim": 256,
        "linear_num_key_heads": min(16, value_heads), "linear_num_value_heads": value_heads,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    }  # fmt: skip


# The configs of other families, for short items.
FAMILIES = {
    "Qwen3.5-0.8B": _hybrid(1024, 3584, 24, 8, 16),
    "Qwen3.5-9B": _hybrid(4096, 12288, 32, 16, 32),
    "tiny-hybrid": _hybrid(64, 192, 4, 4, 1),
    "Gemma-3-1B": {
        "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "vocab_size": 262144,
        "hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26, "head_dim": 256,
        "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512,
    },
    "gpt-oss-20b-half": {
        "model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "num_hidden_layers": 12,
        "num_local_experts": 32, "swiglu_limit": 7.0,
    },
}  # fmt: skip


def default_shape(name: str) -> str:
    return name if GPU else "tiny"


@cache
def _operands(shape: str, rows: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    width, mlp_width, depth, heads, kv_heads = SHAPES[shape]
    draw = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
    attention = (width, 128 * (heads + 2 * kv_heads)), (128 * heads, width)
    sizes = *attention, (width, 2 * mlp_width), (mlp_width, width), (width, VOCAB)
    *layer, head = ((draw(rows, inner), draw(outer, inner) * 0.02) for inner, outer in sizes)
    return [*layer * depth, head]


def matmuls(_: object, shape: str, rows: int) -> None:
    """Run the matmuls of a model's layers and head, in batches of SGLang's size, and no more."""
    batch = min(rows, 8192)
    for inputs, weight in _operands(shape, batch) * (rows // batch):
        torch.mm(inputs, weight.T)
    torch.get_device_module(DEVICE).synchronize()


def write_model(
    folder: Path, shape: str, layers: int | None = None, architecture: str = "Qwen3ForCausalLM"
) -> str:
    """A folder with no weights. With fewer `layers`, it is a draft: the model's first layers."""
    from transformers import AutoConfig, Qwen3Config

    _write_tokenizer(folder)
    if shape in FAMILIES:
        config = AutoConfig.for_model(**FAMILIES[shape], dtype="bfloat16")
        config.full_attention_interval = 4  # SGLang reads it for Qwen3.5, and transformers drops it
        config.save_pretrained(folder)
        return str(folder)
    width, mlp_width, depth, heads, kv_heads = SHAPES[shape]
    Qwen3Config(
        vocab_size=VOCAB, hidden_size=width, intermediate_size=mlp_width, head_dim=128,
        num_hidden_layers=layers or depth, num_attention_heads=heads, num_key_value_heads=kv_heads,
        max_position_embeddings=4096, tie_word_embeddings=False, eos_token_id=151645,
        architectures=[architecture], dtype="bfloat16",
    ).save_pretrained(folder)  # fmt: skip
    return str(folder)


def write_checkpoint(folder: Path, shape: str, tokenizer: str) -> str:
    """With its weights, which transformers can load too, and with a real tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(write_model(folder, shape))
    with torch.device(DEVICE):
        seed_weights(model := AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer, model_max_length=4096).save_pretrained(folder)
    return str(folder)


def _write_tokenizer(folder: Path) -> None:
    """Meaningless words, with Qwen3's markers at their own ids."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    words = map("".join, itertools.product(string.ascii_letters, repeat=4))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = list(itertools.islice(itertools.chain(alphabet, words), VOCAB))
    markers = {
        151643: "<|endoftext|>", 151644: "<|im_start|>", 151645: "<|im_end|>",
        151657: "<tool_call>", 151658: "</tool_call>", THINK: "<think>", END_THINK: "</think>",
    }  # fmt: skip
    vocabulary = {markers.get(token, name): token for token, name in enumerate(names)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_tokens(list(markers.values()))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>").save_pretrained(folder)


@torch.no_grad()
def seed_weights(model: torch.nn.Module) -> None:
    """In place of SGLang's dummy weights, under which all tokens are equally likely.

    Logits get a deviation of 2. Large embeddings let a draft agree about half of the time.
    """
    is_tied = not any("lm_head" in name for name, _ in model.named_parameters())
    for name, weight in model.named_parameters():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if weight.ndim == 1:
            owner = model.get_submodule(name.rpartition(".")[0])
            # Gemma's norms add 1 to their weights. At a gain of 2, rounding moves a logprob by 7.
            weight.fill_("Gemma" not in type(owner).__name__)
        elif ("embed" if is_tied else "lm_head") in name:
            weight.normal_(0, 2 / weight.shape[1] ** 0.5, generator=generator)
        else:
            weight.normal_(0, 8 if "embed" in name else 0.02, generator=generator)


@torch.no_grad()
def scale_embeddings(scheduler: Any) -> None:
    """The larger they are, the less the layers matter, and the more often a draft is right."""
    factor = 16 * max(1, scheduler.model_config.hidden_size / 1024) ** 1.5  # as a layer's output
    runners = [scheduler.tp_worker.model_runner]
    if scheduler.draft_worker is not None:
        runners.append(scheduler.draft_worker.draft_worker.draft_runner)
    for runner in runners:
        runner.model.model.embed_tokens.weight *= factor
