"""An item with images, whose length is known only once SGLang's processor has seen them.

The processor gets the item up to the first scored token after its last image. The rest is appended
as the ids that it already is, since encoding it again could change them.
"""

import dataclasses
import io
import math
from typing import Any

import numpy as np
import pybase64
import torch
from PIL import ExifTags, Image, ImageOps

from sglang_ext.api.limits import MAX_PIXELS
from sglang_ext.srt.compat import api
from sglang_ext.srt.managers.tokenizer.encoder import Images, ItemEncoder


def request_fields(item: np.ndarray, images: Images, encoder: ItemEncoder) -> dict[str, Any]:
    """Return the fields of a `/generate` whose prompt is the processor's share of the item."""
    manager, ids = encoder.manager, item[: images.end].tolist()
    if isinstance(manager.mm_processor, api.TransformersAutoMultimodalProcessor):
        # It takes only text, and adds BOS even to a text that has it.
        bos = encoder.texts.bos
        ids = ids[len(bos) :] if ids[: len(bos)] == bos else ids
    elif images.as_ids:
        return {"input_ids": ids, "image_data": images.data}
    text = manager.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return {"text": text, "image_data": images.data}


def fetched(given: list[Any]) -> tuple[list[Any], int]:
    """Return the images as their files' bytes, and their pixels in all. None is decoded yet."""
    files = [_file(getattr(image, "url", image)) for image in given]
    try:
        pixels = sum(math.prod(Image.open(io.BytesIO(file)).size) for file in files)
    except Image.DecompressionBombError:
        pixels = MAX_PIXELS + 1
    except OSError:
        raise ValueError("an image cannot be decoded") from None
    if pixels > MAX_PIXELS:
        raise ValueError(f"its images are past the limit of {MAX_PIXELS} pixels")
    return files, pixels


def _file(image: Any) -> bytes:
    if isinstance(image, Image.Image):  # an Engine's caller may give one
        ImageOps.exif_transpose(image).save(buffer := io.BytesIO(), "TIFF")
        return buffer.getvalue()
    return api.get_image_bytes(image.removeprefix("file://") if isinstance(image, str) else image)


def upright(given: Any, file: bytes) -> Any:
    """Return the image for SGLang, turned as its EXIF says, as `datasets` and transformers do."""
    image = Image.open(io.BytesIO(file))
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        turned = ImageOps.exif_transpose(image)
        turned = turned.convert("RGB") if turned.mode in ("CMYK", "YCbCr") else turned
        turned.save(buffer := io.BytesIO(), "PNG", compress_level=0)
        file = buffer.getvalue()
    url = f"data:image/*;base64,{pybase64.b64encode_as_string(file)}"
    return dataclasses.replace(given, url=url, content_hash=None) if hasattr(given, "url") else url


def expanded(
    ids: np.ndarray, positions: np.ndarray, end: int, processed: list[int], media: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return an item's ids and positions, with the processor's ids in place of the first `end`."""
    if media is None or not media.mm_items:
        raise ValueError("the context has no placeholder for an image")
    if media.im_token_id is not None and media.im_token_id in ids[end:]:
        raise ValueError("an image's placeholder belongs in the context, and cannot be scored")
    early = positions[positions < end]
    runs = np.split(early, np.flatnonzero(np.diff(early) > 1) + 1) if len(early) else []
    moved = [run + _shift(run, ids[:end], processed) for run in runs]
    moved.append(positions[len(early) :] + len(processed) - end)
    return np.concatenate([np.array(processed, np.int32), ids[end:]]), np.concatenate(moved)


def _shift(run: np.ndarray, before: np.ndarray, after: list[int]) -> int:
    """Return how far a turn has moved. Where its ids occur several times, their order decides."""

    def occurrences(ids: list[int]) -> list[int]:
        return [
            start
            for start, token in enumerate(ids)
            if token == turn[0] and ids[start : start + len(turn)] == turn
        ]

    turn = before[run].tolist()
    old, new = occurrences(before.tolist()), occurrences(after)
    if len(old) != len(new):
        raise ValueError("a turn before an image cannot be located in the processor's ids")
    return new[old.index(run[0])] - int(run[0])


def append_text(media: Any, ids: list[int]) -> None:
    """Lengthen what the processor gave for each token."""
    if media.padded_input_ids is not None:
        media.padded_input_ids = [*media.padded_input_ids, *ids]
    if (rotary := media.mrope_positions) is not None:
        further = rotary.max() + 1 + torch.arange(len(ids), device=rotary.device)
        media.mrope_positions = torch.cat([rotary, further.expand(len(rotary), -1)], 1)
    if media.token_type_ids is not None:
        types = torch.as_tensor(media.token_type_ids).flatten()
        media.token_type_ids = torch.cat([types, types.new_zeros(len(ids))])
