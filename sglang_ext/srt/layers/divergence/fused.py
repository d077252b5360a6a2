"""`fused_divergence`: both directions of KL between two heads."""

from typing import NamedTuple

from torch import Tensor

from sglang_ext.srt.layers.divergence.passes import recorded_divergences
from sglang_ext.srt.layers.logprobs import checks
from sglang_ext.srt.layers.logprobs.types import Call, Side, VocabShard


class Divergence(NamedTuple):
    """Divergences of N rows. Values are float32 nats and ids int64; ties go to the lowest id."""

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
    student = checks.checked_head(hidden, weight, bias, logit_scale, softcap)
    options = teacher_bias, teacher_logit_scale, teacher_softcap
    teacher = checks.checked_head(teacher_hidden, teacher_weight, *options, "teacher_")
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
    call = Call([Side.of(*student, inverse), Side.of(*teacher, inverse)], vocab_size, shard)
    kl, argmax = recorded_divergences(call)
    # Copies, so that a caller may change them in place.
    return Divergence(kl[1].clone(), kl[0].clone(), argmax[0].clone(), argmax[1].clone())
