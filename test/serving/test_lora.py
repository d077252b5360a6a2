"""A head that cannot be fused: LoRA on `lm_head`, through SGLang's chunks."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from support.budgeted import budgeted, check_budgeted, check_budgets_by_ids
from support.checkpoints import TINY_VOCAB
from support.guided import check_guided, check_guided_scoring, check_mixed_pairs, guided
from support.harness import GPU, serve
from support.packed import check_bulk
from support.scored import (
    EXTRAS,
    check_arrays,
    check_hidden_states,
    check_mixed,
    check_reply,
    load,
    random_ids,
    reference,
)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    """The adapter's folder, and the model with it merged in."""
    folder, merged = tmp_path_factory.mktemp("adapter"), copy.deepcopy(load(tiny))
    torch.manual_seed(1)
    a, b = (
        torch.randn(shape).mul(0.15).bfloat16().float() for shape in [(16, 256), (TINY_VOCAB, 16)]
    )
    merged.lm_head.weight.data += b @ a
    name = "base_model.model.lm_head.lora_{}.weight"
    save_file({name.format("A"): a, name.format("B"): b}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 16, "target_modules": ["lm_head"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, merged


@pytest.fixture(scope="module")
def server(tiny, adapter):
    flags = f"--skip-tokenizer-init --enable-lora --lora-paths tuned={adapter[0]}"
    # Two options ride along, to save a server: SGLang starts extra HTTP workers without plugins.
    flags += " --disable-overlap-schedule" + ("" if GPU else " --tokenizer-worker-num 2")
    with serve(tiny, flags, {"SGLANG_LOGPROB_CHUNK_SIZE": "16"}) as server:
        yield server


@pytest.mark.parametrize("route", [{"lora_path": "tuned"}, {"model": "tiny:tuned"}])
def test_the_adapters_values(server, tiny, adapter, route):
    ids = random_ids(40, 0)
    result = server.score([1], ids, top_k=3, candidate_ids=[4], **EXTRAS, **route)
    expected = reference(adapter[1], [1], ids)
    check_arrays(result, expected, ids, 3, [4], asked=EXTRAS)
    assert abs(expected - reference(tiny, [1], ids)).mean() > 0.5


def test_adapter_and_base_in_one_batch(server, tiny, adapter):
    prompts, request = [random_ids(n, n) for n in (9, 30, 4)], {"new": 3, "logprob_start_len": 2}
    replies = server.generate(prompts, lora_path=["tuned", None, "tuned"], **request)
    for prompt, model, reply in zip(prompts, [adapter[1], tiny, adapter[1]], replies, strict=True):
        check_reply(model, request | {"input_ids": prompt}, reply)


def test_packs_take_the_adapter(server, adapter):
    check_bulk(server, adapter[1], lora_path="tuned")


def test_a_budget_under_the_adapter(server, adapter):
    request = budgeted([20, 21, 7], 3, 8, thinking_start=[7], thinking_end=[9])
    reply = server.generate(**request, lora_path="tuned")
    assert check_budgeted(adapter[1], request, reply, exits=[]) == 1


def test_a_mixed_batch(server, tiny):
    check_mixed(server, tiny, count=14, new=4)
    check_hidden_states(server, tiny)
    check_mixed_pairs(server, tiny, count=12, new=6)
    check_budgets_by_ids(server, tiny)


def test_both_halves_of_a_pair_take_the_adapter(server, tiny, adapter):
    request = guided(random_ids(9, 0), random_ids(20, 1), 3, 6)
    tuned, base = server.together([request | {"lora_path": "tuned"}, request])
    check_guided(adapter[1], request, tuned, exact=True)
    check_guided(tiny, request, base, exact=True)
    check_guided_scoring(server, adapter[1], lora_path="tuned")
