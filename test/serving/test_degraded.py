"""Servers on which a part of the plugin is missing: they serve the rest, and name what fails."""

import os
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support.budgeted import budgeted
from support.files import save
from support.guided import guided
from support.harness import COMMAND, generation, run_python, serve
from support.packed import check_bulk
from support.scored import check_reply

LISTS = {"input_ids": [5, 6, 7], "new": 3, "logprob_start_len": 0, "top_logprobs_num": 2}
KEYS = {
    "guidance_scale": guided([5], None, 2, 40),
    "thinking_token_budget": budgeted([5], 1, 1),
    "logprob_arrays": LISTS | {"custom": {"logprob_arrays": True}},
}
ANTHROPIC = {
    "model": "tiny", "messages": [{"role": "user", "content": "a"}], "max_tokens": 3,
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}  # fmt: skip


@pytest.mark.parametrize(
    ("probe", "cause", "warning"),
    [
        pytest.param(
            "broken",
            "failed at the start",
            "Thinking budgets are off",
            marks=pytest.mark.each_release,
        ),
        ("absent", "scheduler runs without sglang-ext", ""),
    ],
)
def test_what_is_missing_is_named(tiny, probe, cause, warning):
    with serve(
        tiny, "--reasoning-parser qwen3", {"PROBE": probe}, cold=probe == "absent"
    ) as server:
        for key, request in KEYS.items():
            message = server.refusal("/generate", **generation(**request))
            assert key in message and cause in message
            assert (
                cause in server.http.post("/generate", json=generation(**request, stream=True)).text
            )
        assert cause in server.refusal("/v1/logprobs", items=[{"continuation": [5]}])
        check_reply(tiny, LISTS, server.generate(**LISTS))
        reply = server.post("/v1/messages", **ANTHROPIC)
        assert reply["usage"]["output_tokens"] == 3 and "thinking_forced" not in reply
        assert "thinking.budget_tokens is not enforced" in server.log() and warning in server.log()
        server.flush()


def test_items_come_again_where_a_pack_did_not_run_as_one(tiny):
    with serve(tiny, "--skip-tokenizer-init", {"PROBE": "bypassed"}) as server:
        check_bulk(server, tiny, packed=False)
        [state] = server.http.get("/server_info").json()["internal_states"]
        assert server.log().count("no longer packed") == 1
    assert "because of this model's attention" in state["sglang_ext"]["short items"]


def test_a_folder_with_no_weights_is_named(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    run = run_python(COMMAND, "score", "--model", tmp_path / "model", stdin="a", starts=1)
    assert run.returncode == 1, run.stderr
    assert re.match(r"sglang-ext: .*could not load.*weights", run.stderr.splitlines()[-1])


def test_half_precision_does_not_hide_a_small_step_of_training(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = str(shutil.copytree(tiny, tmp_path / "model"))
    tensors, rows = load_file(f"{tiny}/model.safetensors"), [{"text": [5, n]} for n in range(4)]
    load = "--model", model, "--dtype", "bfloat16"

    def score(*target, starts=0):
        flags = "in.jsonl", "--output", "out.jsonl", "--resume"
        return run_python(COMMAND, "score", *flags, *target, starts=starts)

    def train(factor):
        save_file({name: x * factor for name, x in tensors.items()}, "new")
        os.replace("new", f"{model}/model.safetensors")

    train(1)
    save("in.jsonl", rows[:2])
    with serve(model, "--dtype bfloat16 --admin-api-key admin") as server:
        assert score("--url", server.url).returncode == 0
        save("in.jsonl", rows), train(1.01)
        server.update(model)
        assert "from other weights" in score("--url", server.url).stderr
    assert "from other weights" in score(*load, starts=1).stderr
    train(1)
    assert "4 items" in score(*load, starts=1).stderr
