"""One of the two models: a server or an Engine, with its head where that can be had."""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sglang_ext import client
from sglang_ext.cli import engine
from sglang_ext.client import Score
from sglang_ext.evaluation.served import Local, Remote, Served
from sglang_ext.heads import LoadedHead, load_head
from sglang_ext.srt.layers import fused_logprobs
from sglang_ext.tokenization import vocabulary

_PROBE = [{"context": [0], "continuation": list(range(1, 17))}]
# By how much a head's logprobs may differ from those that its model reports.
_SAME_HEAD = 2e-3


class Model:
    def __init__(self, name: str, own_flags: list[str], args: argparse.Namespace) -> None:
        self.name, self.flags, self.args = name, args.sglang_flags + own_flags, args
        self.is_url = name.startswith(("http://", "https://"))
        self.head: LoadedHead | None = None
        self.served: Served
        if self.is_url:
            if own_flags:
                raise ValueError(f"{name} is running already, and takes no flags")
            self._meet(Remote(name, args.api_key, args.retries))
        else:
            self.checksum = vocabulary.checksum(engine.tokenizer_of(name, self.flags))

    def start(self, stack: ExitStack) -> None:
        if not self.is_url:
            started = engine.started(self.name, self.args.verbose, self.flags)
            self._meet(Local(stack.enter_context(started)))

    def _meet(self, served: Served) -> None:
        send = client.sender(served.target, served.api_key, self.args.retries)
        [reply] = client.wait(served.target, client.ask(send, _PROBE, {"tokenize_only": True}))
        if "vocabulary" not in reply:
            raise RuntimeError(f"{self.name} runs a sglang-ext that is too old to be compared")
        self.served, self.described = served, reply["model"]
        self.vocab_size, self.checksum = (reply["vocabulary"][key] for key in ("size", "checksum"))

    def load_head(self) -> None:
        """It is kept only if it gives the model's own logprobs."""
        about = self.described
        device = self.args.head_device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            head = load_head(about["name"], revision=about["revision"])
            weight = head.weight[: self.vocab_size].to(device, getattr(torch, about["dtype"]))
            self.head = replace(head, weight=weight, bias=None)  # SGLang applies no bias
            self._check_head(self.head)
        except (OSError, ValueError) as error:
            cause, self.head = str(error).splitlines()[0], None
            print(
                f"warning: KL is a lower bound, without {self.name}'s head: {cause}",
                file=sys.stderr,
            )

    def _check_head(self, head: LoadedHead) -> None:
        k = min(8, self.vocab_size)
        [theirs] = self.served.score(_PROBE, [self.name], return_hidden_states=True, top_k=k)
        ids = torch.tensor(np.c_[theirs.token_ids, theirs.top_ids], device=head.weight.device)
        ours = fused_logprobs(
            self.rows(theirs.hidden_states), head.weight, ids[:, 0], candidate_ids=ids,
            logit_scale=head.logit_scale, softcap=head.softcap,
        ).candidate_logprobs  # fmt: skip
        expected = torch.tensor(np.c_[theirs.logprobs, theirs.top_logprobs])
        if ours is None or not (ours.cpu() - expected).abs().max() <= _SAME_HEAD:
            raise ValueError("the head in its checkpoint does not give its logprobs")

    def rows(self, hidden_states: Any) -> Tensor:
        """Beside its head, and in the type that they had in the model."""
        assert self.head is not None
        rows, weight = torch.as_tensor(hidden_states), self.head.weight
        return (rows if rows.is_floating_point() else rows.view(weight.dtype)).to(weight)

    def compact(self, result: Score) -> Score:
        """With the bits of its states in half precision, if the model had them so."""
        if self.head is None or (dtype := self.head.weight.dtype).itemsize != 2:
            return result
        rows = torch.as_tensor(result.hidden_states).to(dtype)
        return replace(result, hidden_states=rows.view(torch.int16).numpy())
