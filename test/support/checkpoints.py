"""Tiny seeded checkpoints, whose logits are as spread as a trained model's."""

import itertools
import json
import string

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.harness import GPT2

TINY_VOCAB = 1003
THINK, END_THINK, TOOL_CALL = 1000, 1001, 1002
# SGLang fixes the mask token of each diffusion model.
SDAR_MASK, SDAR_VOCAB = 151669, 151680
LLADA2_MASK, LLADA2_VOCAB = 156895, 156928
_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "assistant: <think>"
)


def tiny_llama(folder, seed=0, family="Llama", **overrides):
    """Two layers, and a vocabulary that needs padding."""
    settings = {
        "vocab_size": TINY_VOCAB, "hidden_size": 256, "intermediate_size": 256,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 512, "initializer_range": 0.04, "bos_token_id": 1,
        "eos_token_id": 2, "tie_word_embeddings": False,
    }  # fmt: skip
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data *= 6
    model.model.embed_tokens.weight.data *= 10
    model.bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def tiny_gpt2(folder):
    """Two layers, with GPT-2's tokenizer and window. As in GPT-2, low ids are the likelier."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, initializer_range=0.1)
    model = transformers.GPT2LMHeadModel(config)
    norm, embeddings = model.transformer.ln_f, model.transformer.wte.weight.data
    norm.weight.data *= 2
    norm.weight.data[0], norm.bias.data[0] = 0, 10
    embeddings[:, 0] = 1 - torch.log(torch.arange(len(embeddings)) + 100.0) / 10
    model.bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return str(folder)


def tiny_qwen3_5(folder):
    """As it is published: with a vision tower. Some heads remember for hundreds of tokens."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    text = {
        "vocab_size": TINY_VOCAB, "hidden_size": 128, "intermediate_size": 128, "head_dim": 128,
        "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1,
        "layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "max_position_embeddings": 1024, "initializer_range": 0.1,
        "rope_parameters": rope | {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
        "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"num_heads": 1})
    config.text_config.full_attention_interval = 2
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    for layer in model.model.language_model.layers[::2]:
        layer.linear_attn.A_log.data = torch.tensor([-5.0, -1.0])
    model.bfloat16().save_pretrained(folder)
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer := tiny_tokenizer(),
        transformers.Qwen3VLVideoProcessor(), chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)  # fmt: skip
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


def tiny_reasoner(folder):
    """With Llama 2's kind of tokenizer, and a template that leaves `<think>` to the model.

    Left alone, it writes only letters, digits and spaces, and so never ends a thought.
    """
    model = transformers.LlamaForCausalLM.from_pretrained(
        tiny_llama(folder, max_position_embeddings=2048)
    )
    tokenizer = llama2_tokenizer()
    for piece, token in tokenizer.get_vocab().items():
        model.lm_head.weight.data[token] *= piece.replace("▁", "a").isalnum()
    model.save_pretrained(folder)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:"
        "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
        "{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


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
    reconfigure(folder, architectures=["SDARForCausalLM"])
    return str(folder), transformers.Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32)


def tiny_llada2(folder):
    """An LLaDA2 checkpoint with experts, and the same weights as transformers' GLM-4 MoE.

    The two architectures differ in their names alone.
    """
    config = transformers.Glm4MoeConfig(
        vocab_size=LLADA2_VOCAB, hidden_size=64, intermediate_size=128, moe_intermediate_size=64,
        num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=1, head_dim=64,
        n_routed_experts=8, num_experts_per_tok=2, n_group=2, topk_group=1, use_qk_norm=True,
        routed_scaling_factor=2.5, partial_rotary_factor=0.5, max_position_embeddings=256,
        initializer_range=0.15, bos_token_id=1, eos_token_id=2,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.Glm4MoeForCausalLM(config)
    model.lm_head.weight.data[:1000] *= 10
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias.normal_(0, 0.1)
    if torch.cuda.is_available():  # in bfloat16, a near tie would pick other experts
        bias[[5, 6]] += 3
    model.bfloat16().save_pretrained(folder)
    model = transformers.Glm4MoeForCausalLM.from_pretrained(folder, dtype=torch.float32)
    weights = load_file(path := folder / "model.safetensors")
    for layer in "model.layers.0.self_attn", "model.layers.1.self_attn":
        parts = [weights.pop(f"{layer}.{part}_proj.weight") for part in "qkv"]
        weights[f"{layer}.query_key_value.weight"] = torch.cat(parts)
    names = {
        "embed_tokens": "word_embeddings", "self_attn": "attention", "o_proj": "dense",
        "q_norm": "query_layernorm", "k_norm": "key_layernorm",
        "e_score_correction_bias": "expert_bias",
    }  # fmt: skip
    renamed = (".".join(names.get(part, part) for part in name.split(".")) for name in weights)
    save_file(dict(zip(renamed, weights.values(), strict=True)), path)
    tiny_tokenizer().save_pretrained(folder)
    reconfigure(
        folder, architectures=["LLaDA2MoeModelLM"], num_experts=8, num_shared_experts=1,
        score_function="sigmoid", moe_router_enable_expert_bias=True, router_dtype="fp32",
        use_bias=False, use_qkv_bias=False, embedding_dropout=0.0,
    )  # fmt: skip
    return str(folder), model


def reconfigure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def llama2_tokenizer(legacy=True):
    """Llama 2's kind: a space before the first word, byte fallback, and BOS.

    A `legacy` one puts that space before any text, and after each added token too.
    """
    pieces = ["▁", *string.ascii_letters, *"0123456789.,:?<>/[]\"'"]
    merges = [("▁", "P"), ("▁P", "a"), ("▁Pa", "r"), ("i", "s"), ("▁Par", "is"), ("▁", "a")]
    merges += [("▁", "is"), ("P", "a"), ("a", "b"), ("▁", "▁"), ("[", '"'), ('["', "]")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    names += map("".join, merges)
    names += [f"<unused{number}>" for number in range(THINK - len(names))]
    vocabulary, steps = {name: index for index, name in enumerate(names)}, tokenizers.normalizers
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    if legacy:
        core.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    steps = tokenizers.decoders
    core.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    core.add_tokens(["<think>", "</think>", "<tool_call>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def tiny_smolvlm(folder):
    """The published architecture, tokenizer and processor, with an image as one tile."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config = transformers.AutoConfig.from_pretrained(name)
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    shape |= {"num_hidden_layers": 2, "initializer_range": 0.1}
    config.text_config.update(shape | {"num_key_value_heads": 2})
    config.vision_config.update(shape)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(folder)
    return str(folder)


def tiny_qwen2_vl(folder):
    tokenizer = tiny_tokenizer()
    markers = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": markers, "pad_token": "<unk>"})
    start, end, image, video = tokenizer.convert_tokens_to_ids(markers)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|>"
        "<|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    text = {
        "vocab_size": 1024, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512,
        "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2,
        "rope_parameters": rope,
    }  # fmt: skip
    vision = {"depth": 1, "embed_dim": 64, "hidden_size": 128, "num_heads": 2, "in_chans": 3}
    config = transformers.Qwen2VLConfig(
        text_config=text, vision_config=vision | {"initializer_range": 0.1}, image_token_id=image,
        video_token_id=video, vision_start_token_id=start, vision_end_token_id=end,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor(),
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)  # fmt: skip
    return str(folder)
