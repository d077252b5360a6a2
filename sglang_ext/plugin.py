"""The plugin's entry point, and the table of every SGLang name that it hooks.

A hook takes the original function first, then that function's arguments.
"""

import os
import pkgutil
from collections.abc import Mapping
from importlib.metadata import version

SGLANG_VERSION = "0.5.23"

_TOKENIZER = "srt.managers.tokenizer_manager.TokenizerManager"
_SCHEDULER = "srt.managers.scheduler.Scheduler"
_POLICY = "srt.managers.schedule_policy"
_BATCH = "srt.managers.schedule_batch.ScheduleBatch"
_STREAMER = "srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer"
_EXPORTER = "srt.observability.request_metrics_exporter.RequestMetricsExporter"
_LOGPROBS = "srt.layers.logprob_processor"
_SPEC = "kernels.ops.speculative"
_LORA = "srt.lora.backend.torch_backend.TorchNativeLoRABackend"

# Targets are under `sglang`, and these hooks under `sglang_ext.srt.hooks`.
FEATURE_HOOKS = {
    "srt.parser.template_manager.TemplateManager.initialize_templates": "request.attach_scorer",
    "srt.entrypoints.openai.serving_base.OpenAIServingBase.handle_request": "request.handle_openai",
    "srt.entrypoints.http_server.serve_generate_request": "request.handle_generate",
    "srt.managers.io_struct.GenerateReqInput.normalize_batch_and_arguments": "request.normalize",
    f"{_TOKENIZER}._validate_one_request": "request.validate",
    f"{_TOKENIZER}._create_tokenized_object": "request.tokenized",
    f"{_SCHEDULER}.init_model_worker": "admission.start",
    f"{_SCHEDULER}.get_internal_state": "admission.describe",
    f"{_SCHEDULER}._create_generation_req": "admission.create_req",
    "srt.managers.utils.validate_input_length": "admission.validate",
    f"{_SCHEDULER}._add_request_to_queue": "schedule.enqueue",
    f"{_POLICY}.SchedulePolicy.calc_priority": "schedule.order_queue",
    f"{_POLICY}.PrefillAdder.add_one_req": "schedule.admit",
    f"{_SCHEDULER}._should_defer_prefill": "schedule.defer_prefill",
    f"{_SCHEDULER}.update_running_batch": "schedule.before_decode",
    f"{_BATCH}._get_decode_retraction_order": "schedule.retraction_order",
    f"{_BATCH}.retract_decode": "schedule.retract",
    f"{_SCHEDULER}.pause_generation": "schedule.pause",
    f"{_SCHEDULER}._fetch_waiting_reqs": "schedule.fetch_for_diffusion",
    f"{_POLICY}.PrefillAdder._get_dllm_remain_tokens": "schedule.diffusion_chunk",
    f"{_BATCH}.prepare_for_extend": "forward.prepare_prefill",
    f"{_SCHEDULER}.run_batch": "forward.run_batch",
    "srt.layers.logits_processor.LogitsProcessor._get_pruned_states": "forward.prune",
    f"{_LOGPROBS}.InputLogprobProcessor.forward": "forward.input_logprobs",
    "srt.model_executor.model_runner.ModelRunner.sample": "sample.guide",
    "srt.layers.sampler.Sampler.forward": "sample.sample",
    f"{_LOGPROBS}.OutputLogprobProcessor.compute_logprobs": "sample.exact_logprobs",
    "srt.speculative.eagle_utils.eagle_sample": "sample.verify",
    f"{_SCHEDULER}.process_batch_result": "output.collect",
    f"{_STREAMER}.stream_output": "output.stream",
    f"{_SCHEDULER}.send_abort_output": "output.send_abort",
    f"{_STREAMER}.build_additional_customized_info": "output.send",
    f"{_TOKENIZER}._handle_batch_output": "output.receive",
    f"{_TOKENIZER}.update_request_meta_info": "output.annotate",
    f"{_TOKENIZER}.add_logprob_to_meta_info": "output.reply",
    f"{_TOKENIZER}._coalesce_streaming_chunks": "output.coalesce",
    "srt.utils.json_response.orjson_response": "output.respond",
    f"{_EXPORTER}._format_output_data": "output.export",
}

# On the CPU platform only. These hooks are under `sglang_ext.platform`.
PLATFORM_HOOKS = {
    "srt.utils.numa_utils.init_threads_binding": "parallel.share_cores",
    "srt.distributed.bootstrap._resolve_dist_init_method": "parallel.rendezvous",
    "srt.model_executor.model_runner.ModelRunner.maybe_enable_batch_invariant_mode": (
        "sampling.skip_batch_invariance"
    ),
    "kernels.ops.sampling.murmur_hash.murmur_hash32": "sampling.hash_positions",
    f"{_LORA}.prepare_lora_batch": "lora.prepare_batch",
    f"{_LORA}.run_lora_a_sgemm": "lora.route",
    f"{_LORA}.run_lora_b_sgemm": "lora.route",
    "srt.lora.lora_manager.LoRAManager.__init__": "lora.without_pinning",
    "srt.lora.lora_manager.LoRAManager.load_lora_adapter": "lora.without_pinning",
    "srt.lora.lora_manager.LoRAManager.load_lora_adapter_from_tensors": "lora.without_pinning",
    "srt.layers.attention.torch_native_backend.TorchNativeAttnBackend.forward_extend": (
        "attention.forward_extend"
    ),
    "srt.speculative.draft_utils.DraftBackendFactory.create_decode_backend": (
        "attention.draft_steps"
    ),
    "srt.speculative.draft_utils.DraftBackendFactory.create_draft_extend_backend": (
        "attention.draft_extend"
    ),
    "srt.mem_cache.memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": "slots.skip_copy_kernel",
    "srt.mem_cache.allocation.assign_req_to_token_pool_func": "slots.assign",
    f"{_SPEC}.cache_locs.assign_draft_cache_locs_contiguous_func": "slots.for_draft",
    f"{_SPEC}.cache_locs.fill_front_out_cache_loc_func": "slots.front",
    f"{_SPEC}.eagle.fill_accept_out_cache_loc_func": "slots.accepted",
    f"{_SPEC}.eagle.fill_bonus_tokens_func": "speculation.bonus_tokens",
    f"{_SPEC}.spec_tree.build_tree_kernel_efficient_func": "speculation.build_chain",
    f"{_SPEC}.spec_tree.verify_tree_greedy_func": "speculation.verify_greedy",
}

# Names that SGLang leaves as None without an accelerator, so there is nothing to wrap.
PLATFORM_FUNCTIONS = {
    "srt.speculative.eagle_utils.tree_speculative_sampling_target_only": (
        "speculation.verify_sampled"
    ),
    "srt.speculative.eagle_utils.top_k_renorm_prob": "sampling.keep_top_k",
    "srt.speculative.eagle_utils.top_p_renorm_prob": "sampling.keep_top_p",
}

applied: list[str] = []  # the targets that are hooked in this process


def register() -> None:
    """Apply our hooks, or stop the start: SGLang would only log a failure, and serve on."""
    found = version("sglang")
    if found.partition("+")[0] != SGLANG_VERSION:
        raise SystemExit(
            f"sglang-ext needs SGLang {SGLANG_VERSION}, and {found} is installed. "
            f"Run `pip install sglang=={SGLANG_VERSION}`, or uninstall sglang-ext."
        )
    try:
        _register_platform()
        if os.environ.get("SGLANG_EXT_DISABLE", "0").lower() in ("", "0", "false"):
            _register_features()
    except Exception as error:
        raise SystemExit(f"sglang-ext cannot start: {error!r}") from error


def _register_platform() -> None:
    from sglang.srt.platforms import current_platform

    if type(current_platform).__module__ != "sglang_ext.platform.cpu":
        return
    current_platform.prepare_sglang()
    apply_hooks(PLATFORM_HOOKS, "sglang_ext.platform")
    for target, function in PLATFORM_FUNCTIONS.items():
        setattr(*_locate(target), pkgutil.resolve_name(f"sglang_ext.platform.{function}"))


def _register_features() -> None:
    from sglang.srt.environ import envs

    if envs.SGLANG_RUST_SERVER.get():
        raise SystemExit(
            "sglang-ext cannot run under SGLANG_RUST_SERVER, which replaces the processes that "
            "it extends. Unset that, or set SGLANG_EXT_DISABLE=1."
        )
    from sglang_ext.srt.managers import http, state
    from sglang_ext.srt.managers.remasking.algorithm import Remasking

    apply_hooks(FEATURE_HOOKS, "sglang_ext.srt.hooks")
    setattr(*_locate(f"{_STREAMER}.has_additional_customized_info"), True)
    getattr(*_locate("srt.dllm.algorithm.algo_name_to_cls"))["Remasking"] = Remasking
    state.add_field()
    http.add_routes()
    # SGLang's extra HTTP workers load no plugins, only this module.
    os.environ.setdefault("SGLANG_HTTP_SERVER_APP_PATH", "sglang_ext.srt.hooks.worker_app:app")


def apply_hooks(table: Mapping[str, str], package: str) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    originals = {target: getattr(*_locate(target)) for target in table}
    for target, hook in table.items():
        function = pkgutil.resolve_name(f"{package}.{hook}")
        HookRegistry.register(f"sglang.{target}", function, HookType.AROUND)
    HookRegistry.apply_hooks()
    for target, original in originals.items():
        if getattr(*_locate(target)) is original:
            raise SystemExit(f"sglang-ext cannot start: SGLang did not let it hook sglang.{target}")
        applied.append(target)


def _locate(target: str) -> tuple[object, str]:
    """The owner and the name of an attribute that must exist."""
    path, _, name = f"sglang.{target}".rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise SystemExit(
            f"sglang-ext cannot start: sglang.{target} is missing ({error}). "
            f"It needs unmodified SGLang {SGLANG_VERSION}."
        ) from error
    return owner, name
