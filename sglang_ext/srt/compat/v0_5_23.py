"""SGLang 0.5.23. Every release's module has these names; their meaning is described here."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from sglang.srt.managers.schedule_policy import CLIP_MAX_NEW_TOKENS, AddReqResult, PrefillAdder
from sglang.srt.mem_cache import common, memory_pool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.utils.common import get_image_bytes, use_intel_amx_backend
from sglang.srt.utils.hf_transformers import get_tokenizer
from torch import Tensor

from sglang_ext.srt.compat import targets

_POLICY = "srt.managers.schedule_policy"
_BATCH = "srt.managers.schedule_batch"

FEATURE_HOOKS = targets.FEATURE_HOOKS | {
    f"{_POLICY}.SchedulePolicy.calc_priority": "scheduler.schedule.order_queue",
    f"{_POLICY}.PrefillAdder.add_one_req": "scheduler.schedule.admit",
    f"{_POLICY}.PrefillAdder._get_dllm_remain_tokens": "scheduler.diffusion.first_chunk",
    f"{_BATCH}.Req._compute_max_prefix_len": "scheduler.schedule.prefix_limit",
    f"{_BATCH}.ScheduleBatch._get_decode_retraction_order": "scheduler.schedule.retraction_order",
    f"{_BATCH}.ScheduleBatch.retract_decode": "scheduler.schedule.retract",
    f"{_BATCH}.MultimodalDataItem.set_pad_value": "media.identify",
    "srt.speculative.eagle_utils.eagle_sample": "scheduler.verify.accept_tree",
}

BLOCK_DRAFTERS: tuple[str, ...] = ()
# A `LogitsProcessor` that overrides one of these has arithmetic of its own.
HEAD_METHODS: tuple[str, ...] = ("_get_logits", "_compute_lm_head", "_copy_logits_to_buffer")


# The tokenizer manager


def held_back(manager: Any) -> int:
    """How far `max_req_input_len` lies below the smaller of the window and the KV pool."""
    return 6


def own_logprob_fields(request: Any) -> dict[str, bool]:
    """Fields of this release's requests under which SGLang must compute the logprobs."""
    return {}


def own_attention_fields(request: Any) -> dict[str, bool]:
    """Fields of this release's requests that change what a token attends to."""
    return {}


def new_output_ids(batch_output: Any, row: int) -> Sequence[int]:
    return batch_output.output_ids[row]


# The scheduler


def own_conflicts(scheduler: Any) -> dict[str, bool]:
    """Options of this release that rule out our logprobs, guidance and budgets."""
    return {"--enable-pdmux": scheduler.enable_pdmux}


def picks_own_candidates(req: Req) -> bool:
    """Whether a subclass of the scheduler has replaced this request's top k by its own choice."""
    return False


def forget_candidate_rows(req: Req) -> None:
    """Keep SGLang from scoring a request's candidates for each position."""


def ordered_queue(given: Any, returned: Any) -> list[Req]:
    """The list in which `calc_priority` leaves its order."""
    return given


def retracting_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The batch among the arguments of `retract_decode`."""
    return args[0]


def preempt_for(req: Req, adder: PrefillAdder, scheduler: Any) -> None:
    adder.preempt_to_schedule(req)


def retract(req: Req, scheduler: Any) -> None:
    """Free a request's memory, so that it can be queued again."""
    common.release_kv_cache(req, scheduler.tree_cache, checkpoint=False)
    req.reset_for_retract()
    if scheduler.chunked_req is req:
        scheduler.chunked_req = None


def discard(req: Req, scheduler: Any) -> None:
    """End a request at once, and send nothing."""
    req.finished_reason = FINISH_ABORT()
    if req.kv.holds_kv or req.kv.holds_mamba:
        common.release_kv_cache(req, scheduler.tree_cache, checkpoint=False)


def finish_after_step(req: Req, reason: FINISH_ABORT) -> None:
    req.to_finish = reason


def admit_for_diffusion(new_batch: Callable[..., Any], scheduler: Any, running: Any) -> Any:
    """Call `get_new_batch_dllm` for arrivals alone: SGLang prepares no next round for them."""
    batch = new_batch(scheduler, running)
    scheduler.dllm_manager.staging_queue = []
    return batch


def requeue_diffusion(scheduler: Any) -> None:
    """After a retraction, which leaves requests both among the running and among the waiting."""
    manager, retracted = scheduler.dllm_manager, set(scheduler.waiting_queue)
    manager.waiting_queue = [req for req in manager.waiting_queue if req not in retracted]
    for req in retracted:
        req.init_diffusion_llm(scheduler.dllm_config)


def release_finished(req: Req, scheduler: Any) -> None:
    """Free a request's memory, of which the prefix cache keeps what it can."""
    common.release_kv_cache(req, scheduler.tree_cache, checkpoint=True)


# The forward pass


def wrap_delayed_sample(result: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap the function, if there is one, that samples a batch after `run_batch` has returned."""
    if result.delay_sample_func is not None:
        result.delay_sample_func = wrap(result.delay_sample_func)


def is_all_greedy(sampling_info: Any) -> bool:
    return sampling_info.is_all_greedy


def finish_logits(sampler: Any, logits: Tensor, sampling_info: Any) -> Any:
    """Apply custom processors and the repair of NaN. Returns the `sampling_info` to draw with."""
    sampler._preprocess_logits(logits, sampling_info)
    if sampling_info.has_custom_logit_processor:
        sampling_info = copy.copy(sampling_info)
        sampling_info.has_custom_logit_processor = False
    return sampling_info


def has_own_layout(processor: Any, head: Any) -> bool:
    """Whether an option of this release spreads the head over other ranks than the TP group's."""
    return False


def live_vocab_size(processor: Any) -> int:
    """Logits from this id on are padding."""
    return processor.vocab_size


def layer_states(backend: Any, layer: Any) -> Any:
    """A gated delta layer's `conv` and `temporal` states, by slot."""
    return backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id)


def cached_kv(backend: Any, layer: Any) -> tuple[Tensor, Tensor]:
    """The keys and values of `torch_native` attention, by slot."""
    pool = backend.token_to_kv_pool
    return pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)


def window_slots(backend: Any, slots: Tensor) -> Tensor:
    """The window cache's slots for those of the full one."""
    return backend.token_to_kv_pool.translate_loc_from_full_to_swa(slots)


def store_kv(backend: Any, layer: Any, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    where = memory_pool.KVWriteLoc(slots, backend.swa_out_cache_loc)
    backend.token_to_kv_pool.set_kv_buffer(layer, where, keys, values)
