"""Output logprobs under speculation. On a GPU these run with overlap scheduling and CUDA graphs."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare
from support.budgeted import (
    budgeted,
    check_budget_with_a_grammar,
    check_budgeted,
    check_budgets,
    check_budgets_by_ids,
)
from support.checkpoints import END_THINK, THINK, tiny_llama
from support.drafts import (
    CHAIN,
    FAVOURITE,
    block_draft,
    deeper_copy,
    random_eagle,
    random_eagle3,
    tally,
)
from support.guided import (
    check_guided,
    check_guided_scoring,
    check_mixed_pairs,
    guided,
    guided_rows,
)
from support.harness import BEFORE_1_0, GPU, RETRACT, TOLERANCE, run_program, serve
from support.looping import check_loops
from support.packed import check_bulk
from support.probes import TWINS, check_twins
from support.scored import (
    arrays_of,
    check_arrays,
    check_mixed,
    check_reply,
    close,
    logits,
    random_ids,
    reference,
)

TREE = "--speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6"
TINY = "--reasoning-parser qwen3 --random-seed 0"
REPEATS = [5, 6, 7, 5, 6, 7, 5, 6]


def check_rescoring(server, prompt, reply, temperature):
    output, arrays = reply["output_ids"], arrays_of(reply, "output")
    assert arrays["token_ids"] == output
    rescored = server.score(prompt, output, temperature=temperature or 1, top_k=3)
    close(arrays["logprobs"], rescored["logprobs"])
    close(arrays["top_logprobs"], rescored["top_logprobs"])


@pytest.mark.each_release
class TestTinyModel:
    @pytest.fixture(
        scope="class",
        params=[
            "ngram",
            "chain",
            pytest.param("tree", marks=pytest.mark.skipif(not GPU, reason="needs a GPU")),
        ],
    )
    @classmethod
    def server(cls, request, tiny, tmp_path_factory):
        draft = deeper_copy(tmp_path_factory.mktemp("draft"), tiny)
        standalone = f"STANDALONE --speculative-draft-model-path {draft}"
        algorithm = {
            "ngram": "NGRAM --speculative-num-draft-tokens 6",
            "chain": f"{standalone} {CHAIN if GPU else ''}",  # the CPU's default
            "tree": f"{standalone} {TREE}",
        }[request.param]
        # On the CPU, one drafter is tested with overlap and one without.
        overlaps = GPU or request.param == "chain"
        module = "support.gpu_like_server" if overlaps else "sglang.launch_server"
        flags = f"{TINY} --speculative-algorithm {algorithm}"
        with serve(tiny, flags, RETRACT | TWINS, module=module) as server:
            assert server.http.get("/server_info").json()["disable_overlap_schedule"] != overlaps
            yield server

    @pytest.mark.parametrize("temperature", [0, 0.7])
    @pytest.mark.parametrize("custom", [None, {"logprob_arrays": True}])
    def test_logprobs_match_rescoring(self, server, temperature, custom):
        sampling, metas = {"temperature": temperature}, []
        for _ in range(3):  # NGRAM learns from earlier replies
            for reply in server.generate(
                [REPEATS] * 3, new=32, sampling=sampling, custom=custom, top_logprobs_num=3
            ):
                assert len(reply["output_ids"]) == 32
                check_rescoring(server, REPEATS, reply, temperature)
                metas.append(reply["meta_info"])
        assert min(tally(metas)) > 0

    def test_packs(self, server, tiny):
        check_bulk(server, tiny)

    def test_a_stop_inside_an_accepted_run(self, server):
        prompt = random_ids(12, 5)
        whole = [server.generate(prompt, new=16)["output_ids"] for _ in range(2)][-1]
        cut_runs = 0
        for stop in whole[2:10]:
            sampling = {"stop_token_ids": [stop], "ignore_eos": False}
            reply = server.generate(prompt, new=16, sampling=sampling, top_logprobs_num=3)
            check_rescoring(server, prompt, reply, 0)
            meta = reply["meta_info"]
            verified = 1 + meta.get("spec_verify_ct", 0) + meta.get("spec_num_correct_drafts", 0)
            cut_runs += verified > len(reply["output_ids"]) and reply["output_ids"][-1] == stop
        assert cut_runs > 0

    def test_only_some_requests_ask_under_retraction(self, server, tiny):
        metas = [meta for _ in range(2) for meta in check_mixed(server, tiny, count=14, new=24)]
        assert sum(meta["num_retractions"] for meta in metas) > 0
        assert min(tally(metas)) > 0

    def test_budgets_are_exact(self, server, tiny):
        metas = check_budgets(server, tiny)
        check_twins(server, "speculative step", "budget")
        assert sum(meta["num_retractions"] for meta in metas) > 0 and min(tally(metas)) > 0

    def test_budgets_beside_a_request_without_one(self, server, tiny):
        check_budgets_by_ids(server, tiny)

    def test_loops_are_ended(self, server):
        assert min(tally(check_loops(server))) > 0

    def test_a_budget_with_a_grammar(self, server):
        check_budget_with_a_grammar(server)

    def test_guided_scoring(self, server, tiny):
        check_guided_scoring(server, tiny)

    def test_guided_among_plain_requests_under_retraction(self, server, tiny):
        assert sum(check_mixed_pairs(server, tiny, count=16, new=14) for _ in range(2)) > 0

    def test_guided_drafts_are_accepted_and_obey_a_budget(self, server, tiny):
        request, metas = guided([*REPEATS, THINK], random_ids(70, 1), 1.5, 20), []
        for budget in None, None, 0, 7:  # NGRAM learns from the first
            request["custom"]["thinking_token_budget"] = budget
            metas.append((reply := server.generate(**request))["meta_info"])
            if budget is None:
                check_guided(tiny, request, reply, exact=True)
            else:
                negative, output = request["custom"]["negative_prompt_ids"], reply["output_ids"]
                rows = guided_rows(tiny, request["input_ids"], negative, output, 1.5)
                assert check_budgeted(tiny, request, reply, rows) == 1
        assert min(tally(metas)) > 0

    def test_a_short_soak(self, server):
        flags = f"--url {server.url} --requests 100 --distinct 30 --tolerance {TOLERANCE}"
        assert "Every check holds" in run_program("scripts/soak.py", flags)

    def test_an_item_may_fill_the_window(self, server, tiny):
        ids = random_ids(513, 6)
        check_arrays(server.score(ids[:1], ids[1:]), reference(tiny, ids[:1], ids[1:]), ids[1:])

    @pytest.mark.skipif(GPU, reason="the GPU's verifier is SGLang's own")
    @pytest.mark.parametrize("scale", [1, 2])
    def test_sampled_tokens_follow_the_target(self, server, tiny, scale):
        """All 27 ways to draw three tokens from a top 3. Every other call has a budget of three."""

        def following(path):
            return logits(tiny, [9, *path])[-1].lerp(logits(tiny, [*REPEATS, *path])[-1], scale)

        expected, keys = {(): 1.0}, {"guidance_scale": scale, "negative_prompt_ids": [9]}
        for _ in range(3):
            expected = {
                (*path, token): mass * share
                for path, mass in expected.items()
                for top in [(following(path) / 3).topk(3)]
                for token, share in zip(
                    top.indices.tolist(), top.values.softmax(0).tolist(), strict=True
                )
            }
        request = {"sampling": {"temperature": 3, "top_k": 3}, "return_logprob": False}
        budget = {"thinking_token_budget": 3, "thinking_start": REPEATS} | keys
        replies = []
        for _ in range(10 // scale):
            replies += server.generate([REPEATS] * 40, new=3, custom=keys, **request)
            replies += (closed := server.generate([REPEATS] * 40, new=4, custom=budget, **request))
            assert {reply["output_ids"][3] for reply in closed} == {END_THINK}
        counts = Counter(tuple(reply["output_ids"][:3]) for reply in replies)
        assert counts.keys() <= expected.keys()
        observed = [counts[path] for path in expected]
        assert chisquare(observed, len(replies) * np.array(list(expected.values()))).pvalue > 1e-3
        assert min(tally([reply["meta_info"] for reply in replies])) > 0


@pytest.mark.skipif(not GPU or BEFORE_1_0, reason="needs a GPU, and SGLang 1.0")
@pytest.mark.parametrize("algorithm", ["DFLASH", "DSPARK"])
def test_drafts_in_blocks(algorithm, tmp_path):
    target, draft = block_draft(tmp_path, algorithm)
    flags = f"{TINY} --speculative-algorithm {algorithm} --speculative-draft-model-path {draft}"
    flags += " --speculative-draft-attention-backend triton"
    with serve(target, flags, RETRACT | TWINS) as server:
        check_mixed(server, target, count=14, new=12)
        check_budgets_by_ids(server, target)
        run = {"input_ids": [FAVOURITE] * 4, "new": 16, "top_logprobs_num": 3}
        run["custom"] = {"logprob_arrays": True, "return_ranks": True}
        check_reply(target, run, reply := server.generate(**run))
        assert tally([reply["meta_info"]])[0] > 0
        # Every draft is right, so each budget ends at another place of a block.
        for temperature, budget in itertools.product((0, 0.7), range(7)):
            sampling = {"logit_bias": {str(FAVOURITE): 100}, "temperature": temperature}
            reply = server.generate(**budgeted([5, THINK], budget, 12), sampling=sampling)
            rest = [FAVOURITE] * (11 - budget)
            assert reply["output_ids"] == [FAVOURITE] * budget + [END_THINK, *rest]
            assert tally([reply["meta_info"]])[0] > 0
        check_twins(server, "speculative step", "budget")


@pytest.mark.parametrize(("name", "make"), [("EAGLE", random_eagle), ("EAGLE3", random_eagle3)])
def test_eagle_gets_its_hidden_states_beside_prompt_logprobs(name, make, tmp_path):
    target = tiny_llama(tmp_path / "target", num_hidden_layers=8)
    draft = f"--speculative-draft-model-path {make(tmp_path / 'draft', target)}"
    with serve(target, f"{TINY} --speculative-algorithm {name} {draft} {CHAIN}") as server:
        request = {
            "input_ids": random_ids(20, 0),
            "new": 8,
            "logprob_start_len": 0,
            "top_logprobs_num": 3,
        }
        reply = server.generate(**request)
        check_mixed(server, target, count=7, new=6)
        check_budgets_by_ids(server, target)
        check_guided_scoring(server, target)
        check_mixed_pairs(server, target, count=8, new=6)
    check_reply(target, request, reply)
    assert tally([reply["meta_info"]])[1] > 0
