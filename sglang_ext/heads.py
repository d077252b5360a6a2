"""`load_head`: a checkpoint's head, without the rest of its model."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

_HEAD = re.compile(r"((.*\.)?(lm_head|embed_out|output_layer)|output|head)\.[^.]+")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|(word_|tok_)?embeddings|embed)\.[^.]+")
_MULTIPLIERS = "logit_scale", "lm_head_multiplier", "output_multiplier", "output_multiplier_scale"
_FLOATS = torch.bfloat16, torch.float16, torch.float32

Find = Callable[[str], str | None]  # the path of one of the model's files, if it has it


@dataclass(frozen=True)
class LoadedHead:
    """Its logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`."""

    weight: Tensor  # [V, H]
    logit_scale: float = 1.0
    softcap: float | None = None
    bias: Tensor | None = None


def load_head(
    model: str | Path,
    *,
    revision: str | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
) -> LoadedHead:
    """Of a model's name or folder. Only the file that holds the head is fetched."""
    find = partial(
        cached_file, model, revision=revision, _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,  # offline, a missing file looks like one
    )  # fmt: skip
    if (path := find("config.json")) is None:
        raise FileNotFoundError(f"{model} has no config.json, or cannot be reached")
    config = json.loads(Path(path).read_bytes())
    config |= config.get("text_config") or config.get("llm_config") or {}
    files = _files(find, model)
    module = _module(list(files), config.get("tie_word_embeddings"), model)
    parts = {name.removeprefix(module) for name in files if name.startswith(module)}
    tensors = {
        part: _read(find, files[module + part], module + part)
        for part in parts & {"weight", "bias"}
    }
    if parts - {"bias"} != {"weight"} or tensors["weight"].dtype not in _FLOATS:
        raise ValueError(f"the head of {model} is quantised, and load_head reads only plain ones")
    tensors = {part: tensor.to(device, dtype) for part, tensor in tensors.items()}
    softcap = config.get("final_logit_softcapping") or 0
    return LoadedHead(
        tensors["weight"], _scale(config), softcap if softcap > 0 else None, tensors.get("bias")
    )


def _files(find: Find, model: str | Path) -> dict[str, str]:
    """The file of each tensor."""
    for name in "model.safetensors", "pytorch_model.bin":
        if index := find(f"{name}.index.json"):
            return json.loads(Path(index).read_bytes())["weight_map"]
        if path := find(name):
            is_pickle = name.endswith(".bin")
            return dict.fromkeys(_mapped(path) if is_pickle else safe_open(path, "pt").keys(), name)
    raise FileNotFoundError(f"{model} has no model.safetensors or pytorch_model.bin")


def _module(names: list[str], is_tied: bool | None, model: str | Path) -> str:
    """How the names of the head's tensors begin. Longer ones are those of drafts or encoders."""
    for pattern in {True: [_EMBEDDING, _HEAD], None: [_HEAD, _EMBEDDING], False: [_HEAD]}[is_tied]:
        if modules := [name.rpartition(".")[0] for name in names if pattern.fullmatch(name)]:
            return min(modules, key=lambda name: ("vision" in name, len(name))) + "."
    raise ValueError(f"no tensor of {model} has a name that a head is known by")


def _read(find: Find, file: str, name: str) -> Tensor:
    if (path := find(file)) is None:
        raise FileNotFoundError(f"{file}, which holds {name}, is missing")
    if file.endswith(".bin"):
        return _mapped(path)[name].clone()
    return safe_open(path, "pt").get_tensor(name)


def _mapped(path: str) -> dict[str, Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def _scale(config: dict[str, Any]) -> float:
    if scaling := config.get("logits_scaling"):  # Granite divides by it
        return scaling if "hyperclovax" in config.get("model_type", "") else 1 / scaling
    return float(next(filter(None, map(config.get, _MULTIPLIERS)), 1))
