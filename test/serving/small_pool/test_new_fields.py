"""Request fields that came with SGLang 1.0."""

import pytest
from support.guided import guided
from support.harness import BEFORE_1_0, generation

pytestmark = [pytest.mark.each_release, pytest.mark.skipif(BEFORE_1_0, reason="needs SGLang 1.0")]


def test_what_they_rule_out_is_refused_by_name(server):
    request = generation(**guided([5, 6], [7], 2, 2), bidir_prefix_len=1)
    assert "bidir_prefix_len" in server.refusal("/generate", **request)
