"""Every feature on models that are not a plain Llama."""

import pytest
import torch
import transformers
from support.budgeted import check_budgets_by_ids
from support.checkpoints import TINY_VOCAB
from support.drafts import CHAIN, gemma4_assistant, tally
from support.guided import check_guided_scoring, check_mixed_pairs, guided
from support.harness import BEFORE_1_0, GPU, RETRACT, generation, only_models, serve, server_flags
from support.packed import (
    check_bulk,
    check_guided_bulk,
    check_neighbours,
    computed_for,
    questions,
    requests_in,
)
from support.scored import check_arrays, check_mixed, check_reply, reference

SHAPE = {
    "vocab_size": TINY_VOCAB, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.1,
    "max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# SGLang 0.5.23 cannot capture prefill graphs where layers share keys.
SHARED_KEYS = "--cuda-graph-backend-prefill disabled" if GPU and BEFORE_1_0 else ""
# Each kind's config, and its flags.
KINDS = {
    "a window cache, and softcaps in attention and a tied head": (lambda: transformers.Gemma2Config(
        **SHAPE, sliding_window=8, final_logit_softcapping=6.0, attn_logit_softcapping=2.0,
        query_pre_attn_scalar=64, hidden_act="gelu_pytorch_tanh",
    ), ""),
    "Gemma 3": (lambda: transformers.Gemma3TextConfig(
        **SHAPE, **WINDOWS, query_pre_attn_scalar=64,
    ), "--disable-radix-cache"),
    "layers that share keys": (lambda: transformers.Gemma4TextConfig(
        **SHAPE | {"num_hidden_layers": 4}, sliding_window=8, num_kv_shared_layers=2,
        layer_types=WINDOWS["layer_types"] * 2, global_head_dim=64,
        swa_head_dim=64, swa_v_head_dim=64, swa_num_key_value_heads=2, v_head_dim=64,
        vocab_size_per_layer_input=TINY_VOCAB, hidden_size_per_layer_input=16,
    ), SHARED_KEYS),
    "experts": (lambda: transformers.Qwen3MoeConfig(
        **SHAPE, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=128,
    ), ""),
    "sinks": (lambda: transformers.GptOssConfig(
        **SHAPE, **WINDOWS, num_local_experts=4, num_experts_per_tok=4, swiglu_limit=7.0,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4},
    ), ""),
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_every_feature(kind, tmp_path):
    if kind == "sinks" and not GPU:
        pytest.skip("SGLang's attention for the CPU has no sinks")
    config, flags = KINDS[kind]
    model = saved(tmp_path, config())
    env = RETRACT | only_models("gemma2", "gemma3_causal", "gemma4_causal", "qwen3_moe", "gpt_oss")
    flags += " --skip-tokenizer-init --chunked-prefill-size 256"
    with serve(model, flags, env, module="support.gpu_like_server") as server:
        # SGLang's Triton attention decodes with a window that is one token short.
        if kind == "experts" or "triton" not in server_flags():
            check_mixed(server, model, count=14, new=12)
            assert check_mixed_pairs(server, model, count=12, new=12, exact=False) > 0
            check_budgets_by_ids(server, model)
        check_guided_scoring(server, model)
        check_bulk(server, model, longest=40)
        check_guided_bulk(server, model)
        check_neighbours(server, items := questions(16, root=20, length=20))
        assert computed_for(server, model, items) < 16 * 4 * 43 / 3
        computed_for(server, model, questions(2, root=0, length=300, choices=2))


@pytest.mark.each_release
def test_gemma_4_with_its_draft(tmp_path):
    model = saved(tmp_path / "target", KINDS["layers that share keys"][0]())
    flags = f"--skip-tokenizer-init --speculative-algorithm NEXTN {CHAIN} {SHARED_KEYS}"
    flags += f" --speculative-draft-model-path {gemma4_assistant(tmp_path / 'draft', model)}"
    env = RETRACT | only_models("gemma4_causal", "gemma4_mtp")
    with serve(model, flags, env, module="support.gpu_like_server") as server:
        metas = check_mixed(server, model, count=14, new=12)
        check_budgets_by_ids(server, model)
        check_bulk(server, model, longest=40)
        run = {"input_ids": [5, 6, 7], "new": 16, "top_logprobs_num": 3}
        run["custom"] = {"logprob_arrays": True, "return_ranks": True}  # only our kernel has ranks
        check_reply(model, run, server.generate(**run))
        assert "FROZEN_KV_MTP" in server.refusal(
            "/generate", **generation(**guided([5], [6], 2, 4))
        )
    assert min(tally(metas)) > 0


def test_packs_beside_an_fp8_cache(tiny):
    """A pack stores no keys, so none is rounded, and it takes no root from the cache."""
    with serve(tiny, "--skip-tokenizer-init --kv-cache-dtype fp8_e4m3") as server:
        items = questions(16, root=40, length=9)
        server.post("/v1/logprobs", items=items[:1])
        reply, requests = requests_in(server, lambda: server.post("/v1/logprobs", items=items))
    for item, result in zip(items, reply["results"], strict=True):
        check_arrays(result, reference(tiny, *item.values()), item["continuation"])
    assert requests < 9


def saved(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(("lm_head.bias", "sinks")):
            weight.data.normal_(0, 2)
        if name.endswith("q_norm.weight") and config.model_type == "gemma4_text":
            weight.data /= 4  # its scores have no scale, so bfloat16 would move logprobs by 1.5
    model.bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.mark.each_release
def test_a_heads_bias_is_applied(tmp_path):
    model = saved(tmp_path, transformers.PhiConfig(**SHAPE | {"intermediate_size": 512}))
    flags = "--skip-tokenizer-init --cuda-graph-backend-prefill disabled"  # SGLang's Phi has none
    with serve(model, flags, only_models("phi")) as server:
        check_mixed(server, model, count=7, new=6)
        check_guided_scoring(server, model)
        check_bulk(server, model)


def test_a_head_has_its_scale_in_the_transformers_backend(tmp_path):
    config = transformers.GraniteConfig(**SHAPE, logits_scaling=0.25, attention_multiplier=0.125)
    flags = "--skip-tokenizer-init --model-impl transformers"
    with serve(model := saved(tmp_path, config), flags, only_models("transformers")) as server:
        check_mixed(server, model, count=7, new=6)


def test_a_tied_config_beside_a_stored_head_is_refused(tmp_path):
    """SGLang serves the embedding, and transformers the stored head."""
    model = saved(tmp_path, transformers.LlamaConfig(**SHAPE))
    transformers.LlamaConfig.from_pretrained(model, tie_word_embeddings=True).save_pretrained(model)
    with serve(model, "--skip-tokenizer-init") as server:
        assert "ties the head" in server.refusal("/v1/logprobs", items=[{"continuation": [5]}])
