"""Hostile values for every key of ours, and for SGLang's logprob fields."""

import json

from hypothesis import strategies as st

from sglang_ext.api import params, scoring
from support.harness import generation

KEYS = sorted(params.PUBLIC_KEYS | {"_ext_request", "_ext_result", "__req__"})
FIELDS = [
    "return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob",
    "return_text_in_logprobs", "return_flat_raw_top_logprobs", "return_flat_raw_top_logprobs_b64",
    "return_flat_raw_output_top_logprobs",
]  # fmt: skip
SCORING = sorted(scoring.ScoreRequest.model_fields.keys() - {"items"})
_SCALARS = [
    None, True, False, -1, 0, 1, 2, 3, 1002, 1003, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, 1e-320,
    1e308, float("nan"), float("inf"), "", "a", "\ud800", "\0", "base64", "AAAAAA==", "</think>",
    "sequential", "{}",
]  # fmt: skip
# Each scalar, and the shapes that some key takes.
VALUES = [
    *_SCALARS,
    *([value] for value in (None, True, -1, 5, 2**63, 0.5, "a", "\ud800", [5], [], {})),
    [], {}, {"a": 1}, {"\ud800": 1}, [5] * 400, [{"role": "user", "content": "\ud800"}],
    {"dtype": "int32", "shape": [2**40], "data": ""},
]  # fmt: skip
values = st.sampled_from(VALUES) | st.recursive(
    st.sampled_from(_SCALARS) | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def check_answered(server, route, body):
    """It is served or refused. Python's JSON carries NaN and lone surrogates."""
    headers = {"Content-Type": "application/json"}
    response = server.http.post(route, content=json.dumps(body), headers=headers, timeout=60)
    assert response.status_code in (200, 400), (body, response.text)


def check_generate(server, custom, fields=None, batch=False):
    ids = [[5, 6, 7], [8, 9]] if batch else [5, 6, 7]
    check_answered(server, "/generate", generation(ids, 2, custom=custom, **fields or {}))
