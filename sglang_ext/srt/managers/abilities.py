"""What this scheduler's options let us take over from SGLang."""

from dataclasses import dataclass

from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.layers.sampler import Sampler
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel, get_schedule, get_spec

# These verify through `eagle_sample`.
_SERVED_SPECULATION = (None, "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")


@dataclass(frozen=True)
class Abilities:
    """Each obstacle names the option that rules a feature out, or is None."""

    obstacle: str | None
    output_obstacle: str | None
    guidance_obstacle: str | None
    guided_scoring_obstacle: str | None
    budget_obstacle: str | None
    deterministic: bool
    max_scored_tokens: int  # the most tokens that a request which generates none may feed

    @classmethod
    def of(cls, scheduler: Scheduler) -> "Abilities":
        runner, algorithm = scheduler.tp_worker.model_runner, get_spec().speculative_algorithm
        modes = get_exec().deterministic
        deterministic = bool(modes.enable_deterministic_inference or modes.rl_on_policy_target)
        obstacles = {
            "--pp-size": get_parallel().pp_size > 1,
            "--disaggregation-mode": get_disagg().disaggregation_mode != "null",
            "--dllm-algorithm": scheduler.tp_worker.is_dllm(),
            "--enable-pdmux": scheduler.enable_pdmux,
            "--speculative-algorithm UNO": algorithm == "UNO",
            "MLX": not hasattr(runner, "sampler"),
        }
        samplers = {
            f"--speculative-algorithm {algorithm}": algorithm not in _SERVED_SPECULATION,
            "--enable-watermark": get_exec().features.enable_watermark,
            "a custom sampler": type(getattr(runner, "sampler", None)) is not Sampler,
        }
        exact = {"speculation in a deterministic mode": deterministic and algorithm is not None}
        config = scheduler.model_config
        pairs = obstacles | {
            "DP attention": is_dp_attention_enabled(),
            "--enable-hisparse": scheduler.enable_hisparse,
            "an encoder-decoder model": config.is_encoder_decoder,
        }
        decoding_pairs = pairs | {
            "--speculative-algorithm": algorithm is not None,
            "--enable-mixed-chunk": get_schedule().enable_mixed_chunk,
            "--max-running-requests 1, since a pair takes 2": scheduler.max_running_requests < 2,
            "n-gram embeddings": config.use_ngram_embedding,
        }
        # SGLang holds back a few positions for generation. Scoring needs none, only KV slots.
        window = config.context_len
        slots = scheduler.max_total_num_tokens - 2 * scheduler.page_size
        roomy = scheduler.max_req_len == window - 1 and slots > window
        return cls(
            obstacle=_first(obstacles),
            output_obstacle=_first(samplers | exact),
            guidance_obstacle=_first(decoding_pairs),
            guided_scoring_obstacle=_first(pairs),
            budget_obstacle=_first(obstacles | samplers),
            deterministic=deterministic,
            max_scored_tokens=window if roomy else scheduler.max_req_input_len - 1,
        )


def _first(conditions: dict[str, bool]) -> str | None:
    return next((name for name, holds in conditions.items() if holds), None)
