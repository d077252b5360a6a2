import os

# Each worker has a core, which its servers share with it. This is read as torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.groups import group_of, rank_of

# Without a GPU, the kernels run in Triton's interpreter. It is chosen when they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Name each test's group before xdist reads it, and sort them after pytest has."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item.nodeid)))
    yield
    items.sort(key=lambda item: (rank_of(group := group_of(item.nodeid)), group))
