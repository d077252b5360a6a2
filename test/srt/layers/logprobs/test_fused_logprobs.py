"""The fused head against float64: the PyTorch path, and the kernels (interpreted without a GPU)."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import use_kernels
from support.heads import DEVICE, GPU, gpu_only, inputs, on_ranks, reference, sweep_as_before_hopper

from sglang_ext.srt.layers import fused_logprobs
from sglang_ext.srt.layers.logprobs import fused
from sglang_ext.srt.layers.logprobs import reference as twin
from sglang_ext.srt.layers.logprobs.head import launchers as head
from sglang_ext.srt.layers.logprobs.head import operands

EXTRAS = {"return_entropy": True, "return_ranks": True}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's overflows


# The interpreter takes seconds for the sort of each row, so there it has one test of its own.
@pytest.fixture(params=["torch", "sweep", "plain sweep", "scan", *["storing sweep"] * GPU])
def backend(request, monkeypatch):
    """PyTorch; the fused sweeps; and the kernels' own choice, which for a few rows is the scan."""
    use_kernels(monkeypatch, request.param != "torch")
    if "sweep" in request.param:
        monkeypatch.setattr(fused, "_FEW_ROWS", 0)
        rows = 128 * (request.param == "storing sweep")
        monkeypatch.setattr(head, "storing_rows", lambda *_: rows)
    if request.param == "plain sweep":
        sweep_as_before_hopper(monkeypatch)


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=5e-4, rtol=1e-6)


def check(out, expected, targets, exact):
    """`exact` also compares ids and ranks, ties included."""
    k = out.top_ids.shape[1]
    best, order = expected.sort(descending=True, stable=True)
    close(out.logprobs, expected.gather(1, targets[:, None])[:, 0])
    close(out.top_logprobs, best[:, :k])
    close(expected.gather(1, out.top_ids), best[:, :k])
    close(expected.gather(1, out.argmax[:, None]), best[:, :1])
    assert (out.top_ids.sort().values.diff() > 0).all()
    if out.entropy is not None:
        close(out.entropy, torch.special.entr(expected.exp()).sum(1))
    if exact:
        assert torch.equal(out.top_ids, order[:, :k])
        assert torch.equal(out.argmax, order[:, 0])
        if out.ranks is not None:
            likelier = expected > expected.gather(1, targets[:, None])
            assert torch.equal(out.ranks, likelier.sum(1) + 1)


@pytest.mark.parametrize(
    ("rows", "width", "vocab", "k"),
    [
        (16, 64, 1024, 0),
        (16, 64, 1024, 5),
        (131, 72, 777, 0),
        (9, 72, 4500, 3),
        (3, 13, 5, 5),
        (2, 64, 2100, 200),
    ],
)
def test_round_and_awkward_shapes(backend, rows, width, vocab, k):
    hidden, weight, targets = inputs(rows, width, vocab)
    out = fused_logprobs(hidden, weight, targets, k, return_entropy=True)
    assert out.logprobs.dtype == out.top_logprobs.dtype == torch.float32
    check(out, reference(hidden, weight), targets, exact=False)


@pytest.mark.parametrize(("k", "candidates"), [(0, 4200), (9, 4200), (700, 3500)])
def test_very_many_wanted_ids_come_from_stored_logits(monkeypatch, k, candidates):
    use_kernels(monkeypatch, True)
    hidden, weight, targets = inputs(300 if GPU else 2, 128, 3000, levels=4)
    assert head.storing_rows(3000, 128, k, candidates)
    bias, ids = weight[:, 0].float(), torch.arange(-1, candidates - 1, device=DEVICE)
    bias[5] = -math.inf
    out = fused_logprobs(hidden, weight, targets, k, 2.0, bias=bias, candidate_ids=ids, **EXTRAS)
    check(out, expected := reference(hidden, weight, 2.0, bias), targets, exact=True)
    outside = 1, candidates - 3001
    close(out.candidate_logprobs, torch.nn.functional.pad(expected, outside, value=-math.inf))


@settings(max_examples=15)
@given(
    rows=st.integers(1, 5),
    vocab=st.integers(1, 1500),
    k=st.integers(0, 70),
    levels=st.sampled_from([1, 2, 16]),
    seed=st.integers(0, 1000),
)
def test_ties_go_to_the_lowest_id(backend, rows, vocab, k, levels, seed):
    hidden, weight, targets = inputs(rows, 8, vocab, seed, levels)
    hidden[0] *= seed % 2
    out = fused_logprobs(hidden, weight, targets, min(k, vocab), **EXTRAS)
    check(out, reference(hidden, weight), targets, exact=True)


@pytest.mark.parametrize("first", [0, 50, 2960])
def test_all_winners_are_neighbours(backend, first):
    hidden, weight, targets = inputs(4, 64, 3000)
    hidden[:, 0], weight[:, 0] = 4, 0
    weight[first : first + 40, 0] = 10
    out = fused_logprobs(hidden, weight, targets, 40)
    assert out.top_ids.sort().values.tolist() == [list(range(first, first + 40))] * 4
    check(out, reference(hidden, weight), targets, exact=False)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_bias_scale_softcap_temperature_and_padding(backend, softcap):
    hidden, weight, targets = inputs(6, 64, 700, levels=4)
    options = {"logit_scale": 0.5, "softcap": softcap}
    bias = weight[:, 1].float()
    temperature = torch.linspace(0.25, 2, 6, device=DEVICE)
    padded = torch.cat([weight, 100 * hidden]), torch.cat([bias, bias[:6]])
    out = fused_logprobs(
        hidden, padded[0], targets, 7, temperature, bias=padded[1], vocab_size=700,
        **options, **EXTRAS,
    )  # fmt: skip
    check(out, reference(hidden, weight, temperature, bias, **options), targets, exact=True)


def test_tokens_banned_by_the_bias(backend):
    hidden, weight, _ = inputs(3, 64, 700, levels=4)
    bias = torch.full((700,), -math.inf, device=DEVICE)
    bias[[300, 650]] = 0
    targets = torch.tensor([300, 650, 7], device=DEVICE)
    out = fused_logprobs(hidden, weight, targets, 4, bias=bias, **EXTRAS)
    check(out, reference(hidden, weight, bias=bias), targets, exact=True)


def test_candidates_and_ids_outside_the_vocabulary(backend):
    hidden, weight, targets = inputs(5, 64, 300)
    expected = reference(hidden, weight)
    shared = torch.tensor([299, 0, 0], device=DEVICE)
    per_row = torch.arange(5 * 30, device=DEVICE, dtype=torch.int32).view(30, 5).T
    targets[:2] = torch.tensor([-1, 300])
    for ids in shared, per_row:
        out = fused_logprobs(hidden, weight, targets, candidate_ids=ids)
        close(out.candidate_logprobs, expected.gather(1, ids.long().expand(5, -1)))
        assert out.logprobs[:2].tolist() == [-math.inf] * 2


def test_a_nan_row_stays_in_its_row(backend):
    hidden, weight, targets = inputs(3, 64, 700)
    hidden[0] = math.nan
    out = fused_logprobs(hidden, weight, targets, 3)
    assert out.logprobs[0].isnan()
    assert 0 <= out.top_ids.min() <= out.top_ids.max() < 700
    check(out.rows(slice(1, 3)), reference(hidden[1:], weight), targets[1:], exact=False)


def test_chunks_of_rows(backend, monkeypatch):
    monkeypatch.setattr(head, "_MAX_ROWS", 4)
    monkeypatch.setattr(twin, "_BLOCK_ELEMENTS", 1200)
    hidden, weight, targets = inputs(11, 64, 300, levels=4)
    temperature = torch.linspace(0.5, 2, 11, device=DEVICE)
    out = fused_logprobs(
        hidden, weight, targets, 3, temperature, candidate_ids=targets[:, None], **EXTRAS
    )
    check(out, reference(hidden, weight, temperature), targets, exact=True)
    assert torch.equal(out.candidate_logprobs[:, 0], out.logprobs)
    assert fused_logprobs(hidden[:0], weight, targets[:0], 3).top_ids.shape == (0, 3)


@pytest.mark.parametrize("vocab", [900, 603, 310])
def test_shards_agree_with_the_whole(backend, vocab):
    """Three ranks of 300 ids. The last may hold little or nothing."""
    hidden, weight, targets = inputs(4, 64, 900, levels=1)
    targets %= vocab

    def run(shard):
        return fused_logprobs(
            hidden, weight.chunk(3)[shard.rank], targets, 6, 0.7, candidate_ids=targets,
            vocab_size=vocab, shard=shard, **EXTRAS,
        )  # fmt: skip

    expected = reference(hidden, weight[:vocab], 0.7)
    for out in on_ranks(3, run, most_values=4 * 20):
        check(out, expected, targets, exact=True)
        close(out.candidate_logprobs, expected[:, targets])


@pytest.mark.parametrize(
    "bad",
    [
        {"top_k": -1},
        {"top_k": 31},
        {"temperature": 0.0},
        {"temperature": math.nan},
        {"temperature": torch.ones(3, device=DEVICE)},
        {"softcap": -1.0},
        {"logit_scale": 0.0},
        {"vocab_size": 31},
        {"bias": torch.ones(29, device=DEVICE)},
        {"candidate_ids": torch.ones(3, 2, dtype=torch.long, device=DEVICE)},
        {"candidate_ids": torch.ones(2, device=DEVICE)},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        fused_logprobs(*inputs(2, 8, 30), **bad)


@gpu_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "k"), [(1, 1), (200, 600), (300, 20), (2500, 128), (700, 1024)])
@pytest.mark.parametrize("plain", [False, True])
def test_real_sizes(dtype, rows, k, plain, monkeypatch):
    if plain:
        sweep_as_before_hopper(monkeypatch)
    hidden, weight, targets = inputs(rows, 1024, 151936, dtype=dtype)
    expected = reference(hidden, weight)
    nth = torch.arange(rows, device=DEVICE) % k
    top_ids = fused_logprobs(hidden, weight, targets, k).top_ids
    targets = top_ids.gather(1, nth[:, None])[:, 0]
    out = fused_logprobs(hidden, weight, targets, k, **EXTRAS)
    check(out, expected, targets, exact=False)
    # The three matmuls agree to the bit.
    assert torch.equal(out.ranks, (out.top_logprobs > out.logprobs[:, None]).sum(1) + 1)
    assert torch.equal(out.logprobs, out.top_logprobs.gather(1, nth[:, None])[:, 0])
    assert torch.equal(out.argmax, out.top_ids[:, 0])


@gpu_only
def test_a_warm_head_neither_compiles_nor_syncs(monkeypatch):
    import triton

    hidden, weight, targets = inputs(700, 64, 5000)
    fused.warm_up(weight)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rows, k in (1, 1), (16, 0), (33, 16), (256, 7), (257, 1), (320, 0), (699, 1024):
            for extras in {}, EXTRAS:
                ids = targets[1 : rows + 1]
                fused_logprobs(hidden[:rows], weight, ids, k, candidate_ids=targets[:k], **extras)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_rows_are_not_rounded_to_the_weights_type(backend, monkeypatch, dtype):
    if not GPU:  # Triton's interpreter cannot multiply bf16, so it gets the same values in float32
        monkeypatch.setattr(operands, "dense", lambda tensor: tensor.float().contiguous())
    hidden, weight, targets = inputs(5, 256, 700, dtype=torch.float32)
    weight, expected = weight.to(dtype), reference(hidden, weight.to(dtype))
    check(fused_logprobs(hidden, weight, targets, 5, **EXTRAS), expected, targets, exact=False)
    assert (reference(hidden.to(dtype), weight) - expected).abs().max() > 2 * torch.finfo(dtype).eps
