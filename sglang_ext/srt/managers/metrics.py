"""Our entries on SGLang's `/metrics`. Without `--enable-metrics`, nothing is counted."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from sglang_ext.srt.compat.api import get_observability

_HELP = {
    "scored_tokens_total": "Prompt tokens that were scored: packed, fused, or in SGLang's chunks.",
    "scoring_calls_waiting": "Scoring calls that wait for memory or for their turn to be read.",
    "guided_requests_total": "Generation requests with guidance.",
    "forced_closes_total": "Thinking blocks that a budget or a loop has closed.",
}


def add(name: str, amount: int = 1, **labels: str) -> None:
    if get_observability().enable_metrics:
        metric = _metric(name, tuple(labels))
        (metric.labels(**labels) if labels else metric).inc(amount)


@contextmanager
def waiting() -> Iterator[None]:
    add("scoring_calls_waiting")
    try:
        yield
    finally:
        add("scoring_calls_waiting", -1)


@cache
def _metric(name: str, labels: tuple[str, ...]) -> Any:
    # The import reads which folder the processes share, and SGLang sets that as it starts.
    from prometheus_client import Counter, Gauge

    if name.endswith("_total"):
        return Counter(f"sglang_ext:{name}", _HELP[name], labels)
    return Gauge(f"sglang_ext:{name}", _HELP[name], labels, multiprocess_mode="livesum")
