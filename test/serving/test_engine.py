"""The Python Engine, on a model with a softcap and with SGLANG_RETURN_ORIGINAL_LOGPROB."""

import asyncio
import os
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from support.checkpoints import tiny_llama
from support.harness import GPU, child_env, count_start, generation
from support.launcher import wait_for_killed_children
from support.scored import arrays_of, check_arrays, close, head_inputs, logits, random_ids

from sglang_ext import async_score, score

pytestmark = pytest.mark.skipif(GPU, reason="test_gpu.py has the GPU's cases")
CAP, IDS = 9.0, random_ids(20, 0)
ITEMS = [{"context": IDS[:8], "continuation": IDS[8:]}]


def capped(model, ids):
    return (CAP * torch.tanh(logits(model, ids) / CAP)).log_softmax(1).numpy()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [
        tiny_llama(tmp_path_factory.mktemp("capped"), seed, final_logit_softcapping=CAP)
        for seed in (1, 2)
    ]


@pytest.fixture(scope="module")
def engine(models):
    count_start(cold=True)
    with mock.patch.dict(os.environ, child_env(SGLANG_RETURN_ORIGINAL_LOGPROB="1"), clear=True):
        import sglang

        engine = sglang.Engine(
            model_path=models[0], skip_tokenizer_init=True, incremental_streaming_output=True
        )
    yield engine
    engine.shutdown()
    wait_for_killed_children()


def test_score_takes_an_engine_or_its_tokenizer_manager(engine, models):
    [direct] = score(engine, ITEMS, top_k=4, return_entropy=True)
    [awaited] = engine.loop.run_until_complete(
        async_score(engine.tokenizer_manager, ITEMS, top_k=4)
    )
    for result in direct, awaited:
        check_arrays(vars(result), capped(models[0], IDS)[7:-1], IDS[8:], 4)
        assert isinstance(result.top_ids, np.ndarray)
    with pytest.raises(ValueError, match=r"items\[0\].continuation"):
        score(engine, [{"continuation": []}])


def test_hidden_states_come_sglangs_way_where_our_socket_is_out_of_reach(engine, models):
    [direct] = score(engine, ITEMS, return_hidden_states=True)
    close(direct.hidden_states, head_inputs(models[0], IDS[:8], IDS[8:]))
    os.unlink(engine.tokenizer_manager.ext_scorer.dispatcher.inbox.address)
    [relayed] = score(engine, ITEMS, return_hidden_states=True)
    close(relayed.hidden_states, direct.hidden_states)


def test_a_list_over_a_limit_is_split(engine, monkeypatch):
    monkeypatch.setattr("sglang_ext.srt.managers.tokenizer.scoring.read.MAX_TOKENS", 10)
    items = [{"context": [5], "continuation": [6 + n] * 3} for n in range(7)]
    assert [result.token_ids[0] for result in score(engine, items)] == list(range(6, 13))


def test_guided_scoring_mixes_capped_logits(engine, models):
    [result] = score(engine, ITEMS, guidance_scale=2, top_k=2)
    mixed = 2 * capped(models[0], IDS)[7:-1] - capped(models[0], IDS[7:])[:-1]
    check_arrays(vars(result), log_softmax(mixed, 1), IDS[8:], 2)


def test_a_slow_reader_of_a_stream_loses_nothing(engine, models):
    async def read():
        request = generation(IDS, 30, custom={"logprob_arrays": True}, stream=True)
        chunks = []
        async for chunk in await engine.async_generate(**request):
            chunks.append(chunk["meta_info"]["logprob_arrays"]["output"])
            await asyncio.sleep(0.1)
        return chunks

    chunks = engine.loop.run_until_complete(read())
    joined = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    ids = joined["token_ids"].tolist()
    assert len(chunks) < len(ids) == 30
    check_arrays(joined, capped(models[0], IDS + ids)[19:-1], ids)


def test_original_logprobs_ignore_the_temperature(engine, models):
    reply = engine.generate(**generation(IDS, 6, {"temperature": 0.5}))
    ids = reply["output_ids"]
    check_arrays(arrays_of(reply, "output"), capped(models[0], IDS + ids)[19:-1], ids)


def test_new_weights_give_new_values(engine, models):
    from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqInput

    [before] = score(engine, ITEMS)
    # An update needs an idle scheduler, and a reply may leave just before it is.
    engine.loop.run_until_complete(engine.tokenizer_manager.flush_cache(timeout_s=30))
    update = UpdateWeightFromDiskReqInput(model_path=models[1], weight_version="second")
    done, message, *_ = engine.loop.run_until_complete(
        engine.tokenizer_manager.update_weights_from_disk(update)
    )
    assert done, message
    [after] = score(engine, ITEMS)
    check_arrays(vars(after), capped(models[1], IDS)[7:-1], IDS[8:])
    assert after.weight_version == "second" != before.weight_version
