"""The functions that we hook in every release. A release's module adds its own.

Targets are under `sglang`. A hook takes the original function, then that function's arguments.
"""

SCHEDULER = "srt.managers.scheduler.Scheduler"
COMPONENTS = "srt.managers.scheduler_components"
_TOKENIZER = "srt.managers.tokenizer_manager.TokenizerManager"
_INPUT = "srt.managers.io_struct.GenerateReqInput"
_OPENAI = "srt.entrypoints.openai"
_CHAT = f"{_OPENAI}.serving_chat.OpenAIServingChat"
_COMPLETION = f"{_OPENAI}.serving_completions.OpenAIServingCompletion"
_RESPONSES = f"{_OPENAI}.serving_responses"
_PIPELINE = "srt.managers.scheduler_pp_mixin"
_STREAMER = f"{COMPONENTS}.output_streamer.SchedulerOutputStreamer"
_LISTS = f"{COMPONENTS}.logprob_result_processor.SchedulerLogprobResultProcessor"
_EXPORTER = "srt.observability.request_metrics_exporter.RequestMetricsExporter"
_LOGPROBS = "srt.layers.logprob_processor"
_BACKENDS = "srt.model_executor.model_runner_components.attention_backend_setup"
_RUNNER = "srt.model_executor.model_runner.ModelRunner"
_DRAFTS = "srt.speculative.draft_utils.DraftBackendFactory"
_ADAPTERS = "srt.lora.lora_manager.LoRAManager"
_NATIVE = "srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"
_DELTA = "srt.layers.attention.linear.gdn_backend.GDNAttnBackend"
_HYBRID = "srt.layers.attention.hybrid_linear_attn_backend.HybridLinearAttnBackend"
_SPEC = "kernels.ops.speculative"
_LORA = "srt.lora.backend.torch_backend.TorchNativeLoRABackend"

# These hooks are under `sglang_ext.srt.hooks`.
OTHER_RELEASE_HOOKS = {f"{_TOKENIZER}.generate_request": "other_release.refuse_keys"}
FEATURE_HOOKS = {
    "srt.parser.template_manager.TemplateManager.initialize_templates": (
        "tokenizer.request.attach_scorer"
    ),
    "srt.server_args.PortArgs.init_new": "launch.make_ports",
    "srt.entrypoints.api_contract.generate_contract_error": "tokenizer.routes.check_generate",
    "srt.entrypoints.http_server.serve_generate_request": "tokenizer.routes.handle_generate",
    f"{_OPENAI}.serving_base.OpenAIServingBase.handle_request": "tokenizer.routes.handle_openai",
    f"{_CHAT}._convert_to_internal_request": "tokenizer.routes.convert_openai",
    f"{_COMPLETION}._convert_to_internal_request": "tokenizer.routes.convert_openai",
    f"{_RESPONSES}.OpenAIServingResponses.create_responses": "tokenizer.routes.handle_responses",
    "srt.entrypoints.anthropic.serving.AnthropicServing.handle_messages": (
        "tokenizer.routes.handle_messages"
    ),
    f"{_TOKENIZER}.generate_request": "tokenizer.routes.generate",
    f"{_OPENAI}.utils.to_openai_style_logprobs": "tokenizer.routes.completion_logprobs",
    f"{_CHAT}._build_token_logprobs_from_raw": "tokenizer.routes.chat_logprobs",
    f"{_RESPONSES}._build_output_text_logprobs": "tokenizer.routes.response_logprobs",
    f"{_INPUT}.normalize_batch_and_arguments": "tokenizer.request.normalize",
    f"{_INPUT}.__getitem__": "tokenizer.request.pick",
    f"{_TOKENIZER}._validate_one_request": "tokenizer.request.validate",
    f"{_TOKENIZER}._create_tokenized_object": "tokenizer.request.tokenized",
    f"{SCHEDULER}.init_model_worker": "scheduler.admission.start",
    f"{SCHEDULER}.init_request_dispatcher": "scheduler.weights.watch_messages",
    f"{SCHEDULER}.flush_cache": "scheduler.weights.flush",
    "srt.model_loader.loader._initialize_model": "scheduler.weights.make_model",
    "srt.layers.vocab_parallel_embedding.ParallelLMHead.__init__": "scheduler.weights.make_head",
    "srt.layers.logits_processor.LogitsProcessor._compute_lm_head": "scheduler.weights.add_bias",
    f"{SCHEDULER}.get_internal_state": "scheduler.admission.describe",
    f"{SCHEDULER}._create_generation_req": "scheduler.admission.create_req",
    "srt.managers.utils.validate_input_length": "scheduler.admission.validate",
    f"{SCHEDULER}._add_request_to_queue": "scheduler.schedule.enqueue",
    f"{SCHEDULER}._should_defer_prefill": "scheduler.schedule.defer_prefill",
    f"{SCHEDULER}.update_running_batch": "scheduler.schedule.before_decode",
    f"{SCHEDULER}.pause_generation": "scheduler.schedule.pause",
    f"{_BACKENDS}._build_full_attention_backend_from_str": "scheduler.diffusion.attention_backend",
    f"{SCHEDULER}.get_new_batch_dllm": "scheduler.diffusion.next_batch",
    f"{SCHEDULER}._fetch_waiting_reqs": "scheduler.diffusion.fetch",
    f"{SCHEDULER}.process_batch_result_dllm": "scheduler.diffusion.collect",
    f"{SCHEDULER}.finish_dllm_forward": "scheduler.diffusion.checkpoint",
    "srt.managers.schedule_batch.ScheduleBatch.prepare_for_extend": (
        "scheduler.forward.prepare_prefill"
    ),
    f"{SCHEDULER}.run_batch": "scheduler.forward.run_batch",
    f"{_RUNNER}.forward": "scheduler.forward.run_model",
    f"{_LOGPROBS}.InputLogprobProcessor.forward": "scheduler.forward.input_logprobs",
    f"{_RUNNER}.sample": "scheduler.sample.guide",
    "srt.layers.sampler.Sampler.forward": "scheduler.sample.sample",
    f"{_LOGPROBS}.OutputLogprobProcessor.compute_logprobs": "scheduler.sample.exact_logprobs",
    "srt.speculative.eagle_worker_common.build_eagle_verify_input": "scheduler.verify.share_drafts",
    "srt.speculative.ngram_worker.NGRAMWorker._prepare_draft_tokens": (
        "scheduler.verify.share_ngrams"
    ),
    "srt.disaggregation.utils.MetadataBuffers.set_buf": "scheduler.disaggregation.send",
    "srt.disaggregation.decode.DecodeTransferQueue._commit_transfer_to_req": (
        "scheduler.disaggregation.receive"
    ),
    "srt.managers.schedule_batch.ScheduleBatch.prepare_for_prebuilt": (
        "scheduler.disaggregation.enter"
    ),
    f"{SCHEDULER}._pp_prepare_tensor_dict": "scheduler.pipeline.send",
    f"{SCHEDULER}._pp_prep_batch_result": "scheduler.pipeline.receive",
    f"{_PIPELINE}._pp_can_skip_output_comm": "scheduler.pipeline.can_skip",
    f"{SCHEDULER}.process_batch_result": "scheduler.result.collect",
    f"{_LISTS}.add_input_logprob_return_values": "scheduler.result.list_prompt",
    f"{_STREAMER}.stream_output": "scheduler.result.stream",
    f"{SCHEDULER}.send_abort_output": "scheduler.result.send_abort",
    f"{_STREAMER}.build_additional_customized_info": "scheduler.result.send",
    f"{_TOKENIZER}._handle_batch_output": "tokenizer.reply.receive",
    f"{_TOKENIZER}.update_request_meta_info": "tokenizer.reply.annotate",
    f"{_TOKENIZER}.add_logprob_to_meta_info": "tokenizer.reply.add_logprobs",
    f"{_TOKENIZER}._coalesce_streaming_chunks": "tokenizer.reply.coalesce",
    "srt.utils.json_response.orjson_response": "tokenizer.reply.respond",
    f"{_EXPORTER}._format_output_data": "tokenizer.reply.export",
}

# SGLang serves without these, if it cannot import them.
OPTIONAL_MODULES = _RESPONSES, "srt.speculative.ngram_worker"

# On the CPU platform only. These hooks are under `sglang_ext.platform`.
PLATFORM_HOOKS = {
    "srt.utils.numa_utils.init_threads_binding": "parallel.share_cores",
    "srt.distributed.bootstrap._resolve_dist_init_method": "parallel.rendezvous",
    f"{_RUNNER}.maybe_enable_batch_invariant_mode": "sampling.skip_batch_invariance",
    f"{_RUNNER}._extend_forward_kwargs": "models.in_model_dtype",
    f"{_RUNNER}.load_model": "models.scale_routed",
    "kernels.ops.sampling.murmur_hash.murmur_hash32": "sampling.hash_positions",
    f"{_LORA}.prepare_lora_batch": "lora.prepare_batch",
    f"{_LORA}.run_lora_a_sgemm": "lora.route",
    f"{_LORA}.run_lora_b_sgemm": "lora.route",
    f"{_ADAPTERS}.__init__": "lora.without_pinning",
    f"{_ADAPTERS}.load_lora_adapter": "lora.without_pinning",
    f"{_ADAPTERS}.load_lora_adapter_from_tensors": "lora.without_pinning",
    f"{_NATIVE}.forward_extend": "attention.forward",
    f"{_NATIVE}.forward_decode": "attention.forward",
    f"{_DELTA}.forward_extend": "delta.forward",
    f"{_DELTA}.forward_decode": "delta.forward",
    f"{_HYBRID}.update_mamba_state_after_mtp_verify": "delta.commit",
    "kernels.ops.attention.fla.layernorm_gated.RMSNorm.forward": "delta.gated_norm",
    "kernels.ops.elementwise.elementwise.fused_sigmoid_mul": "delta.gate_output",
    "kernels.ops.attention.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat_contiguous": (
        "delta.split_projections"
    ),
    "srt.arg_groups.overrides.supports_mamba_cache_extra_buffer": "delta.has_no_buffer",
    f"{_DRAFTS}.create_decode_backend": "attention.draft_steps",
    f"{_DRAFTS}.create_draft_extend_backend": "attention.draft_extend",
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
