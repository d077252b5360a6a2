"""A row's images, which are sent within the call, since the server may be another machine."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import fsspec
import pybase64

from sglang_ext.data.rows import Fields, Row

_SENT_AS_IT_IS = re.compile(r"(https?://|data:).*|[A-Za-z0-9+/]{80,}={0,2}", re.DOTALL)


def load(row: Row, folder: str, check_only: bool) -> None:
    """Put each image's bytes into the row's items. A missing image becomes the row's error."""
    try:
        for name, item in row.items.items():
            if "image_data" in item or list in map(type, item.values()):
                row.items[name] = _replace(item, partial(_inline, folder, check_only))
    except (OSError, ValueError) as error:
        row.error = f"an image cannot be read: {error}"


def _replace(item: Fields, change: Callable[[Any], Any]) -> Fields:
    """Return a copy of the item, with `change` applied to each image."""

    def part(old: Any) -> Any:
        if not isinstance(old, dict) or old.get("type") != "image_url":
            return old
        return old | {"image_url": old["image_url"] | {"url": change(old["image_url"]["url"])}}

    def message(old: Fields) -> Fields:
        has_parts = isinstance(old.get("content"), list)
        return old | {"content": list(map(part, old["content"]))} if has_parts else old

    item = dict(item)
    if "image_data" in item:
        item["image_data"] = list(map(change, item["image_data"]))
    for key in "context", "continuation":
        if isinstance(turns := item.get(key), list) and turns and isinstance(turns[0], dict):
            item[key] = list(map(message, turns))
    return item


def _inline(folder: str, check_only: bool, image: Any) -> str:
    """Return a URL. Parquet holds an image as bytes, or as an object with `bytes` and `path`."""
    if isinstance(image, dict):
        data = image.get("bytes")  # text, where our JSON Lines wrote it
        image = pybase64.b64decode(data) if isinstance(data, str) else data or image.get("path")
    if not isinstance(image, str | bytes):
        raise ValueError("it must be a path, a URL or bytes")
    if isinstance(image, str):
        if _SENT_AS_IT_IS.fullmatch(image):
            return image
        path = image if "://" in image else posixpath.join(folder, image.replace("\\", "/"))
        system, inside = fsspec.core.url_to_fs(path)
        if not system.isfile(inside):
            raise ValueError(f"no image is at {path[:300]}")
        image = b"" if check_only else system.cat_file(inside)
    return "" if check_only else f"data:image/*;base64,{pybase64.b64encode_as_string(image)}"
