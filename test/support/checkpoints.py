"""Tiny seeded checkpoints, whose logits are as spread as a trained model's."""

import itertools
import json
import string

import tokenizers
import torch
import transformers

TINY_VOCAB = 1003
THINK, END_THINK, TOOL_CALL = 1000, 1001, 1002
# SGLang fixes the mask token of SDAR models.
SDAR_MASK, SDAR_VOCAB = 151669, 151680
_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "assistant: <think>"
)


def tiny_llama(folder, seed=0, **overrides):
    """Two layers, and a vocabulary that needs padding."""
    settings = {
        "vocab_size": TINY_VOCAB, "hidden_size": 256, "intermediate_size": 256,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 512, "initializer_range": 0.04, "bos_token_id": 1,
        "eos_token_id": 2, "tie_word_embeddings": False,
    }  # fmt: skip
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | overrides))
    model.lm_head.weight.data *= 6
    model.model.embed_tokens.weight.data *= 10
    model.bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def tiny_tokenizer():
    """It encodes byte by byte, and has a reasoning model's markers as single tokens."""
    words = map("".join, itertools.product(string.ascii_letters, repeat=2))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = itertools.islice(itertools.chain(["<unk>", "<s>", "</s>"], alphabet, words), THINK)
    core = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_tokens(["<think>", "</think>", "<tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=_CHAT
    )


def tiny_sdar(folder):
    """An SDAR checkpoint, and the same weights as transformers' Qwen3.

    Only the first thousand tokens are likely, so confidences spread across the thresholds.
    """
    config = transformers.Qwen3Config(
        vocab_size=SDAR_VOCAB, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, head_dim=64, max_position_embeddings=256,
        initializer_range=0.15, bos_token_id=1, eos_token_id=2, tie_word_embeddings=False,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(config)
    model.lm_head.weight.data[:1000] *= 10
    model.bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"architectures": ["SDARForCausalLM"]})
    )
    return str(folder), transformers.Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
