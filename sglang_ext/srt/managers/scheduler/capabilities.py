"""What this scheduler's options let us take over from SGLang."""

from dataclasses import dataclass

from torch import nn

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import LogitsProcessor, Scheduler
from sglang_ext.srt.managers.scheduler.logprobs import own_head

_TREE_DRAFTERS = "EAGLE", "EAGLE3", "STANDALONE", "NGRAM"  # whose drafts a guided pair can share
_DRAFTERS = *_TREE_DRAFTERS, "FROZEN_KV_MTP", *api.BLOCK_DRAFTERS  # whose verifying we hook


@dataclass(frozen=True)
class Capabilities:
    """Each conflict names the option that rules a feature out, or is None."""

    logprob_conflict: str | None
    output_conflict: str | None
    guidance_conflict: str | None
    guided_scoring_conflict: str | None
    budget_conflict: str | None
    deterministic: bool
    pipelined: bool
    disaggregated: bool
    max_scored_tokens: int  # the most tokens that a request which generates none may feed

    @classmethod
    def of(cls, scheduler: Scheduler) -> "Capabilities":
        runner, algorithm = scheduler.tp_worker.model_runner, api.get_spec().speculative_algorithm
        modes = api.get_exec().deterministic
        deterministic = bool(modes.enable_deterministic_inference or modes.rl_on_policy_target)
        pipelined = api.get_parallel().pp_size > 1
        disaggregated = api.get_disagg().disaggregation_mode != "null"
        conflicts = {
            "--pp-size under speculation": pipelined and algorithm is not None,
            "--dllm-algorithm": scheduler.tp_worker.is_dllm(),
            "--speculative-algorithm UNO": algorithm == "UNO",
            "MLX": not hasattr(runner, "sampler"),
            **api.own_conflicts(scheduler),
        }
        samplers = {
            f"--speculative-algorithm {algorithm}": algorithm not in (None, *_DRAFTERS),
            "--enable-watermark": api.get_exec().features.enable_watermark,
            "a custom sampler": type(getattr(runner, "sampler", None)) is not api.Sampler,
        }
        exact = {"speculation in a deterministic mode": deterministic and algorithm is not None}
        config = scheduler.model_config
        pairs = conflicts | {
            "--pp-size": pipelined,
            "--disaggregation-mode": disaggregated,
            "--enable-hisparse": scheduler.enable_hisparse,
            "an encoder-decoder model": config.is_encoder_decoder,
        }
        # There SGLang may turn a decoding step into a prefill, as it does for mixed chunks.
        has_graphs = hasattr(runner.prefill_cuda_graph_runner, "prefill_backend_name")
        decoding_pairs = pairs | {
            f"--speculative-algorithm {algorithm}": algorithm not in (None, *_TREE_DRAFTERS),
            "DP attention under speculation": api.is_dp_attention_enabled()
            and algorithm is not None,
            "DP attention with prefill graphs": api.is_dp_attention_enabled() and has_graphs,
            "--enable-mixed-chunk": api.get_schedule().enable_mixed_chunk,
            "--max-running-requests 1, since a pair takes 2": scheduler.max_running_requests < 2,
            "n-gram embeddings": config.use_ngram_embedding,
        }
        # A second pass through a head that the ranks share would leave the others waiting.
        parallel, dp_attention = api.get_parallel(), api.is_dp_attention_enabled()
        shared_head = (
            {
                "DP attention without --enable-dp-lm-head": not parallel.enable_dp_lm_head,
                "DP attention with --lm-head-vp-size": (
                    getattr(parallel, "lm_head_vp_size", 1) or 1
                )
                > 1,
            }
            if dp_attention
            else {}
        )
        # SGLang holds back a few positions for generation. Scoring needs none, only KV slots.
        window = config.context_len
        slots = scheduler.max_total_num_tokens - 2 * scheduler.page_size
        roomy = scheduler.max_req_len >= window - 1 and slots > window
        return cls(
            logprob_conflict=first_conflict(conflicts) or _head_conflict(runner.model, config),
            output_conflict=first_conflict(samplers | exact),
            guidance_conflict=first_conflict(decoding_pairs),
            guided_scoring_conflict=first_conflict(pairs | shared_head),
            budget_conflict=first_conflict(conflicts | samplers),
            deterministic=deterministic,
            pipelined=pipelined,
            disaggregated=disaggregated,
            max_scored_tokens=window if roomy else scheduler.max_req_input_len - 1,
        )


def first_conflict(conditions: dict[str, bool]) -> str | None:
    return next((name for name, holds in conditions.items() if holds), None)


def _head_conflict(model: nn.Module, config: object) -> str | None:
    """Return a conflict if the model's own processor may bypass the method that we hook."""
    for module in model.modules():
        if isinstance(module, LogitsProcessor):
            kind = type(getattr(module, "input_logprob_processor", None))
            if getattr(kind, "forward", None) is not api.InputLogprobProcessor.forward:
                return "this model's own input_logprob_processor"
    return own_head.conflict(model, config)
