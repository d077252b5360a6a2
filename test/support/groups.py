"""The groups of tests that one worker runs in a row, and how often each may start SGLang.

A group is a folder of `serving`, whose tests share a server, or else one file.
"""

import os
from collections import Counter
from pathlib import PurePath

# Each group's starts, forked and cold. One that is absent has none. The longest groups come first,
# so that the workers end together. A forked start takes 7 s of a core, and a cold one a minute.
STARTS = {
    "serving/small_pool": (2, 0),
    "serving/gpt2": (1, 1),
    "serving/test_speculation.py": (4, 0),
    "serving/test_install.py": (3, 1),
    "serving/reasoner": (1, 0),
    "serving/diffusion": (5, 0),
    "serving/test_lora.py": (1, 0),
    "serving/plain": (6, 0),
    "serving/test_degraded.py": (6, 1),
    "serving/test_ray.py": (1, 0),
    "serving/test_chat.py": (3, 0),
    "serving/tiny_gpt2": (1, 0),
    "serving/test_images.py": (2, 0),
    "serving/test_deterministic.py": (3, 0),
    "serving/test_model_kinds.py": (9, 0),
    "serving/test_hybrid.py": (3, 0),
    "serving/test_disaggregation.py": (3, 0),
    "serving/test_dp_attention.py": (3, 0),
    "serving/test_pressure.py": (1, 0),
    "serving/test_tensor_parallel.py": (1, 0),
    "serving/test_pipeline.py": (1, 0),
    "serving/test_turns.py": (1, 0),
    "serving/test_exported_metrics.py": (1, 0),
    # Its Engine hooks SGLang in the worker itself, and kills the fork server as it ends.
    "serving/test_engine.py": (0, 1),
}
_started = Counter()


def group_of(test_id):
    parts = PurePath(test_id.partition("::")[0]).parts[1:]
    return "/".join(parts[:2] if parts[:1] == ("serving",) else parts)


def rank_of(group):
    return list(STARTS).index(group) if group in STARTS else len(STARTS)


def count_start(cold):
    """Fail the running test if its group starts SGLang more often than `STARTS` allows."""
    group = group_of(os.environ["PYTEST_CURRENT_TEST"])
    _started[group, cold] += 1
    allowed = STARTS.get(group, (0, 0))[cold]
    assert _started[group, cold] <= allowed, (
        f"{group} may start SGLang {allowed} times {'cold' if cold else 'forked'}. "
        "Share a server, or raise the count in test/support/groups.py."
    )
