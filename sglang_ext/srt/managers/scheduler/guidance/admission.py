"""Admission of a guided pair: checking that it can run, making its shadow, and adding both."""

from array import array
from collections.abc import Callable

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import AddReqResult, PrefillAdder, Req, Scheduler
from sglang_ext.srt.managers.io_struct import ExtRequest, LogprobRequest
from sglang_ext.srt.managers.scheduler.capabilities import Capabilities
from sglang_ext.srt.managers.scheduler.guidance import pairs
from sglang_ext.srt.managers.scheduler.req_state import ExtState, LogprobState, Shadow


def is_scored(leader: Req) -> bool:
    """Whether the pair is only scored. It then never needs both halves in memory at once."""
    return leader.ext_state.is_item


def negative_ids(leader: Req) -> list[int]:
    return leader.ext_state.asked.guidance.negative_ids


def accept(req: Req, scheduler: Scheduler, capabilities: Capabilities) -> str | None:
    """Mark a request as guided, and cap its output to fit. Return why it is refused, or None."""
    scored, sampling = is_scored(req), req.sampling_params
    conflict = capabilities.guided_scoring_conflict if scored else capabilities.guidance_conflict
    if conflict:
        return f"guidance_scale cannot be combined with {conflict}"
    length = len(_shadow_ids(req))
    limit = capabilities.max_scored_tokens if scored else scheduler.max_req_input_len - 1
    if length > limit:
        return f"the negative prompt needs {length} tokens, and the limit is {limit}"
    if not scored and sampling.max_new_tokens > 0:
        prompts, pool = len(req.origin_input_ids) + length, scheduler.max_total_num_tokens
        if (most := pairs.most_new_tokens(prompts, pool, _step_slots(scheduler))) < 1:
            return (
                f"guidance needs the prompt and the negative prompt in the KV pool together: they "
                f"have {prompts} tokens, and the pool holds {pool} (see --max-total-tokens)"
            )
        room = scheduler.max_req_len - length - 1 - _draft_slots()
        sampling.max_new_tokens = min(sampling.max_new_tokens, most, max(room, 1))
        sampling.min_new_tokens = min(sampling.min_new_tokens, sampling.max_new_tokens)
    # The warm-up of parallel samples generates nothing, and needs no shadow.
    req.ext_state.guided = scored or sampling.max_new_tokens > 0
    return None


def _draft_slots() -> int:
    spec = api.get_spec()
    tree = (spec.speculative_num_steps or 0) * (spec.speculative_eagle_topk or 0)
    is_model = spec.speculative_algorithm != "NGRAM"
    return (
        max(spec.speculative_num_draft_tokens, tree * is_model) if spec.speculative_algorithm else 0
    )


def _step_slots(scheduler: Scheduler) -> int:
    return scheduler.page_size + _draft_slots()


def _shadow_ids(leader: Req) -> array:
    ids = array("q", negative_ids(leader))
    scored = leader.origin_input_ids[leader.ext_state.shared + 1 :]
    ids.extend(scored if is_scored(leader) else leader.output_ids)
    return ids


def _tokens_left(leader: Req) -> int:
    return leader.sampling_params.max_new_tokens - len(leader.output_ids)


class PairAdder:
    """`pairs.Adder` for one leader. `verdict` tells SGLang whether to try the next request."""

    def __init__(
        self, scheduler: Scheduler, adder: PrefillAdder, add: Callable[[Req], AddReqResult]
    ) -> None:
        self.scheduler, self.adder, self._add = scheduler, adder, add
        self.verdict = AddReqResult.CONTINUE

    def has_room_for_both(self, leader: Req) -> bool:
        # On an idle server, waiting frees nothing: a pair that does not fit is found by trying.
        if is_scored(leader) or self._is_idle():
            return True
        negative, output = negative_ids(leader), leader.output_ids
        prompts = len(leader.origin_input_ids) + len(negative) + 2 * len(output)
        new_tokens = min(_tokens_left(leader), api.CLIP_MAX_NEW_TOKENS)
        # The leader's cached prefix is locked by now, so the room that is left excludes it.
        need = pairs.joint_need(
            prompts - leader.prefix_len, new_tokens, _step_slots(self.scheduler)
        )
        if self._free_slots() < 2 and self.scheduler.enable_priority_preemption:
            api.preempt_for(leader, self.adder, self.scheduler)
        if self._free_slots() < 2 or need >= self.adder.rem_total_tokens:
            self.verdict = AddReqResult.NO_TOKEN
        return self.verdict == AddReqResult.CONTINUE

    def new_shadow(self, leader: Req) -> Req:
        """Return the negative prompt's request. It has no stops, and ends with its leader."""
        sampling = api.SamplingParams(
            max_new_tokens=_tokens_left(leader),
            # Its own draw is replaced, and must not add a top-k filter to a batch that has none.
            temperature=0 if leader.sampling_params.top_k == 1 else 1,
            ignore_eos=leader.sampling_params.ignore_eos,
        )
        sampling.normalize(None)
        # SGLang aborts by prefix, so the leader's id covers this one.
        shadow = Req(
            f"{leader.rid}/negative", "", _shadow_ids(leader), sampling,
            lora_id=leader.lora_id, vocab_size=leader.vocab_size,
            priority=leader.priority, cache_salt=leader.cache_salt, routing_key=leader.routing_key,
        )  # fmt: skip
        shadow.extra_key = leader.extra_key  # by now it holds the adapter's id
        shared = len(negative_ids(leader)) - 1
        shadow.ext_state = ExtState(ExtRequest(), shared=shared, shadow=Shadow())
        shadow.logprob_start_len = -1
        if is_scored(leader):
            shadow.ext_state.logprobs = LogprobState(LogprobRequest(), start=shared)
        shadow.init_next_round_input(self.scheduler.tree_cache)
        return shadow

    def add(self, sequence: Req) -> bool:
        if self.verdict == AddReqResult.CONTINUE:
            self.verdict = self._add(sequence) if self._free_slots() else AddReqResult.NO_TOKEN
        return sequence in self.adder.can_run_list[-1:]

    def is_prefilled(self, shadow: Req) -> bool:
        return shadow.extend_end >= len(shadow.origin_input_ids)

    def is_lost(self, shadow: Req) -> bool:
        return shadow.is_retracted or isinstance(shadow.finished_reason, api.FINISH_ABORT)

    def _is_idle(self) -> bool:
        adder = self.adder
        return not (adder.running_batch.reqs or adder.can_run_list or self.scheduler.last_batch)

    def _free_slots(self) -> int:
        running, added = self.adder.running_batch, self.adder.can_run_list
        slots = self.scheduler.get_num_allocatable_reqs(
            len(running.reqs),
            running_batch=running,
            num_held_rows=sum(req.kv.holds_kv for req in added),
        )
        return max(0, slots - len(added))
