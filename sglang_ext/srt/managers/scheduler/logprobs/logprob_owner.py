"""Who computes a request's logprobs. This is decided once, at admission.

From here on, `req.return_logprob` says only whether SGLang computes the output's logprobs, and
`req.ext_state.logprobs` what we compute.
"""

from sglang_ext.srt.compat.api import Req, picks_own_candidates
from sglang_ext.srt.layers.logprobs.scan import record_layout
from sglang_ext.srt.managers.io_struct import LogprobRequest
from sglang_ext.srt.managers.scheduler.capabilities import Capabilities
from sglang_ext.srt.managers.scheduler.req_state import LogprobState, OutputRecords

_HANDED_WORDS = 256  # of a record, from a prefill server to a decode server


def decide(req: Req, asked: LogprobRequest, capabilities: Capabilities) -> str | None:
    """Take as much as this server allows, or say why the request fails."""
    selector = "an input_candidate_selector" if picks_own_candidates(req) else None
    if conflict := capabilities.logprob_conflict or selector:
        return asked.only_ours and f"{asked.only_ours} cannot be combined with {conflict}"
    if capabilities.disaggregated and asked.item is None:
        if not asked.only_ours:
            return None  # SGLang's router joins the lists of the two servers
        if refusal := _past_the_hand_over(asked):
            return refusal
    if asked.rows and asked.rows.count != (scored := len(req.origin_input_ids) - asked.start - 1):
        return f"{asked.rows.field} needs lists for the {scored} tokens that the model scores"
    generates = req.sampling_params.max_new_tokens != 0
    conflict = capabilities.output_conflict if generates else None
    if conflict and (asked.entropy or asked.ranks):
        return f"an output's entropy and ranks cannot be combined with {conflict}"
    # In its lists, SGLang reports the next token even for a request that generates none.
    take(req, asked, outputs=not conflict if generates else asked.as_arrays)
    return None


def _past_the_hand_over(asked: LogprobRequest) -> str | None:
    if asked.start >= 0:
        return (
            f"with --disaggregation-mode, {asked.only_ours} cannot cover the prompt of a "
            "generation: score it on a prefill server"
        )
    if (over := record_layout.words(asked.top_k, len(asked.candidate_ids)) - _HANDED_WORDS) > 0:
        return (
            f"with --disaggregation-mode, logprob_arrays has room for {over} fewer values than "
            "this request asks for: an entry of the top k takes 2, and a candidate 1"
        )
    return None


def take(req: Req, asked: LogprobRequest, outputs: bool) -> None:
    # A streaming session goes on from its KV, so the rows of its history are gone.
    streams = req.session is not None and req.session.streaming
    scores = 0 <= asked.start < len(req.origin_input_ids) and not streams
    req.ext_state.logprobs = ours = LogprobState(asked, asked.start if scores else -1)
    if outputs:
        req.return_logprob = False
        req.logprob.top_logprobs_num, req.logprob.token_ids_logprob = 0, None
        if req.sampling_params.max_new_tokens != 0:
            words = record_layout.words(asked.top_k, len(asked.candidate_ids))
            ours.output = OutputRecords(4 * words)
