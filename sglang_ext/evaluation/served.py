"""One face for a server's URL and an Engine."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from sglang_ext import remote
from sglang_ext.client import Score, blamed, score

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
            if found := blamed(error):
                raise ValueError(f"{names[found[0]]}: {found[1]}") from None
            raise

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
    def __init__(self, url: str, api_key: str | None, retries: int = remote.RETRIES) -> None:
        super().__init__(url, api_key)
        self.server = remote.Server(url, api_key, retries)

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
        response = remote.wait(self.server.ask(route, json.dumps(body).encode() if body else None))
        if not response.is_success:
            raise remote.failure(response)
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
