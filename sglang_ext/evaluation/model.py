"""The lm-evaluation-harness model `sglang-ext`. Importing this module registers it."""

import json
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import lm_eval.models  # noqa: F401  (lm-eval adds its own models only to an empty registry)
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm
from transformers import AutoTokenizer

from sglang_ext.api.params import PUBLIC_KEYS
from sglang_ext.api.results import Score
from sglang_ext.client import batching
from sglang_ext.client.client import Client
from sglang_ext.srt import engines
from sglang_ext.tokenization.joins import Ids, TextEncoder, encode_all

logger = logging.getLogger(__name__)

# SGLang generates from a prompt only if it leaves this much of the window free.
_PROMPT_MARGIN = 7
# What lm-eval passes when the user names no device.
_DEFAULT_DEVICE = "cuda:0"
# Calls double from this size on. Each is large enough to be packed.
_FIRST_ITEMS = 256
_SAMPLING_KEYS = {"temperature", "top_p", "top_k", "min_p", "min_new_tokens"}
_SAMPLING_KEYS |= {"repetition_penalty", "frequency_penalty", "presence_penalty"}


class Pair(NamedTuple):
    name: str
    context: Ids
    continuation: Ids

    def tokens(self) -> int:
        return len(self.context) + len(self.continuation)


@register_model("sglang-ext")
class SGLangExtLM(TemplateLM):
    """Tokenises and truncates as lm-eval's `hf` model does, and sends SGLang the ids."""

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        url: str | None = None,
        base_url: str | None = None,
        engine: Any = None,
        api_key: str | None = None,
        tokenizer: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        guidance_scale: float = 1.0,
        negative_prompt: str | None = None,
        lora_path: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        trust_remote_code: bool = False,
        revision: str | None = None,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str = _DEFAULT_DEVICE,
        **engine_options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(think_end_token, str | int | None):
            raise ValueError("think_end_token must be text, or a token id")
        loading = {"trust_remote_code": trust_remote_code, "revision": revision}
        if running := [target for target in (url, base_url, engine) if target is not None]:
            self.client = _attach(running, api_key, device, engine_options)
        elif pretrained is not None:
            self.client = _start(pretrained, device, loading | engine_options)
        else:
            raise ValueError("--model_args needs pretrained=NAME or url=URL")
        info = self.client.server_info()
        if running and pretrained not in (None, info["model_path"], info["served_model_name"]):
            raise ValueError(f"pretrained is {pretrained}, but {info['model_path']} is served")

        bos = {} if add_bos_token is None else {"add_bos_token": add_bos_token}
        source = tokenizer or info["tokenizer_path"]
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(source, **loading, **bos)
        except OSError as error:
            raise OSError(f"no tokenizer at {source}; name one with tokenizer=: {error}") from error
        self.context_len = self.client.window()
        self.max_length = self.client.window(max_length, "max_length")
        self.max_gen_toks, self.add_bos_token = max_gen_toks, add_bos_token
        starts = prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self._prefix = next(token for token in starts if token is not None)
        self._prefix_text = self.tokenizer.decode([self._prefix])
        self.guidance_scale, self.negative_prompt = guidance_scale, negative_prompt
        self.lora_path, self.think_end_token = lora_path, self._think_end(think_end_token)
        self.served_name = info["served_model_name"]
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self.chat_template_args = (chat_template_args or {}) | thinking
        # lm-eval passes 1 when the user names no size, so 1 leaves batching to SGLang too.
        fixed = str(batch_size).isdecimal() and int(batch_size) > 1
        most = int(batch_size) if fixed else max_batch_size or batching.LARGEST.items
        self.limits = batching.STREAMED._replace(items=min(most, batching.STREAMED.items))
        self.score_limits = batching.STREAMED._replace(first_items=_FIRST_ITEMS, items=most)
        self._known: dict[str, Ids] = {}

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "SGLangExtLM":
        model = super().create_from_arg_obj(arg_dict, additional_config)
        arg_dict.setdefault("pretrained", model.served_name)  # lm-eval files its results under it
        return model

    def _think_end(self, token: str | int | None) -> str | int | None:
        """Return the token, or its id if it is special, since decoding drops those."""
        if not isinstance(token, str):
            return token
        if token.isdigit():
            return int(token)
        added = self.tokenizer.added_tokens_decoder.items()
        return next((key for key, own in added if own.special and own.content == token), token)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> Ids:
        if add_special_tokens is None:
            if string in self._known:
                return self._known[string]
            add_special_tokens = self._wants_bos(string)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _wants_bos(self, text: str) -> bool:
        """Return whether to add a BOS token. A chat template may have written it already."""
        return self.add_bos_token is not False and not text.startswith(self._prefix_text)

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Encode all texts at once, since lm-eval would encode two for each request, one by one."""
        pairs = (request.args for request in requests if request.args[0])
        texts = dict.fromkeys(text for a, b in pairs for text in (a.rstrip(), a + b))
        try:
            for bos in False, True:
                alike = [text for text in texts if self._wants_bos(text) == bos]
                self._known.update(zip(alike, encode_all(self.tokenizer, alike, bos), strict=True))
            return super().loglikelihood(requests, disable_tqdm)
        finally:
            self._known.clear()

    def _encode_pair(self, context: str, continuation: str) -> tuple[Ids, Ids]:
        """Where one token spans all of the continuation, `hf` has nothing to score."""
        before, after = super()._encode_pair(context, continuation)
        moved = context[len(context.rstrip()) :]
        return before, after or TextEncoder(self.tokenizer).following(moved + continuation)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self.chat_template_args,
        )

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], Ids, Ids]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs, cut = [], 0
        for (_, text), context, continuation in requests:
            name, room = f"the request for {text[:40]!r}", self.max_length + 1 - len(continuation)
            if room < 1:
                raise ValueError(
                    f"{name}: has {len(continuation)} tokens, and max_length is {self.max_length}"
                )
            cut += len(context) > room
            pairs.append(Pair(name, context[-room:], continuation))
        _warn_of_cuts(cut)
        answers = []
        for result, (key, _, _) in zip(self._score(pairs, disable_tqdm), requests, strict=True):
            answers.append((result.sum_logprob, result.is_greedy))
            self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, pairs = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self._prefix, self.max_length, 1):
                owners.append(index)
                pairs.append(Pair(f"document {index + 1}", *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for result, index in zip(self._score(pairs, disable_tqdm), owners, strict=True):
            totals[index] += result.sum_logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        # SGLang's router takes one set of sampling parameters in a call.
        alike: dict[str, list[tuple[int, Ids]]] = {}
        cut = 0
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0]) or [self._prefix]
            params = self._sampling_params(request.args[1])
            new = params["max_new_tokens"]
            room = min(self.max_length - new, self.context_len - _PROMPT_MARGIN)
            if room < 1:
                raise ValueError(f"max_gen_toks of {new} fills the max_length of {self.max_length}")
            cut += len(ids) > room
            alike.setdefault(json.dumps(params, sort_keys=True), []).append((index, ids[-room:]))
        _warn_of_cuts(cut)

        texts = [""] * len(requests)
        remember = partial(self.cache_hook.add_partial, "generate_until")
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as progress:
            for key, jobs in alike.items():
                params = json.loads(key)
                for call in batching.split(jobs, lambda job: len(job[1]), limits=self.limits):
                    indices, prompts = zip(*call, strict=True)
                    for index, text in zip(indices, self._generate(prompts, params), strict=True):
                        texts[index] = text
                        if not params["temperature"]:
                            remember(requests[index].args, text)
                    progress.update(len(call))
        return texts

    def _sampling_params(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a task's `generation_kwargs` as SGLang's parameters, with our keys among them."""
        given = dict(normalize_gen_kwargs(kwargs, self.max_gen_toks))
        del given["do_sample"]  # by now the temperature says the same
        if given.get("num_beams") == 1:
            del given["num_beams"]
        if given.get("top_k") == 0:  # transformers' way to turn it off
            del given["top_k"]
        params = {
            "max_new_tokens": given.pop("max_gen_toks"),
            "stop": [text for text in given.pop("until") if text],
            "temperature": 0.0,
            "guidance_scale": None if self.guidance_scale == 1 else self.guidance_scale,
            "negative_prompt": self.negative_prompt,
        }
        if unknown := sorted(given.keys() - _SAMPLING_KEYS - PUBLIC_KEYS):
            raise ValueError(f"generation_kwargs: sglang-ext does not support {', '.join(unknown)}")
        return params | given

    def _generate(self, prompts: Sequence[Ids], params: dict[str, Any]) -> list[str]:
        ours = {k: v for k, v in params.items() if k in PUBLIC_KEYS and v is not None}
        sampling = {k: v for k, v in params.items() if k not in PUBLIC_KEYS}
        if self.think_end_token not in (None, ""):  # a stop string must not end the thinking
            del sampling["stop"]
        replies = self.client.backend.generate(
            input_ids=list(prompts),
            sampling_params=sampling,
            lora_path=self.lora_path,
            # SGLang's router drops `custom_params` from the sampling parameters, and keeps these.
            session_params={"custom_params": ours} if ours else None,
        )
        return [self._answer(reply, params["stop"]) for reply in replies]

    def _answer(self, reply: dict[str, Any], stop: list[str]) -> str:
        if (finish := reply["meta_info"]["finish_reason"])["type"] == "abort":
            raise RuntimeError(f"a generation was aborted: {finish['message']}")
        ids, end = list(reply["output_ids"]), self.think_end_token
        if not isinstance(end, int):
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            return postprocess_generated_text(text, stop, end)
        answer = ids[len(ids) - ids[::-1].index(end) :] if end in ids else ids
        text = self.tokenizer.decode(answer, skip_special_tokens=True).lstrip()
        return postprocess_generated_text(text, stop, None)

    def _score(self, pairs: list[Pair], quiet: bool) -> Iterator[Score]:
        shared = {} if self.negative_prompt is None else {"negative_context": self.negative_prompt}
        fields: Any = {"guidance_scale": self.guidance_scale, "lora_path": self.lora_path}
        with tqdm(total=len(pairs), desc="Scoring", disable=quiet) as progress:
            for call in batching.split(pairs, Pair.tokens, limits=self.score_limits):
                items = [{"context": a, "continuation": b} | shared for _, a, b in call]
                scoring = self.client.score(items, on_error="skip", **fields)
                for pair, score in zip(call, self.client.backend.run(scoring), strict=True):
                    if score.error:
                        raise ValueError(f"{pair.name}: {score.error['message']}")
                    yield score
                progress.update(len(call))


def _attach(
    targets: list[Any], api_key: str | None, device: str, options: dict[str, Any]
) -> Client:
    if len(targets) > 1:
        raise ValueError("give only one of url, base_url and engine")
    if options:
        raise ValueError(f"{', '.join(options)}: not an option for a model that is already running")
    if device != _DEFAULT_DEVICE:
        logger.warning("device=%s has no effect on a model that is already running", device)
    return Client(targets[0], api_key)


def _start(model: str, device: str, options: dict[str, Any]) -> Client:
    """Return a client of a new Engine, which SGLang shuts down when the process ends."""
    if device != _DEFAULT_DEVICE:
        kind, _, index = device.partition(":")
        options = {"device": kind, "base_gpu_id": int(index or 0)} | options
    try:
        return Client(engines.start(model_path=model, **options))
    except TypeError as error:
        raise ValueError(f"SGLang cannot start with these --model_args: {error}") from error


def _warn_of_cuts(count: int) -> None:
    if count:
        logger.warning("%d contexts were cut from the left to fit the window", count)
