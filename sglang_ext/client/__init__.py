"""Scoring through a server's URL or an Engine. It needs neither torch nor pydantic."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

from sglang_ext.api.results import Score
from sglang_ext.client.client import Client
from sglang_ext.client.http import RETRIES


def score(
    engine_or_url: Any,
    items: Iterable[Mapping[str, Any]],
    *,
    api_key: str | None = None,
    timeout: float | None = None,
    retries: int = RETRIES,
    **options: Any,
) -> list[Score]:
    """Score each item: a continuation after its context, or a conversation's assistant turns.

    `options` are the fields of `POST /v1/logprobs`, such as `top_k` and `on_error`, and also
    `stride` and `window` for long items. `api_key` defaults to $SGLANG_API_KEY. Raises ValueError
    on bad input, and TimeoutError after `timeout` seconds.
    """
    client = Client(engine_or_url, api_key, retries)
    return client.backend.run(_score(client, _listed(items), timeout, options))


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
    return await _score(Client(engine_or_url, api_key, retries), _listed(items), timeout, options)


async def _score(
    client: Client, items: list[Any], timeout: float | None, options: dict[str, Any]
) -> list[Score]:
    if "tokenize_only" in options:
        raise ValueError("tokenize_only gives no scores: use return_input_ids")
    try:
        async with asyncio.timeout(timeout):
            return await client.score(items, **options)
    except TimeoutError:
        raise TimeoutError(f"no result came within {timeout} seconds") from None


def _listed(items: Iterable[Mapping[str, Any]]) -> list[Any]:
    if isinstance(items, str | Mapping) or not (listed := list(items)):
        raise ValueError("items: must be a list of at least 1 item")
    return listed
