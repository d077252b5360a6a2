"""Distillation over the whole vocabulary, from a served teacher's hidden states."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sglang_ext import load_head, score
from sglang_ext.cli.engine import started
from sglang_ext.srt.layers import fused_divergence


def divergence(student: Any, teacher: Any, head: Any, rows: list[list[int]]) -> torch.Tensor:
    """KL(teacher || student) per token. Neither model's logits are ever held."""
    items = [{"context": ids[:1], "continuation": ids[1:]} for ids in rows]
    scores = score(teacher, items, return_hidden_states=True)
    taught = torch.from_numpy(np.concatenate([each.hidden_states for each in scores]))
    inputs = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids[:-1]) for ids in rows], True)
    states = student.base_model(inputs).last_hidden_state
    hidden = torch.cat([own[: len(ids) - 1] for own, ids in zip(states, rows, strict=True)])
    found = fused_divergence(
        hidden, student.get_output_embeddings().weight, taught, head.weight,
        teacher_logit_scale=head.logit_scale, teacher_softcap=head.softcap, teacher_bias=head.bias,
    )  # fmt: skip
    return found.forward_kl.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a model, or a URL")
    parser.add_argument("--head", default="openai-community/gpt2", help="a URL's model")
    parser.add_argument("--student", default="distilbert/distilgpt2", help="of the same vocabulary")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()

    is_url = "://" in args.teacher
    head = load_head(args.head if is_url else args.teacher)
    tokenizer = AutoTokenizer.from_pretrained(args.student)
    student = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32)
    optimizer = torch.optim.Adam(student.parameters(), lr=2e-5)
    texts = Path(__file__).with_name("sample.txt").read_text().splitlines()
    first = [tokenizer.eos_token_id]
    other_text = [first + tokenizer.encode(text) for text in texts]

    torch.manual_seed(0)
    with nullcontext(args.teacher) if is_url else started(args.teacher) as teacher:
        with torch.no_grad():
            print(f"KL on other text, before: {divergence(student, teacher, head, other_text):.4f}")
        for step in range(args.steps):
            # The student learns on what it writes itself.
            written = student.generate(
                torch.tensor([first] * 8), do_sample=True, min_new_tokens=16, max_new_tokens=16
            )
            loss = divergence(student, teacher, head, written.tolist())
            print(f"step {step}: KL {loss.item():.4f}")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            print(f"KL on other text, after: {divergence(student, teacher, head, other_text):.4f}")


if __name__ == "__main__":
    main()
