"""A trainer's losses on a GPU, beside the bare matmuls, PyTorch, and TRL's and Liger's kernels.

Liger is left out unless `liger-kernel` is installed. On a CPU, tiny sizes rehearse the checks.
"""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import kl_div
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from bench import results
from bench.head import ROWS, VOCAB, WIDTHS, make_inputs, scratch_mib
from bench.paired import DEVICE, GPU, in_turns, timed
from sglang_ext.srt.layers import fused_divergence, fused_logprobs

IDS, TRL_CHUNK = 32, 32768
WORKS = "KL, both passes", "KL, forward", "logprob and entropy", f"logprobs at {IDS} ids"

Loss = Callable[[], Tensor]


class Batch(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor
    ids: Tensor
    teacher_hidden: Tensor
    teacher_weight: Tensor

    @classmethod
    def of(cls, rows: int, width: int) -> "Batch":
        hidden, weight, targets = make_inputs(rows, width)
        ids = torch.randint(VOCAB, (rows, IDS), device=DEVICE)
        teacher = make_inputs(rows, WIDTHS[-1])[:2]
        return cls(hidden.requires_grad_(), weight.requires_grad_(), targets, ids, *teacher)

    def logprobs(self) -> Tensor:
        return (self.hidden @ self.weight.T).float().log_softmax(1)


def with_entropy(batch: Batch) -> dict[str, Loss]:
    hidden, weight, targets = batch[:3]

    def ours() -> Tensor:
        out: Any = fused_logprobs(hidden, weight, targets, return_entropy=True)
        return (out.logprobs + out.entropy).mean()

    def trl() -> Tensor:
        options = 1.0, TRL_CHUNK, None, 1.0, ("entropy",)
        logprobs, entropy, *_ = ChunkedLogProbFunction.apply(
            hidden, weight, None, targets, *options
        )
        return (logprobs + entropy).mean()

    def plain() -> Tensor:
        rows = batch.logprobs()
        return (rows.gather(1, targets[:, None])[:, 0] - (rows.exp() * rows).sum(1)).mean()

    return {"ours": ours, "TRL": trl, "PyTorch": plain}


def at_ids(batch: Batch) -> dict[str, Loss]:
    hidden, weight, targets, ids = batch[:4]
    options = 1.0, TRL_CHUNK, None, 1.0, (), None, ids

    def ours() -> Tensor:
        out: Any = fused_logprobs(hidden, weight, targets, candidate_ids=ids)
        return out.candidate_logprobs.mean()

    return {
        "ours": ours,
        "TRL": lambda: ChunkedLogProbFunction.apply(hidden, weight, None, targets, *options)[
            5
        ].mean(),
        "PyTorch": lambda: batch.logprobs().gather(1, ids).mean(),
    }


def divergence(batch: Batch) -> dict[str, Loss]:
    student, teacher = batch[:2], batch[4:]

    def plain() -> Tensor:
        taught = (teacher[0] @ teacher[1].T).float().log_softmax(1)
        return kl_div(batch.logprobs(), taught, reduction="batchmean", log_target=True)

    return {
        "ours": lambda: fused_divergence(*student, *teacher).forward_kl.mean(),
        "TRL": lambda: ChunkedDivergenceFunction.apply(*student, None, *teacher, None, 0.0)[
            0
        ].mean(),
        "PyTorch": plain,
    }


def ligers(batch: Batch, work: str) -> dict[str, Loss]:
    """It has no entropy and no further ids, and computes gradients in its forward pass."""
    if not (GPU and find_spec("liger_kernel")):
        return {}
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, LigerFusedLinearJSD

    cross_entropy, kl = LigerFusedLinearCrossEntropyLoss(), LigerFusedLinearJSD(jsd_beta=0.0)
    losses: dict[str, dict[str, Loss]] = {
        "logprob and entropy": {
            "Liger": partial(cross_entropy, batch.weight, batch.hidden, batch.targets)
        },
        "KL, both passes": {"Liger": partial(kl, *batch[:2], *batch[4:], None)},
    }
    return losses.get(work, {})


def matmuls(batch: Batch, has_teacher: bool, backward: bool) -> None:
    with torch.no_grad():
        if has_teacher:
            torch.mm(batch.teacher_hidden, batch.teacher_weight.T)
        logits = batch.hidden @ batch.weight.T
        if backward:
            torch.mm(logits, batch.weight)
            torch.mm(logits.T, batch.hidden)


def step(batch: Batch, loss: Loss, backward: bool = True) -> list[Tensor]:
    """The loss, and then its gradients."""
    with torch.set_grad_enabled(backward):
        value = loss()
    return [value.detach(), *(torch.autograd.grad(value, batch[:2]) if backward else ())]


def losses_of(batch: Batch, work: str) -> dict[str, Loss]:
    kind = divergence if "KL" in work else with_entropy if "entropy" in work else at_ids
    return kind(batch) | ligers(batch, work)


def check(batch: Batch, work: str, losses: dict[str, Loss], backward: bool) -> None:
    """The others round their logits to bf16, so they agree to a few percent."""
    for name, loss in losses.items():
        own = losses["ours"]
        if name == "Liger" and "KL" not in work:
            own = lambda: -fused_logprobs(*batch[:3]).logprobs.mean()  # noqa: E731
        for ours, theirs in zip(
            step(batch, own, backward), step(batch, loss, backward), strict=True
        ):
            distance = (ours.float() - theirs).norm() / ours.float().norm()
            assert distance < 0.05, f"{work}: {name} is {distance:.3f} away"


def measure(found: results.Results, batch: Batch, work: str, rounds: int) -> None:
    width, backward, losses = batch.hidden.shape[1], "forward" not in work, losses_of(batch, work)
    check(batch, work, losses, backward)
    floor = partial(matmuls, batch, "KL" in work, backward)
    runs = {name: partial(step, batch, loss, backward) for name, loss in losses.items()}
    mib = {name: round(scratch_mib(run)) for name, run in runs.items()}
    # A run of some 50 ms meets the clock that the card's power limit lets it keep.
    calls = 3 if width == WIDTHS[0] else 1
    variants = {"matmuls": floor, "matmuls again": floor} | runs
    times = in_turns({name: timed(run, calls) for name, run in variants.items()}, rounds)
    releases: dict[str, Any] = {
        name: version(name) for name in ("trl", "liger_kernel") if find_spec(name)
    }
    found.add({"work": work, "width": width}, times, scratch_mib=mib, **releases)


def main() -> None:
    args = results.parser(__doc__, rounds=8).parse_args()
    torch.manual_seed(0)
    with results.Results("training", args.data) as found:
        for work in WORKS:
            for width in WIDTHS:
                measure(found, Batch.of(ROWS, width), work, args.rounds)


if __name__ == "__main__":
    main()
