"""What we import from SGLang under the same name in every release."""

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.distributed.parallel_state import get_world_group
from sglang.srt.dllm.algorithm import algo_name_to_cls
from sglang.srt.dllm.algorithm.base import DllmAlgorithm
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from sglang.srt.entrypoints.openai.serving_chat import normalize_tool_content
from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
from sglang.srt.entrypoints.openai.utils import token_id_to_bytes
from sglang.srt.environ import envs
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.layers.logits_processor import (
    LogitsMetadata,
    LogitsProcessor,
    LogitsProcessorOutput,
    should_apply_lm_head_quant_method,
)
from sglang.srt.layers.logprob_processor import InputLogprobProcessor, LogprobResult
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.layers.sampler import Sampler
from sglang.srt.lora.utils import get_lm_head_pruned_lens
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.io_struct import (
    GenerateReqInput,
    TokenizedGenerateReqInput,
    unwrap_from_pickle,
)
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager
from sglang.srt.mem_cache.allocation import alloc_token_slots
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.cuda_graph_config import Backend as GraphBackend
from sglang.srt.model_executor.cuda_graph_config import Phase as GraphPhase
from sglang.srt.model_executor.cuda_graph_config import with_phase
from sglang.srt.multimodal.processors.transformers_auto import TransformersAutoMultimodalProcessor
from sglang.srt.parser.jinja_template_utils import process_content_for_template_format
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import (
    get_disagg,
    get_exec,
    get_observability,
    get_parallel,
    get_schedule,
    get_serving,
    get_spec,
    mamba_checkpoint_grid,
)
from sglang.srt.sampling.sampling_params import (
    CustomParamValue,
    SamplingParams,
    get_request_reasoning_end_token_ids,
    get_request_reasoning_in_grammar,
)
