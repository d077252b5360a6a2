"""Scoring through a server's URL or an Engine. It needs neither torch nor pydantic."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

from sglang_ext.api.results import Score
from sglang_ext.client.client import Client
from sglang_ext.client.http import RETRIES


def score(engine_or_url: Any, items: Iterable[Mapping[str, Any]], **options: Any) -> list[Score]:
    """Score each item: a continuation after its context, or a conversation's assistant turns.

    `options` are the fields of `POST /v1/logprobs`, such as `top_k` and `on_error`; `stride` and
    `window` for long items; and `api_key`, `timeout` and `retries`. Raises ValueError on bad input,
    and TimeoutError after `timeout` seconds.
    """
    backend = Client(engine_or_url, options.get("api_key")).backend
    return backend.run(async_score(engine_or_url, _listed(items), **options))


async def async_score(
    engine_or_url: Any,
    items: Iterable[Mapping[str, Any]],
    *,
    api_key: str | None = None,
    timeout: float | None = None,
    retries: int = RETRIES,
    **options: Any,
) -> list[Score]:
    """`score` for an event loop. It takes a TokenizerManager too."""
    if "tokenize_only" in options:
        raise ValueError("tokenize_only gives no scores: use return_input_ids")
    try:
        async with asyncio.timeout(timeout):
            return await Client(engine_or_url, api_key, retries).score(_listed(items), **options)
    except TimeoutError:
        raise TimeoutError(f"no result came within {timeout} seconds") from None


def _listed(items: Iterable[Mapping[str, Any]]) -> list[Any]:
    if isinstance(items, str | Mapping) or not (listed := list(items)):
        raise ValueError("items: must be a list of at least 1 item")
    return listed
