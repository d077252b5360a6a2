"""`fused_divergence`: both directions of KL between two heads."""

from typing import NamedTuple

from torch import Tensor

from sglang_ext.srt.layers.divergence.autograd import Divergences, flat
from sglang_ext.srt.layers.divergence.sums import Side
from sglang_ext.srt.layers.logprobs import checks
from sglang_ext.srt.layers.logprobs.operators import apply
from sglang_ext.srt.layers.logprobs.types import Head, VocabShard


class Divergence(NamedTuple):
    """Of N rows. Values are float32 nats and ids int64; ties go to the lowest id."""

    forward_kl: Tensor  # KL(teacher || student)
    reverse_kl: Tensor  # KL(student || teacher)
    argmax: Tensor
    teacher_argmax: Tensor


def fused_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    vocab_size: int | None = None,
    shard: VocabShard | None = None,
) -> Divergence:
    """Compare a student, [N, H] under [V, H], with a teacher, [N, H2] under [V, H2].

    No logits are held. The options are those of `fused_logprobs`, and the temperature divides both
    heads' logits. The student gets gradients, and the teacher is a constant.
    """
    checks.check_head(hidden, weight, bias, logit_scale, softcap)
    checks.check_head(
        teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap,
        "teacher_",
    )  # fmt: skip
    checks.check_rows(hidden, temperature)
    checks.check_device("teacher_hidden", teacher_hidden, hidden)
    if len(teacher_hidden) != len(hidden):
        raise ValueError(f"teacher_hidden has {len(teacher_hidden)} rows, and hidden {len(hidden)}")
    if len(weight) != len(teacher_weight) and (vocab_size is None or shard is not None):
        raise ValueError(
            f"weight has {len(weight)} rows, and teacher_weight {len(teacher_weight)}: "
            + ("give the vocab_size that they share" if shard is None else "shards must be equal")
        )
    vocab_size = checks.checked_vocab_size(vocab_size, weight, shard)
    checks.checked_vocab_size(vocab_size, teacher_weight, shard, "teacher_weight")

    inverse = checks.inverse(temperature, hidden)
    hidden, weight = checks.autocast(hidden, weight)
    student = Side(hidden, *Head(weight, bias, logit_scale, softcap).with_factor(inverse))
    hidden, weight = checks.autocast(teacher_hidden.detach(), teacher_weight.detach())
    bias = None if teacher_bias is None else teacher_bias.detach()
    head = Head(weight, bias, teacher_logit_scale, teacher_softcap)
    # `torch.compile` takes no tensor twice in one call.
    teacher = Side(hidden, *head.with_factor(inverse.clone()))
    divergences, argmax = apply(Divergences, shard, *flat(student), *flat(teacher), vocab_size)
    return Divergence(divergences[1].clone(), divergences[0].clone(), argmax[0], argmax[1])
