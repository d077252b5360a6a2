"""The head's gradients, and the divergence with its own, against autograd in float64."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import use_kernels
from support.heads import DEVICE, GPU, gpu_only, inputs, on_ranks, reference, sweep_as_before_hopper
from torch import distributed
from torch.distributed.tensor import Partial, Shard, distribute_tensor
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sglang_ext.srt.layers import VocabShard, fused_divergence, fused_logprobs
from sglang_ext.srt.layers.divergence import launchers
from sglang_ext.srt.layers.divergence import reference as divergence_twin
from sglang_ext.srt.layers.logprobs import reference as twin
from sglang_ext.srt.layers.logprobs.backward import head_gradients

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's overflows
SHAPES = [(16, 64, 1024), (131, 72, 777), (3, 13, 5), (1, 64, 1300)]


@pytest.fixture(params=["torch", "sweep", "plain sweep"])
def backend(request, monkeypatch):
    """With chunks of 512 ids or fewer, and of 128 rows."""
    use_kernels(monkeypatch, request.param != "torch")
    if request.param == "plain sweep":
        sweep_as_before_hopper(monkeypatch)
    monkeypatch.setattr(head_gradients, "_CHUNK_BYTES", 0)
    monkeypatch.setattr(head_gradients, "_LEAST_COLUMNS", 512)
    monkeypatch.setattr(twin, "_BLOCK_ELEMENTS", 1 << 15)
    monkeypatch.setattr(launchers, "ROWS", 128)
    monkeypatch.setattr(divergence_twin, "ROWS", 128)


def gradients(outputs_of, *leaves):
    """The outputs, then the leaves' gradients under a seeded loss that skips what is not finite."""
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    outputs, generator = outputs_of(*leaves), torch.Generator().manual_seed(1)
    shares = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
    shares = [share * out.isfinite() for share, out in zip(shares, outputs, strict=True)]
    return [out.detach() for out in outputs], torch.autograd.grad(outputs, leaves, shares)


def agree(ours, exact, *leaves, tolerance=2e-3):
    values, found = gradients(ours, *leaves)
    expected_values, expected = gradients(exact, *(leaf.double() for leaf in leaves))
    for value, wanted in zip(values, expected_values, strict=True):
        assert value.dtype == torch.float32
        torch.testing.assert_close(value.double(), wanted, atol=5e-4, rtol=1e-5)
    for gradient, wanted, leaf in zip(found, expected, leaves, strict=True):
        assert gradient.dtype == leaf.dtype
        limit = tolerance * wanted.abs().max().item() + 1e-5
        torch.testing.assert_close(gradient.double(), wanted, atol=limit, rtol=0)


def scores(targets, ids, k, hidden, weight, bias=None, **options):
    out = fused_logprobs(
        hidden, weight, targets, k, candidate_ids=ids, return_entropy=True, bias=bias, **options
    )
    return [out.logprobs, out.candidate_logprobs, out.top_logprobs, out.entropy]


def exact_scores(targets, ids, k, hidden, weight, bias=None, vocab_size=None, **options):
    bias = None if bias is None else bias[:vocab_size]
    return read(reference(hidden, weight[:vocab_size], bias=bias, **options), targets, ids, k)


def read(logprobs, targets, ids, k):
    def at(ids):
        known = (ids >= 0) & (ids < logprobs.shape[1])
        return logprobs.gather(1, ids * known).where(known, -math.inf)

    best = logprobs.sort(descending=True, stable=True).values[:, :k]
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(1)
    return [at(targets[:, None])[:, 0], at(ids.expand(len(targets), -1)), best, entropy]


def agree_on_scores(targets, ids, k, *leaves, tolerance=2e-3, **options):
    both = (partial(way, targets, ids, k, **options) for way in (scores, exact_scores))
    agree(*both, *leaves, tolerance=tolerance)


def divergences(teacher, hidden, weight, bias=None, **options):
    return fused_divergence(hidden, weight, *teacher, bias=bias, **options)[:2]


def exact_divergences(teacher, hidden, weight, bias=None, vocab_size=None, **options):
    def logprobs(hidden, weight, bias, prefix):
        own = {n: options[prefix + n] for n in ("logit_scale", "softcap") if prefix + n in options}
        bias = None if bias is None else bias[:vocab_size]
        heat = options.get("temperature", 1.0)
        return reference(hidden, weight[:vocab_size], heat, bias, **own).clamp(min=-1e30)

    taught = logprobs(*teacher, options.get("teacher_bias"), "teacher_")
    return both_ways(taught, logprobs(hidden, weight, bias, ""))


def both_ways(p, q):
    return [(p.exp() * (p - q)).sum(1), (q.exp() * (q - p)).sum(1)]


def agree_on_divergences(teacher, *leaves, **options):
    agree(*(partial(way, teacher, **options) for way in (divergences, exact_divergences)), *leaves)


@pytest.mark.parametrize(("rows", "width", "vocab"), SHAPES)
def test_round_and_awkward_shapes(backend, rows, width, vocab):
    hidden, weight, targets = inputs(rows, width, vocab)
    targets[1::3] = -1
    ids = torch.stack([targets, targets, targets.roll(1), targets * 0 + vocab], 1)
    agree_on_scores(targets, ids, 2 if GPU or rows < 99 else 0, hidden, weight)
    agree_on_divergences(inputs(rows, width + 24, vocab, seed=1)[:2], hidden, weight)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_every_option(backend, softcap):
    hidden, weight, targets = inputs(6, 64, 720)
    bias, targets = weight[:, 1].float(), targets % 700
    bias[targets[0]] = -math.inf if softcap is None else -9
    options = {"logit_scale": 0.5, "softcap": softcap, "vocab_size": 700}
    options["temperature"] = torch.linspace(0.25, 2, 6, device=DEVICE)
    ids = torch.tensor([699, 0, 0, 710], device=DEVICE)
    agree_on_scores(targets, ids, 3, hidden, weight, bias, **options)
    teacher = inputs(6, 32, 1024, seed=1)[:2]
    options |= {"teacher_logit_scale": 2.0, "teacher_softcap": softcap and 7.0}
    agree_on_divergences(teacher, hidden, weight, bias, teacher_bias=pad(bias, (0, 304)), **options)


@settings(max_examples=6)
@given(
    rows=st.integers(1, 5),
    vocab=st.integers(1, 1200),
    listed=st.lists(st.integers(-1, 4), max_size=9),
    seed=st.integers(0, 1000),
)
def test_repeated_ids_add_up_and_ties_go_to_the_lowest_id(backend, rows, vocab, listed, seed):
    hidden, weight, targets = inputs(rows, 8, vocab, seed, levels=2)
    ids = torch.tensor(listed, dtype=torch.int64, device=DEVICE)
    agree_on_scores(targets % 4, ids, min(seed % 4, vocab), hidden, weight)
    teacher = inputs(rows, 16, vocab, seed + 1, levels=1)[:2]
    agree_on_divergences(teacher, hidden, weight)
    found = fused_divergence(hidden, weight, *teacher)
    assert torch.equal(found.argmax, reference(hidden, weight).argmax(1))
    assert torch.equal(found.teacher_argmax, reference(*teacher).argmax(1))


def test_a_sure_token_keeps_its_small_gradient(backend):
    hidden, weight, targets = inputs(4, 64, 700)
    hidden = weight[targets] * 0.55
    assert (reference(hidden, weight).gather(1, targets[:, None]) > -0.05).all()
    agree(
        lambda *leaves: [fused_logprobs(*leaves, targets).logprobs],
        lambda *leaves: [reference(*leaves).gather(1, targets[:, None])[:, 0]],
        hidden, weight,
    )  # fmt: skip


def test_a_head_does_not_diverge_from_itself_and_a_teacher_is_a_constant(backend):
    hidden, weight, _ = inputs(9, 64, 1300)
    teacher = [part.clone().requires_grad_() for part in (hidden, weight)]
    assert not fused_divergence(hidden, weight, *teacher).forward_kl.requires_grad
    found = fused_divergence(hidden.requires_grad_(), weight, *teacher, temperature=0.7)
    assert 0 <= torch.cat(found[:2]).min() <= torch.cat(found[:2]).max() < 1e-6
    (found.forward_kl + found.reverse_kl).sum().backward()
    assert hidden.grad.abs().max() < 1e-4
    assert [part.grad for part in teacher] == [None, None]


@pytest.mark.parametrize("vocab", [900, 603, 310])
def test_shards_agree_with_the_whole(backend, vocab):
    hidden, weight, targets = inputs(4, 64, 900)
    (taught, teacher), targets = inputs(4, 32, 900, seed=1)[:2], targets % vocab

    def both(teacher, shard, *leaves):
        options = {"vocab_size": vocab, "shard": shard, "temperature": 0.7}
        found = scores(targets, targets, 3, *leaves, **options)
        return [*found, *divergences((taught, teacher), *leaves, **options)]

    def run(shard):
        own, part = teacher.chunk(3)[shard.rank], weight.chunk(3)[shard.rank]
        ids = fused_divergence(hidden, part, taught, own, vocab_size=vocab, shard=shard)[2:]
        return *gradients(partial(both, own, shard), hidden, part), ids

    values, (of_hidden, of_weight) = gradients(partial(both, teacher, None), hidden, weight)
    near = partial(torch.testing.assert_close, atol=2e-2, rtol=2e-3)
    for rank, (own_values, own, ids) in enumerate(on_ranks(3, run)):
        torch.testing.assert_close(own_values, values, atol=1e-4, rtol=1e-5)
        near(own, (of_hidden, of_weight.chunk(3)[rank]))
        assert torch.equal(ids[0], reference(hidden, weight[:vocab]).argmax(1))
        assert torch.equal(ids[1], reference(taught, teacher[:vocab]).argmax(1))


def training_step(rows=7, dtype=torch.float16, **options):
    """What gives all outputs, and its leaves."""
    hidden, weight, targets = inputs(rows, 64, 600, dtype=dtype)
    teacher = inputs(rows, 32, 600, seed=1, dtype=dtype)[:2]

    def outputs(hidden, weight):
        own, hidden = targets[: len(hidden)], hidden * 2
        found = scores(own, own[:2], 2, hidden, weight, temperature=2.0, **options)
        taught = teacher[0][: len(hidden)], teacher[1]
        return [*found, *divergences(taught, hidden, weight, logit_scale=0.5, **options)]

    return outputs, hidden, weight


same_bits = partial(torch.testing.assert_close, atol=0, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_bit_for_bit(backend, reentrant):
    outputs, *leaves = training_step()

    def step(loss_of):
        own = [leaf.clone().requires_grad_() for leaf in leaves]
        loss_of(lambda *own: sum(out.sum() for out in outputs(*own)), *own).backward()
        return [leaf.grad for leaf in own]

    same_bits(step(partial(checkpoint, use_reentrant=reentrant)), step(lambda f, *own: f(*own)))


@pytest.mark.parametrize("sharded", [False, True])
def test_torch_compile(sharded):
    options = (
        {"shard": VocabShard(0, lambda part: part[None]), "vocab_size": 600} if sharded else {}
    )
    outputs, hidden, weight = training_step(**options)
    torch.compiler.reset()
    compiler = "inductor" if GPU else "aot_eager"
    compiled = torch.compile(outputs, fullgraph=not sharded, backend=compiler)
    for rows in 7, 5, 4:
        leaves = hidden[:rows], weight
        torch.testing.assert_close(gradients(compiled, *leaves), gradients(outputs, *leaves))
    with torch.no_grad():
        torch.testing.assert_close(compiled(hidden, weight), outputs(hidden, weight))


def test_autocast_multiplies_in_half_and_gives_float32_gradients(backend):
    outputs, hidden, weight = training_step(dtype=torch.float32)
    with torch.autocast(DEVICE, torch.float16):
        values, found = gradients(outputs, hidden, weight)
    halved, *leaves = training_step(dtype=torch.float16)
    expected_values, expected = gradients(halved, *leaves)
    same_bits(values, expected_values)
    torch.testing.assert_close(found, [part.float() for part in expected], atol=0.05, rtol=2e-3)


def test_a_frozen_operand_skips_its_matmul(monkeypatch):
    use_kernels(monkeypatch, False)
    hidden, weight, targets = inputs(4, 64, 600, dtype=torch.float32)
    alone = VocabShard(0, lambda part: part[None])  # the counter does not look into an operator
    counted = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[1]}

    def matmuls(*wanted):
        pairs = zip((hidden, weight), wanted, strict=True)
        leaves = [leaf.clone().requires_grad_(wants) for leaf, wants in pairs]
        loss = fused_logprobs(*leaves, targets, vocab_size=600, shard=alone).logprobs.sum()
        with FlopCounterMode(display=False, custom_mapping=counted) as counter:
            loss.backward()
        return counter.get_total_flops() / (2 * 4 * 64 * 600)

    assert [matmuls(True, True), matmuls(True, False), matmuls(False, True)] == [3, 2, 2]


def test_no_rows_give_zero_gradients(backend):
    outputs, hidden, weight = training_step()
    values, (of_hidden, of_weight) = gradients(outputs, hidden[:0], weight)
    assert {len(value) for value in values} == {0}
    assert of_hidden.shape == (0, 64) and not of_weight.any()


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("teacher_hidden", {"teacher_hidden": torch.ones(3, 8, device=DEVICE)}),
        ("teacher_weight", {"teacher_weight": torch.ones(30, 9, device=DEVICE)}),
        ("vocab_size", {"teacher_weight": torch.ones(32, 8, device=DEVICE)}),
        ("teacher_weight", {"teacher_weight": torch.ones(20, 8, device=DEVICE), "vocab_size": 30}),
        ("teacher_softcap", {"teacher_softcap": 0.0}),
        ("temperature", {"temperature": -1.0}),
        ("temperature", {"temperature": torch.ones(2, device=DEVICE, requires_grad=True)}),
    ],
)
def test_bad_arguments_are_named(name, bad):
    hidden, weight, _ = inputs(2, 8, 30)
    with pytest.raises((ValueError, RuntimeError), match=name):
        fused_divergence(
            hidden, weight, **{"teacher_hidden": hidden, "teacher_weight": weight} | bad
        )


@gpu_only
@pytest.mark.parametrize("rows_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["scores", "divergences"])
def test_real_sizes_are_no_less_exact_than_plain_bf16_and_make_no_sync(kind, rows_dtype):
    hidden, weight, targets = inputs(1300, 1024, 151936, dtype=torch.bfloat16)
    teacher = inputs(1300, 4096, 151936, seed=1, dtype=torch.bfloat16)[:2]
    given, hidden = (targets, targets[:32], 0), hidden.to(rows_dtype)

    def rounded(hidden, weight):
        return (hidden.bfloat16() @ weight.T).float().log_softmax(1)

    ours, exact, plain = {
        "scores": (
            partial(scores, *given), partial(exact_scores, *given),
            lambda *leaves: read(rounded(*leaves), *given),
        ),
        "divergences": (
            partial(divergences, teacher), partial(exact_divergences, teacher),
            lambda *leaves: both_ways(rounded(*teacher), rounded(*leaves)),
        ),
    }[kind]  # fmt: skip

    def results(way, *leaves):
        return [part for parts in gradients(way, *leaves) for part in parts if part.numel()]

    found, wanted = results(ours, hidden, weight), results(exact, hidden.double(), weight.double())
    for own, rival, right in zip(found, results(plain, hidden, weight), wanted, strict=True):
        assert (own - right).norm() <= (rival - right).norm()
    same_bits(found, results(ours, hidden, weight))
    torch.cuda.set_sync_debug_mode("error")
    try:
        sum(out.sum() for out in ours(hidden.requires_grad_(), weight.requires_grad_())).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("ignored", [-100, 7])
def test_a_trainers_batch_equals_cross_entropy(backend, ignored):
    hidden, weight, targets = inputs(12, 64, 600)
    targets[::3] = ignored
    hidden, targets = hidden.view(3, 4, 64), targets.view(3, 4)
    options = {"logit_scale": None, "softcap": None} | ({"ignore_index": 7} if ignored > 0 else {})

    def exact(hidden, weight):
        logits = (hidden @ weight.T).transpose(1, 2)
        return [-cross_entropy(logits, targets, ignore_index=ignored, reduction="none")]

    def ours(hidden, weight):
        return [fused_logprobs(hidden, weight, targets, **options).logprobs * (targets != ignored)]

    agree(ours, exact, hidden, weight)
    close = partial(torch.testing.assert_close, atol=5e-4, rtol=0, check_dtype=False)
    found = fused_logprobs(hidden, weight, targets, **options).logprobs
    close(found, *exact(hidden.double(), weight.double()))


@pytest.mark.parametrize("rows", [(2, 3), (1, 2, 3), (2, 0), ()])
def test_results_keep_the_leading_dimensions(rows):
    hidden, weight, targets = inputs(count := math.prod(rows), 64, 50)
    heat, ids = (
        torch.rand(count, device=DEVICE) + 0.5,
        targets[:, None] // torch.tensor([2, 3], device=DEVICE),
    )

    def results(hidden, targets, heat, ids):
        scores = fused_logprobs(
            hidden, weight, targets, 2, heat, candidate_ids=ids, return_ranks=True
        )
        kl = fused_divergence(hidden, weight, -hidden, weight, heat, teacher_logit_scale=None)
        return [part for part in (*scores, *kl) if part is not None]

    def shaped(parts):
        return [part.reshape((*rows, *part.shape[1:])) for part in parts]

    flat = hidden, targets, heat, ids
    torch.testing.assert_close(results(*shaped(flat)), shaped(results(*flat)))


def test_a_dtensor_is_refused_with_what_to_pass():
    hidden, weight, targets = (part.cpu() for part in inputs(2, 64, 50, dtype=torch.float32))
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        sharded = distribute_tensor(weight, distributed.init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(ValueError, match=r"weight\.full_tensor\(grad_placements"):
            fused_logprobs(hidden, sharded.requires_grad_(), targets)
        whole = sharded.full_tensor(grad_placements=[Partial("avg")])
        fused_logprobs(hidden, whole, targets).logprobs.sum().backward()
        cross_entropy(hidden @ weight.requires_grad_().T, targets, reduction="sum").backward()
        torch.testing.assert_close(sharded.grad.full_tensor(), -weight.grad, atol=1e-4, rtol=0)
    finally:
        distributed.destroy_process_group()
