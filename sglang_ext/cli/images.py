"""A row's images, which are sent within the call, since the server may be another machine."""

import posixpath
import re
from collections.abc import Callable
from typing import Any

import fsspec
import pybase64

_SENT_AS_IT_IS = re.compile(r"(https?://|data:).*|[A-Za-z0-9+/]{80,}={0,2}", re.DOTALL)


def replace(item: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy of the item, with `change` applied to each image."""

    def part(old: Any) -> Any:
        if not isinstance(old, dict) or old.get("type") != "image_url":
            return old
        return old | {"image_url": old["image_url"] | {"url": change(old["image_url"]["url"])}}

    item = dict(item)
    if "image_data" in item:
        item["image_data"] = list(map(change, item["image_data"]))
    for key in "context", "continuation":
        if isinstance(turns := item.get(key), list) and turns and isinstance(turns[0], dict):
            item[key] = [
                turn | {"content": list(map(part, turn["content"]))}
                if isinstance(turn.get("content"), list)
                else turn
                for turn in turns
            ]
    return item


def listed(item: dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    if "image_data" in item or list in map(type, item.values()):
        replace(item, found.append)
    return found


def check(image: Any, folder: str) -> None:
    if isinstance(path := _located(image, folder), str) and not _SENT_AS_IT_IS.fullmatch(path):
        system, inside = fsspec.core.url_to_fs(path)
        if not system.isfile(inside):
            raise ValueError(f"no image is at {path[:300]}")


def inline(image: Any, folder: str) -> str:
    found = _located(image, folder)
    if isinstance(found, str):
        if _SENT_AS_IT_IS.fullmatch(found):
            return found
        with fsspec.open(found, "rb") as file:
            found = file.read()
    return f"data:image/*;base64,{pybase64.b64encode_as_string(found)}"


def _located(image: Any, folder: str) -> str | bytes:
    """Parquet holds an image as bytes, or as an object with `bytes` and `path`."""
    if isinstance(image, dict):
        if isinstance(image.get("bytes"), str):  # as our JSON Lines write them
            return pybase64.b64decode(image["bytes"])
        image = image.get("bytes") or image.get("path")
    if not isinstance(image, str | bytes):
        raise ValueError("an image must be a path, a URL or bytes")
    if isinstance(image, bytes) or "://" in image or _SENT_AS_IT_IS.fullmatch(image):
        return image
    return posixpath.join(folder, image.replace("\\", "/"))
