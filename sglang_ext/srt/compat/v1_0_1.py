"""SGLang 1.0.1. `v0_5_23.py` describes each name."""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.disaggregation.mode import FAKE_BOOTSTRAP_HOST
from sglang.srt.hf_transformers import get_tokenizer
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.managers import io_struct
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.scheduler_components.prefill_admission import (
    CLIP_MAX_NEW_TOKENS,
    AddReqResult,
    PrefillAdder,
)
from sglang.srt.mem_cache import memory_pool
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.multimodal.media_io import get_image_bytes
from sglang.srt.utils.device import use_intel_amx_backend
from torch import Tensor

from sglang_ext.srt.compat import targets

_ADDER = f"{targets.COMPONENTS}.prefill_admission.PrefillAdder"
_RESULTS = f"{targets.COMPONENTS}.batch_result_processor.SchedulerBatchResultProcessor"
_VERIFY = "srt.sampling.sampling_pipeline.VerifyStep"

FEATURE_HOOKS = targets.FEATURE_HOOKS | {
    "srt.managers.schedule_policies.planner.SchedulePlanner.calc_priority": (
        "scheduler.schedule.order_queue"
    ),
    f"{_ADDER}.add_one_req": "scheduler.schedule.admit",
    f"{_ADDER}._get_dllm_remain_tokens": "scheduler.diffusion.first_chunk",
    "srt.managers.req.Req._compute_max_prefix_len": "scheduler.schedule.prefix_limit",
    "srt.managers.schedule_batch.decode_retraction_order": "scheduler.schedule.retraction_order",
    "srt.managers.schedule_batch.retract_decode": "scheduler.schedule.retract",
    f"{targets.SCHEDULER}._set_sampling_launch_state": "scheduler.verify.keep_logits",
    f"{_VERIFY}.adjust": "scheduler.verify.adjust",
    f"{_VERIFY}.commit": "scheduler.verify.commit",
    f"{_RESULTS}._can_emit_before_retire": "scheduler.result.can_emit_early",
}

BLOCK_DRAFTERS: tuple[str, ...] = ("DFLASH", "DSPARK")
HEAD_METHODS: tuple[str, ...] = (
    "_get_logits", "_compute_lm_head", "_copy_logits_to_buffer", "_finish_logits",
)  # fmt: skip


# The tokenizer manager


def held_back(manager: Any) -> int:
    return 6 + manager.num_reserved_tokens


def own_logprob_fields(request: Any) -> dict[str, bool]:
    return {"decision_layout": request.decision_layout is not None}


def own_attention_fields(request: Any) -> dict[str, bool]:
    return {
        "bidir_prefix_len": request.bidir_prefix_len >= 0,
        "decision_layout": request.decision_layout is not None,
    }


def new_output_ids(batch_output: Any, row: int) -> Sequence[int]:
    return io_struct.row_output_ids(batch_output, row)


# The scheduler


def own_conflicts(scheduler: Any) -> dict[str, bool]:
    # Its graph samples by itself, and its runtime splices requests.
    runner = scheduler.tp_worker.model_runner
    return {"Unlimited-OCR's own decoding": getattr(runner, "uocr_greedy_graph", None) is not None}


def picks_own_candidates(req: Req) -> bool:
    return req.logprob.input_candidate_selector is not None


def forget_candidate_rows(req: Req) -> None:
    req.logprob.token_ids_logprob_rows = None


def ordered_queue(given: Any, returned: Any) -> list[Req]:
    return returned


def retracting_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kwargs["batch"]


def preempt_for(req: Req, adder: PrefillAdder, scheduler: Any) -> None:
    adder.preempt_to_schedule(req, scheduler.request_retirer)


def retract(req: Req, scheduler: Any) -> None:
    scheduler.request_retirer.retract(req, evict_for_req_count=0, offload_kv=False)


def discard(req: Req, scheduler: Any) -> None:
    req.finish_outside_step(FINISH_ABORT())
    scheduler.request_retirer.release(req, checkpoint=False)


def finish_after_step(req: Req, reason: FINISH_ABORT) -> None:
    req.request_finish(reason)


def admit_for_diffusion(new_batch: Callable[..., Any], scheduler: Any, running: Any) -> Any:
    return new_batch(scheduler, running, [])


def requeue_diffusion(scheduler: Any) -> None:
    """A request is in one list at a time."""


def release_finished(req: Req, scheduler: Any) -> None:
    scheduler.request_retirer.release(req, checkpoint=True)


# The forward pass


def wrap_delayed_sample(result: Any, wrap: Callable[[Any], Any]) -> None:
    """Every batch is sampled within `run_batch`."""


def is_all_greedy(sampling_info: Any) -> bool:
    return sampling_info.facts.all_greedy


def finish_logits(sampler: Any, logits: Tensor, sampling_info: Any) -> Any:
    """The sampling pipeline has applied them before it calls the sampler."""
    return sampling_info


def has_own_layout(processor: Any, head: Any) -> bool:
    return processor._is_lm_head_vp(head)


def live_vocab_size(processor: Any) -> int:
    return processor.valid_vocab_size or processor.vocab_size


def layer_states(backend: Any, layer: Any) -> Any:
    return backend.state_layer_cache(layer.layer_id)


def cached_kv(backend: Any, layer: Any) -> tuple[Tensor, Tensor]:
    cache = backend.kv_layers.read(layer.layer_id)
    return cache.key(), cache.value()


def window_slots(backend: Any, slots: Tensor) -> Tensor:
    return backend.runner_ids.ids_in(torch_native_backend.IdSpaceKind.SLIDING_WINDOW, slots)


def store_kv(backend: Any, layer: Any, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    windows = torch_native_backend.window_write_locs(backend.runner_ids, backend.swa_out_cache_loc)
    where = memory_pool.KVWriteLoc(slots, window_locs=windows)
    backend.kv_layers.layer(layer.layer_id).store(layer, where, keys, values)
