"""What only a GPU shows: the kernels inside a server, its memory, and host syncs."""

from types import SimpleNamespace

import pytest
import torch
from support.budgeted import check_budgets_by_ids
from support.checkpoints import tiny_llama
from support.guided import check_guided_scoring, check_mixed_pairs
from support.harness import GPU, RETRACT, serve
from support.packed import check_bulk
from support.probes import TWINS, check_twins, reports
from support.scored import check_arrays, check_hidden_states, check_mixed, random_ids, reference

from sglang_ext import score

pytestmark = pytest.mark.skipif(not GPU, reason="needs a GPU")


def test_a_mixed_batch_under_retraction(tiny):
    with serve(tiny, "--skip-tokenizer-init --chunked-prefill-size 384", RETRACT | TWINS) as server:
        metas = check_mixed(server, tiny, count=32, new=32)
        ids, extras = random_ids(513, 0), {"return_entropy": True, "return_ranks": True}
        result = server.score(
            ids[:1], ids[1:], top_k=20, candidate_ids=[1, 2], temperature=2, **extras
        )
        assert check_mixed_pairs(server, tiny, count=48, new=16) > 0
        check_guided_scoring(server, tiny)
        check_budgets_by_ids(server, tiny)
        check_bulk(server, tiny, longest=90)
        check_hidden_states(server, tiny, length=300)
        check_hidden_states(server, tiny, count=70, length=5)
        check_twins(server, "head", "step", "guidance", "budget")
    check_arrays(result, reference(tiny, ids[:1], ids[1:], 2), ids[1:], 20, [1, 2], asked=extras)
    assert sum(meta["num_retractions"] for meta in metas) > 0


def test_long_prompts_fit_beside_a_full_kv_pool(tmp_path):
    vocab = 151936
    # Enough KV per token to keep the pool's slots few: SGLang copies its list of free ones.
    wide = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    model = tiny_llama(tmp_path, vocab_size=vocab, max_position_embeddings=4096, **wide)
    items = [{"continuation": random_ids(4000, seed, vocab)} for seed in range(50)]
    with serve(
        model, "--skip-tokenizer-init --mem-fraction-static 0.9", {"PROBE": "memory"}
    ) as server:
        # Plain prefill of the same prompts first, so that only the head's memory is new.
        server.generate([item["continuation"] for item in items], new=1, return_logprob=False)
        scores = score(server.url, items, top_k=20)
        peaks = reports(server, "memory")
    assert [len(result.logprobs) for result in scores] == [4000] * 50
    assert (
        peaks[-1]["after"] - peaks[0]["before"] < 2**30
    )  # one prompt's float32 logits would take 2.3 GiB
    head = items[-1]["continuation"][:50]
    first = {name: getattr(scores[-1], name)[:50] for name in ("token_ids", "logprobs")}
    check_arrays(first, reference(model, [1], head), head)


@pytest.mark.parametrize("width", [1, 4])
def test_a_decoding_step_makes_no_host_sync(width):
    from sglang_ext.srt.layers.logprobs.scan import record_layout
    from sglang_ext.srt.layers.logprobs.scan.records import Accepted
    from sglang_ext.srt.managers.io_struct import LogprobRequest
    from sglang_ext.srt.managers.scheduler.logprobs.output_logprobs import OutputLogprobs
    from sglang_ext.srt.managers.scheduler.req_state import LogprobState, OutputRecords
    from sglang_ext.srt.managers.scheduler.runtime import Plan, Step

    def req(k):
        asked = LogprobRequest(top_k=k, candidate_ids=[3])
        logprobs = LogprobState(asked, output=OutputRecords(4 * record_layout.words(k, 1)))
        state, greedy = SimpleNamespace(logprobs=logprobs), SimpleNamespace(top_k=1)
        return SimpleNamespace(ext_state=state, output_ids=[], sampling_params=greedy)

    reqs, step = [req(300), req(0)], Step(Plan(), False, False, False)
    logits = torch.randn(2 * width, 151936, device="cuda")
    tokens = rows = torch.arange(2 * width, dtype=torch.int32, device="cuda")
    accepted = (
        Accepted(rows.view(2, width), torch.full_like(rows[:2], width)) if width > 1 else None
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.add(OutputLogprobs.of(reqs, logits.device).record(logits, tokens, accepted))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    for deliver in step.deliveries:
        deliver()
    found = record_layout.unpack(reqs[1].ext_state.logprobs.output.data, 0, 1)["logprobs"]
    torch.testing.assert_close(torch.tensor(found), logits.log_softmax(1).diagonal()[width:].cpu())
