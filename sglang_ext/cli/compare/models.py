"""One of the two models: a server or an Engine, with its head where that can be had."""

import sys
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sglang_ext.api.results import Score
from sglang_ext.cli.engine import Target, tokenizer_of
from sglang_ext.data.rows import Row
from sglang_ext.data.score import Scoring, scored
from sglang_ext.data.witness import Witness
from sglang_ext.heads import LoadedHead, load_head
from sglang_ext.srt.layers import fused_logprobs
from sglang_ext.tokenization import vocabulary

_PROBE = [{"context": [0], "continuation": list(range(1, 17))}]
# By how much a head's logprobs may differ from those that its model reports.
_SAME_HEAD = 2e-3


class Model:
    """`earlier` describes the model of the results that a resumed run keeps."""

    def __init__(self, target: Target, earlier: Any, witness: Witness, device: str | None) -> None:
        self.target, self.earlier, self.witness = target, earlier, witness
        self.device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.head: LoadedHead | None = None
        target.check_loaded(earlier["name"] if earlier else None)
        if target.url:
            self._connect(ExitStack())
        else:
            self.checksum = vocabulary.checksum(tokenizer_of(target.model, target.sglang_flags))

    def start(self, stack: ExitStack, wants_head: bool) -> None:
        if not self.target.url:
            self._connect(stack)
        try:
            self.head = self._checked_head() if wants_head else None
        except (OSError, ValueError) as error:
            cause = f"without {self.target.model}'s head: {str(error).splitlines()[0]}"
            print(f"warning: KL is a lower bound, {cause}", file=sys.stderr)

    def stream(
        self, rows: Iterable[Row], scoring: Scoring, top_k: int, background: bool = False
    ) -> Generator[list[Row], None, None]:
        own = replace(scoring, top_k=min(top_k, self.vocab_size), hidden_states=bool(self.head))
        return scored(rows, self.client, own, self.witness, self.target.concurrency, background)

    def _connect(self, stack: ExitStack) -> None:
        self.client = self.target.connect(self.earlier, stack)
        reply = self.client.describe()
        self.described = reply["model"]
        self.vocab_size, self.checksum = (reply["vocabulary"][key] for key in ("size", "checksum"))

    def _checked_head(self) -> LoadedHead:
        """Return the checkpoint's head, if it gives the model's own logprobs."""
        name, trusts = self.described["name"], "--trust-remote-code" in self.target.sglang_flags
        head = load_head(name, revision=self.described["revision"], trust_remote_code=trusts)
        dtype = getattr(torch, self.described["dtype"])
        weight = head.weight[: self.vocab_size].to(self.device, dtype)
        bias = None if head.bias is None else head.bias[: self.vocab_size].to(weight)
        probe = self.client.score(_PROBE, return_hidden_states=True, top_k=min(8, self.vocab_size))
        [theirs] = self.client.backend.run(probe)
        ids = torch.tensor(np.c_[theirs.token_ids, theirs.top_ids], device=weight.device)
        rows = torch.as_tensor(theirs.hidden_states).to(weight)
        form: Any = {"logit_scale": head.logit_scale, "softcap": head.softcap, "bias": bias}
        ours = fused_logprobs(rows, weight, ids[:, 0], candidate_ids=ids, **form).candidate_logprobs
        expected = torch.tensor(np.c_[theirs.logprobs, theirs.top_logprobs])
        if ours is None or not (ours.cpu() - expected).abs().max() <= _SAME_HEAD:
            raise ValueError("the head in its checkpoint does not give its logprobs")
        return replace(head, weight=weight, bias=bias)

    def rows(self, hidden_states: Any) -> Tensor:
        """Return hidden states on the head's device, in the type that they had in the model."""
        assert self.head is not None
        rows, weight = torch.as_tensor(hidden_states), self.head.weight
        return (rows if rows.is_floating_point() else rows.view(weight.dtype)).to(weight)

    def compact(self, result: Score) -> Score:
        """Return the score with its hidden states as 16 bits each, if the model had them so."""
        if self.head is None or (dtype := self.head.weight.dtype).itemsize != 2:
            return result
        rows = torch.as_tensor(result.hidden_states).to(dtype)
        return replace(result, hidden_states=rows.view(torch.int16).numpy())
