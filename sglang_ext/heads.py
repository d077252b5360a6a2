"""`load_head`: a checkpoint's head, without the rest of its model.

No config key is trusted to say what a head does. The model's own class is built with no weights,
and its forward pass is run on logits of our choosing.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import conversion_mapping, core_model_loading
from transformers.utils import cached_file

_FLOATS = torch.bfloat16, torch.float16, torch.float32
_TINY, _HUGE = 2.0**-20, 2.0**40
_MORE = "its logits are more than a matrix product with a bias, a scale and a cap"

Find = Callable[[str], str | None]  # the path of one of the model's files, if it has it


@dataclass(frozen=True)
class LoadedHead:
    """Its logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`."""

    weight: Tensor  # [V, H]
    logit_scale: float = 1.0
    softcap: float | None = None
    bias: Tensor | None = None


class Form(NamedTuple):
    """What a model's forward pass does around its output layer."""

    scale: float
    softcap: float | None
    vocab_size: int  # it drops any further logits
    is_bare: bool  # the layer has no bias, and takes the last hidden states as they are


def load_head(
    model: str | Path,
    *,
    revision: str | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
) -> LoadedHead:
    """Return the head of a model's name or folder. Only the file that holds it is fetched.

    Raises ValueError unless a `LoadedHead` gives the logits that transformers would.
    """
    find = finder(model, revision)
    if find("config.json") is None:
        raise FileNotFoundError(f"{model} has no config.json, or cannot be reached")
    files = files_of(find, model)
    try:
        options: Any = {"trust_remote_code": trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(model, revision=revision, **options)
        empty = without_weights(config, **options)
        shape, names = empty.get_output_embeddings().weight.shape, _stored_names(empty, files)
        form = form_of(empty)
    except Exception as error:  # a model's class is a program, and may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"the head of {model} cannot be loaded by itself: {cause}") from error
    tensors = {part: read(find, files[name], name) for part, name in names.items()}
    if tensors["weight"].dtype not in _FLOATS or tensors["weight"].shape != shape:
        raise ValueError(f"the head of {model} is quantised, or does not fit its config")
    tensors = {part: x[: form.vocab_size].to(device, dtype) for part, x in tensors.items()}
    return LoadedHead(tensors["weight"], form.scale, form.softcap, tensors.get("bias"))


def without_weights(config: Any, trust_remote_code: bool = False) -> Any:
    """Return the model of a config, on the meta device."""
    name, *_ = config.architectures or [None]
    if config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder model")
    if name and not trust_remote_code and not hasattr(transformers, name):
        raise ValueError(f"transformers has no {name}; see trust_remote_code")
    own = getattr(transformers, name or "", None)
    with torch.device("meta"):
        if own and own.can_generate():
            return own._from_config(config).eval()
        auto = transformers.AutoModelForCausalLM
        return auto.from_config(config, trust_remote_code=trust_remote_code).eval()


class _Body(tuple[Tensor]):
    """Stands in for what a model's layers return: their hidden states, and nothing else."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


@torch.no_grad()
def form_of(model: Any) -> Form:
    """Return the form that gives this model's logits, or raise ValueError. It spoils the model."""
    head: Any = model.get_output_embeddings()
    if head.__class__ is not nn.Linear:
        raise ValueError("its output layer is not one plain matrix")
    size, width = head.weight.shape
    random = torch.Generator().manual_seed(0)
    hidden = torch.randn(1, 2, width, generator=random, dtype=torch.float32)
    dots = torch.randn(1, 2, size, generator=random, dtype=torch.float64) * 30
    dots[0, 0, :2] = dots.new_tensor([_TINY, _HUGE])
    inputs: list[Tensor] = []

    def body(*_: object, **__: object) -> _Body:
        return _Body([hidden.clone()])

    def output_layer(given: Tensor) -> Tensor:
        inputs.append(given)
        return dots.clone()

    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and head not in module.modules():
            module.forward = body
    head.weight = nn.Parameter(torch.zeros(()).expand(size, width))
    head.forward = output_layer  # type: ignore[assignment, method-assign]
    try:
        logits = model(input_ids=torch.ones(1, 2, dtype=torch.int64)).logits.double()
    except RuntimeError as error:  # from a layer with no weights, as BERT has before its head
        raise ValueError(_MORE) from error

    least, most = (float(f"{x:.7g}") for x in (logits[0, 0, 0] / _TINY, logits[0, 0, 1]))
    softcap = most if most < least * _HUGE / 2 else None
    expected = dots[..., : logits.shape[-1]] * least
    expected = expected if softcap is None else softcap * torch.tanh(expected / softcap)
    is_scaled = len(inputs) == 1 and inputs[0].std() > 0 and least > 0
    is_scaled = is_scaled and torch.allclose(inputs[0] / inputs[0].std(), hidden / hidden.std())
    if not is_scaled or not torch.allclose(logits, expected, 1e-5, 1e-6):
        raise ValueError(_MORE)
    is_bare = head.bias is None and torch.equal(inputs[0], hidden)
    return Form(least, softcap, logits.shape[-1], is_bare)


def _stored_names(model: Any, files: dict[str, str]) -> dict[str, str]:
    """Return the checkpoint's names for the head's weight, and for any bias."""
    changes, state = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in changes if isinstance(x, core_model_loading.WeightRenaming)]
    rename = partial(core_model_loading.rename_source_key, meta_state_dict=state)
    stored = {rename(key, renamings, [], model.base_model_prefix)[0]: key for key in files}
    head, found = model.get_output_embeddings(), {}
    prefix = next(name for name, module in model.named_modules() if module is head)
    for part, tensor in head.named_parameters():
        # A head that is stored counts, even if the config ties it to the embedding.
        tied = (n for n, x in model.named_parameters(remove_duplicate=False) if x is tensor)
        for name in f"{prefix}.{part}", *tied:
            module = name.rpartition(".")[0] + "."
            if any(key.startswith(module) and key not in state for key in stored):
                raise ValueError("it is quantised, or has parts that its class does not know")
            if name in stored:
                found[part] = stored[name]
                break
        else:
            raise ValueError(f"no tensor of the checkpoint is its {part}")
    return found


def finder(model: str | Path, revision: str | None, **options: Any) -> Find:
    return partial(
        cached_file, model, revision=revision, _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,  # offline, a missing file looks like one
        **options,
    )  # fmt: skip


def files_of(find: Find, model: str | Path) -> dict[str, str]:
    """Return the file of each tensor."""
    for name in "model.safetensors", "pytorch_model.bin":
        if path := find(name):
            is_pickle = name.endswith(".bin")
            return dict.fromkeys(_mapped(path) if is_pickle else safe_open(path, "pt").keys(), name)
        if index := find(f"{name}.index.json"):
            return json.loads(Path(index).read_bytes())["weight_map"]
    raise FileNotFoundError(f"{model} has no model.safetensors or pytorch_model.bin")


def read(find: Find, file: str, name: str, rows: int | None = None) -> Tensor:
    """Return a stored tensor, or its first rows."""
    if (path := find(file)) is None:
        raise FileNotFoundError(f"{file}, which holds {name}, is missing")
    if file.endswith(".bin"):
        return _mapped(path)[name][:rows].clone()
    return safe_open(path, "pt").get_slice(name)[:rows]


def _mapped(path: str) -> dict[str, Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=True)
