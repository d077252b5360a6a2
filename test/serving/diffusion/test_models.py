"""Remasking with each model class, at other block lengths."""

import pytest
from support.checkpoints import LLADA2_MASK, tiny_llada2
from support.denoised import Model, block_flag, check_long_blocks, denoised
from support.harness import serve
from support.probes import DENOISING, check_twins
from support.scored import random_ids


@pytest.fixture(scope="module")
def llada2(tmp_path_factory):
    return tiny_llada2(tmp_path_factory.mktemp("llada2"))


@pytest.mark.each_release
def test_llada2_with_its_own_block_length(llada2):
    with serve(llada2[0], "--dllm-algorithm Remasking --context-length 250", DENOISING) as server:
        check_long_blocks(server, Model(llada2[1], 32, LLADA2_MASK))
        check_twins(server, "remasking")
        # The window holds seven whole blocks.
        reply = server.generate(**denoised(random_ids(200, 0, 1000), 40, denoising_steps=1))
        assert len(reply["output_ids"]) == 24
        assert reply["meta_info"]["finish_reason"]["type"] == "length"


def test_llada2_with_no_row_to_spare_and_no_prefix_cache(llada2, tmp_path):
    flags = "--dllm-algorithm Remasking --max-running-requests 2 --disable-radix-cache"
    with serve(llada2[0], f"{flags} {block_flag(tmp_path, 8)}") as server:
        check_long_blocks(server, Model(llada2[1], 8, LLADA2_MASK))
