"""The scheduler, as it starts and as a request arrives."""

from typing import Any

import torch
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler

from sglang_ext import params
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.layers.logprobs import records
from sglang_ext.srt.managers import heads, output_logprobs
from sglang_ext.srt.managers.abilities import Abilities
from sglang_ext.srt.managers.state import ReqExt


def start(original: Original, scheduler: Scheduler) -> None:
    original(scheduler)
    scheduler.ext = abilities = Abilities.of(scheduler)
    if scheduler.is_generation and not abilities.obstacle and not abilities.deterministic:
        with torch.no_grad():
            heads.warm_up(scheduler.tp_worker.model_runner.model)
            speculative = not scheduler.spec_algorithm.is_none()
            records.warm_up(scheduler.model_config.vocab_size, scheduler.device, speculative)


def create_req(
    original: Original,
    scheduler: Scheduler,
    recv_req: TokenizedGenerateReqInput,
    *args: Any,
    **kwargs: Any,
) -> Req:
    sampling = recv_req.sampling_params
    custom = sampling.custom_params
    if not (isinstance(custom, dict) and custom.get("_ext_understood") is True):
        return original(scheduler, recv_req, *args, **kwargs)
    options = params.parse(custom)
    public = {k: v for k, v in custom.items() if not str(k).startswith(params.PRIVATE_PREFIX)}
    # SGLang ties a request with custom_params into a reference cycle, so drop what nobody reads.
    unread = all(map(params.is_ours, public)) and not recv_req.custom_logit_processor
    sampling.custom_params = None if options.alone or unread else public
    req = original(scheduler, recv_req, *args, **kwargs)

    abilities: Abilities = scheduler.ext
    if abilities.obstacle:
        if options.logprob_arrays:
            req.ext_refusal = (
                f"logprob_arrays and scoring cannot be combined with {abilities.obstacle}"
            )
        return req
    top_k, candidate_ids = int(recv_req.top_logprobs_num), list(recv_req.token_ids_logprob or ())
    generates = sampling.max_new_tokens != 0
    output = None
    if generates and not abilities.output_obstacle:
        output = output_logprobs.new_records(req, top_k, len(candidate_ids))
    req.ext = ReqExt(options, top_k, candidate_ids, output, abilities.max_scored_tokens)
    if output is not None or (options.logprob_arrays and not generates):
        req.logprob.top_logprobs_num, req.logprob.token_ids_logprob = 0, None
    elif options.return_entropy or options.return_ranks:
        req.ext_refusal = (
            f"an output's entropy and ranks cannot be combined with {abilities.output_obstacle}"
        )
    return req


def validate(original: Original, req: Req, *args: Any, **kwargs: Any) -> str | None:
    if req.ext_refusal:
        return req.ext_refusal
    if req.ext is None or req.ext.params.last_token is None:
        return original(req, *args, **kwargs)
    length, limit = len(req.origin_input_ids) + 1, req.ext.max_scored_tokens + 1
    return (
        f"an item has {length} tokens, and this server scores {limit}" if length > limit else None
    )
