"""Every feature under the models and options of SGLang that need a GPU."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.budgeted import check_budgets_by_ids
from support.checkpoints import TINY_VOCAB
from support.guided import check_guided, check_guided_scoring, check_mixed_pairs, guided
from support.harness import GPU, serve
from support.packed import check_bulk
from support.scored import check_arrays, check_mixed, random_ids, reference

from sglang_ext import score

pytestmark = pytest.mark.skipif(not GPU, reason="needs a GPU")
FLAGS = "--skip-tokenizer-init --chunked-prefill-size 256"
SHAPE = {
    "vocab_size": TINY_VOCAB, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.06,
    "max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
HYBRIDS = {
    "falcon_h1": lambda: transformers.FalconH1Config(
        **SHAPE, mamba_d_ssm=256, mamba_n_heads=4, mamba_d_head=64, mamba_d_state=64,
        mamba_chunk_size=64, mamba_rms_norm=True, mamba_norm_before_gate=False,
    ),
    "qwen3_next": lambda: transformers.Qwen3NextConfig(
        **SHAPE | {"head_dim": 128}, layer_types=["linear_attention", "full_attention"],
        full_attention_interval=2, linear_num_key_heads=2, linear_num_value_heads=4, num_experts=4,
        num_experts_per_tok=4, moe_intermediate_size=128, shared_expert_intermediate_size=128,
    ),
}  # fmt: skip


def check_every_feature(server, model, packed=True):
    check_mixed(server, model, count=14, new=8)
    check_mixed_pairs(server, model, count=12, new=8)
    check_guided_scoring(server, model)
    check_budgets_by_ids(server, model)
    check_bulk(server, model, packed)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_with_mamba_states(kind, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(HYBRIDS[kind]())
    model.bfloat16().save_pretrained(tmp_path)
    flags, env = f"{FLAGS} --max-mamba-cache-size 96", {"SGLANG_DISABLED_MODEL_ARCHS": ""}
    with serve(tmp_path, flags, env) as server:
        check_every_feature(server, str(tmp_path), packed=kind == "qwen3_next")


def with_fp8_head(tiny, folder):
    """A checkpoint in compressed-tensors' format, and a model with its rounded head."""
    tensors = load_file(Path(tiny, "model.safetensors"))
    head = tensors["lm_head.weight"].float() / 4  # SGLang rounds the head's input to fp8 too
    scales = head.abs().amax(1, keepdim=True) / 448
    rounded = (head / scales).to(torch.float8_e4m3fn)
    tensors |= {"lm_head.weight": rounded, "lm_head.weight_scale": scales}
    save_file(tensors, folder / "model.safetensors")
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["re:.*lm_head"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    quantization = {
        "quant_method": "compressed-tensors", "format": "float-quantized",
        "config_groups": {"head": group}, "ignore": ["re:model.layers.*"],
    }  # fmt: skip
    config = json.loads(Path(tiny, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    model.lm_head.weight.data = rounded.float() * scales
    return model


def test_a_quantised_head_that_borrows_the_graphs_memory(tiny, tmp_path):
    model = with_fp8_head(tiny, tmp_path)
    with serve(tmp_path, FLAGS, {"SGLANG_ENABLE_GRAPH_POOL_BORROW": "1"}) as server:
        ids = random_ids(200, 0)
        check_arrays(server.score([1], ids, top_k=3), reference(model, [1], ids), ids, 3)
        check_every_feature(server, model)
        [state] = server.http.get("/server_info").json()["internal_states"]
    assert "SGLang's chunks" in state["sglang_ext"]["head"]


def test_contexts_that_come_back_from_the_hosts_cache(tiny):
    flags = f"{FLAGS} --max-total-tokens 1024 --enable-hierarchical-cache --hicache-ratio 8"
    contexts = [random_ids(200, seed) for seed in range(12)]  # more than the GPU holds
    with serve(tiny, f"{flags} --hicache-mem-layout layer_first") as server:
        for context in contexts * 2:
            server.score(context, [5])
        reply = server.post("/v1/logprobs", items=[{"context": contexts[0], "continuation": [5]}])
        assert reply["usage"]["cached_tokens"] == 199
        check_arrays(reply["results"][0], reference(tiny, contexts[0], [5]), [5])
        request = guided(contexts[1], contexts[2], 1.5, 6)
        check_guided(tiny, request, reply := server.generate(**request))
        assert reply["meta_info"]["cached_tokens"] >= 199
        items = [{"context": [*contexts[3], n], "continuation": [5, 6]} for n in range(64)]
        for item, result in zip(items, score(server.url, items), strict=True):
            check_arrays(vars(result), reference(tiny, *item.values()), [5, 6])
        check_every_feature(server, tiny)


def test_releasing_and_resuming_memory(tiny):
    flags = f"{FLAGS} --enable-memory-saver --enable-weights-cpu-backup --admin-api-key admin"
    with serve(tiny, flags) as server:
        check_every_feature(server, tiny)
        server.post("/release_memory_occupation")
        server.post("/resume_memory_occupation")
        check_every_feature(server, tiny)


def test_an_on_policy_target(tiny):
    with serve(tiny, f"{FLAGS} --rl-on-policy-target fsdp --chunked-prefill-size -1") as server:
        check_every_feature(server, tiny, packed=False)


def test_packs_in_prefill_graphs(tiny):
    items = [{"context": [*random_ids(99, 0), n], "continuation": [5, 6]} for n in range(200)]
    with serve(tiny, f"{FLAGS} --cuda-graph-backend-prefill breakable") as server:
        check_bulk(server, tiny, longest=90)
        before = len(server.log())
        for item, result in zip(items, score(server.url, items), strict=True):
            check_arrays(vars(result), reference(tiny, *item.values()), [5, 6])
        server.flush()
        assert "cuda graph: True" in server.log()[before:]
