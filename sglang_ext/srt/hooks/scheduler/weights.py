"""The scheduler's weights: their updates, and what SGLang leaves out of their head."""

from typing import Any

from torch import Tensor

from sglang_ext.srt.compat.api import Scheduler
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.scheduler.logprobs import own_head
from sglang_ext.srt.managers.scheduler.runtime import Runtime


def watch_messages(original: Original, scheduler: Scheduler) -> None:
    original(scheduler)
    scheduler._request_dispatcher = _Watched(scheduler._request_dispatcher)


class _Watched:
    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def __call__(self, message: object) -> Any:
        Runtime.current.weights.note(message)
        return self.dispatcher(message)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dispatcher, name)


def flush(original: Original, scheduler: Scheduler, *args: Any, **kwargs: Any) -> bool:
    is_flushed = original(scheduler, *args, **kwargs)
    Runtime.current.weights.cache_is_stale &= not is_flushed
    return is_flushed


def make_head(original: Original, head: Any, *args: Any, **kwargs: Any) -> None:
    """Some models make a bias that their checkpoint lacks."""
    original(head, *args, **kwargs)
    if head.bias is not None:
        head.bias.data.zero_()


def make_model(original: Original, *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    is_backend = type(model).__module__ == "sglang.srt.models.transformers"
    if is_backend and getattr(model, "logits_processor", None) is not None:
        own_head.match_form(model)
    return model


def add_bias(
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """SGLang loads a head's bias, as Phi and GPT-J have one, and never applies it."""
    logits = original(processor, hidden_states, lm_head, *args, **kwargs)
    bias = getattr(lm_head, "bias", None)
    return logits if bias is None or hasattr(lm_head, "apply_lora") else logits.add_(bias)
