"""Distillation: a teacher's top k at every token, and a student that learns from them."""

import argparse
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sglang_ext import score
from sglang_ext.cli.engine import started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a model, or a URL")
    parser.add_argument("--student", default="distilbert/distilgpt2", help="of the same vocabulary")
    parser.add_argument("--top-k", type=int, default=20)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.student)
    texts = Path(__file__).with_name("sample.txt").read_text().splitlines()
    rows = [tokenizer.encode(text) for text in texts]
    items = [{"context": ids[:1], "continuation": ids[1:]} for ids in rows]
    with nullcontext(args.teacher) if "://" in args.teacher else started(args.teacher) as teacher:
        scores = score(teacher, items, top_k=args.top_k)
    top_ids = torch.from_numpy(np.concatenate([each.top_ids for each in scores])).long()
    targets = torch.from_numpy(np.concatenate([each.top_logprobs for each in scores])).softmax(1)

    student = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32)
    optimizer = torch.optim.Adam(student.parameters(), lr=3e-5)
    for step in range(3):
        logits = torch.cat([student(torch.tensor([ids[:-1]])).logits[0] for ids in rows])
        logprobs = logits.log_softmax(1).gather(1, top_ids)
        loss = torch.nn.functional.kl_div(logprobs, targets, reduction="batchmean")
        print(f"step {step}: KL from the teacher's top {args.top_k} is {loss.item():.4f}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
