"""One face for a server's URL and an Engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import httpx

from sglang_ext.client import Score, score

Ids = list[int]


class Served(ABC):
    def __init__(self, target: Any, api_key: str | None = None) -> None:
        self.target, self.api_key = target, api_key

    def score(
        self, items: Sequence[Mapping[str, Any]], names: Sequence[str], **options: Any
    ) -> list[Score]:
        """An error calls an item by its name, since the user never sees the call."""
        try:
            return score(self.target, items, api_key=self.api_key, **options)
        except ValueError as error:
            named = re.sub(r"^items\[(\d+)\](\.|: )", lambda m: f"{names[int(m[1])]}: ", str(error))
            raise ValueError(named) from None

    def window(self, wanted: int | None, name: str) -> int:
        """The context window, or the shorter one that the user's option `name` asks for."""
        if wanted is None:
            return self.context_len
        if not isinstance(wanted, int) or not 1 <= wanted <= self.context_len:
            raise ValueError(f"{name} must be from 1 to the context window, {self.context_len}")
        return wanted

    @property
    @abstractmethod
    def context_len(self) -> int: ...

    @abstractmethod
    def model_info(self) -> dict[str, Any]: ...

    @abstractmethod
    def encode(self, texts: list[str], special: bool) -> list[Ids]: ...

    @abstractmethod
    def decode(self, rows: list[Ids]) -> list[str]: ...

    @abstractmethod
    def generate(self, **request: Any) -> list[dict[str, Any]]: ...


class Remote(Served):
    @cached_property
    def context_len(self) -> int:
        if not (length := self._ask("/v1/models")["data"][0].get("max_model_len")):
            raise RuntimeError(f"{self.target} does not tell its context window")
        return length

    def model_info(self) -> dict[str, Any]:
        return self._ask("/model_info")

    def encode(self, texts: list[str], special: bool) -> list[Ids]:
        body = {"prompt": texts, "add_special_tokens": special}
        return self._ask("/v1/tokenize", body)["tokens"] if texts else []

    def decode(self, rows: list[Ids]) -> list[str]:
        body = {"tokens": rows, "skip_special_tokens": False}
        return self._ask("/v1/detokenize", body)["text"] if rows else []

    def generate(self, **request: Any) -> list[dict[str, Any]]:
        return self._ask("/generate", request)

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        url = self.target.rstrip("/").removesuffix("/v1") + route
        headers = {} if self.api_key is None else {"Authorization": f"Bearer {self.api_key}"}
        try:
            response = httpx.request(
                "POST" if body else "GET", url, json=body, headers=headers, timeout=None
            )
        except httpx.TransportError as error:
            raise ConnectionError(f"cannot reach {self.target}: {error}") from error
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise PermissionError(f"{url} wants a valid API key")
        if response.status_code == httpx.codes.BAD_REQUEST:
            raise ValueError(response.json().get("error", response.json())["message"])
        if response.status_code != httpx.codes.OK:
            raise RuntimeError(f"{url} answered {response.status_code}: {response.text}")
        return response.json()


class Local(Served):
    @property
    def context_len(self) -> int:
        return self.target.tokenizer_manager.model_config.context_len

    def model_info(self) -> dict[str, Any]:
        tokenizer = self.target.server_args.tokenizer_path
        info = self.target.get_model_info()
        return info | {"tokenizer_path": tokenizer or info["model_path"]}

    def encode(self, texts: list[str], special: bool) -> list[Ids]:
        tokenizer = self.target.tokenizer_manager.tokenizer
        return [tokenizer.encode(text, add_special_tokens=special) for text in texts]

    def decode(self, rows: list[Ids]) -> list[str]:
        tokenizer = self.target.tokenizer_manager.tokenizer
        return [tokenizer.decode(row, skip_special_tokens=False) for row in rows]

    def generate(self, **request: Any) -> list[dict[str, Any]]:
        return self.target.generate(**request)
