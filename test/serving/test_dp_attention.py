"""Two ranks with their own requests. While one request runs, the other rank is idle."""

import pytest
import torch
from support.budgeted import check_budgets_by_ids
from support.checkpoints import tiny_llama, tiny_sdar
from support.guided import check_guided, check_guided_scoring, check_mixed_pairs, guided
from support.harness import BEFORE_1_0, RETRACT, free_port, only_models, run_python, serve
from support.scored import check_mixed

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
RANKS = "--dp-size 2 --enable-dp-attention" if BEFORE_1_0 else "--attn-dp-size 2"
FLAGS = f"--tp-size 2 {RANKS} --reasoning-parser qwen3"


@pytest.mark.parametrize(
    "head", [pytest.param("--enable-dp-lm-head", marks=pytest.mark.each_release), ""]
)
def test_every_feature(head, tmp_path):
    model = tiny_llama(tmp_path, family="Qwen3", head_dim=64)
    flags = f"{FLAGS} --chunked-prefill-size 64 {head}"
    with serve(model, flags, RETRACT | only_models("qwen3")) as server:
        for rank in 0, 1:
            request = guided([5, 6, 7], [8], 2, 5, routed_dp_rank=rank)
            check_guided(model, request, server.generate(**request), exact=True)
        check_mixed(server, model, count=7, new=4)
        assert check_mixed_pairs(server, model, count=16, new=8, exact=False) > 0
        check_budgets_by_ids(server, model)
        report = server.http.get("/server_info").json()["internal_states"][0]["sglang_ext"]
        assert report["head"].startswith("fused") == bool(head)
        if head:
            check_guided_scoring(server, model)
            check_guided_scoring(server, model, routed_dp_rank=1)
        else:
            call = {"items": [{"context": [5], "continuation": [6]}], "guidance_scale": 2}
            assert "--enable-dp-lm-head" in server.refusal("/v1/logprobs", **call)


def test_remasking_is_refused_at_the_start(tmp_path):
    flags = f"--tp-size 2 {RANKS} --dllm-algorithm Remasking --port {free_port()}".split()
    run = run_python(
        "-m", "sglang.launch_server", "--model-path", tiny_sdar(tmp_path)[0], *flags, starts=1
    )
    assert run.returncode != 0
    assert "Remasking cannot run with DP attention" in run.stderr
