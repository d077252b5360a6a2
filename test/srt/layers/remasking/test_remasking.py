"""The denoising step, twin and kernels, against plain Python written from the contract."""

import itertools
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from support.devices import use_kernels

from sglang_ext.srt.layers.remasking import (
    STRATEGIES,
    Settings,
    Unmasker,
    launchers,
)
from sglang_ext.srt.layers.remasking import reference as twin
from sglang_ext.srt.layers.remasking.settings import upload

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
# Wide enough that the kernels' first pass cannot hold a whole row.
WIDE, NARROW, MASK = 151936 if GPU else 14341, 37, 5
PLAIN = Settings("low_confidence_static", 1, 0.9, 0.35, 1.0, 0, 1.0, 0)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's overflows


def unmasker(requests, mask_id=MASK):
    return Unmasker(upload(requests, torch.device(DEVICE)), mask_id)


@pytest.fixture(params=[twin, launchers], ids=["torch", "kernels"])
def backend(request, monkeypatch):
    use_kernels(monkeypatch, request.param is launchers)
    return request.param


def distribution(logits, request, mask_id=MASK):
    """The unfiltered logprobs and the filtered probabilities, by token."""
    greedy = request.top_k == 1
    live = {token: x for token, x in enumerate(logits) if token != mask_id and x > -math.inf}
    peak, temperature = max(live.values()), 1 if greedy else request.temperature
    scaled = {token: (x - peak) / temperature for token, x in live.items()}
    log_sum = math.log(math.fsum(map(math.exp, scaled.values())))
    kept = sorted(live, key=live.get, reverse=True)
    if 1 < request.top_k < len(kept):
        kept = [token for token in kept if live[token] >= live[kept[request.top_k - 1]]]
    if request.top_p < 1 and not greedy:
        running = list(itertools.accumulate(math.exp(scaled[token]) for token in kept))
        last = kept[sum(mass < request.top_p * running[-1] for mass in running)]
        kept = [token for token in kept if live[token] >= live[last]]
    mass = math.fsum(math.exp(scaled[token]) for token in kept)
    probs = {token: math.exp(scaled[token]) / mass for token in kept}
    return {token: x - log_sum for token, x in scaled.items()}, probs


def entropy_of(probs):
    return -math.fsum(p * math.log(p) for p in probs.values() if p)


def picks(request, step, masked, confidence, entropy):
    """The positions that a step fixes. Python's sorts are stable, so ties go to the left."""
    block, places = len(masked), [place for place, is_masked in enumerate(masked) if is_masked]
    quota = block // request.steps + (step < block % request.steps)
    if step == request.steps - 1:
        return places
    if request.strategy == "sequential":
        return places[:quota]
    if request.strategy == "entropy_bounded":
        places.sort(key=lambda place: entropy[place])
        sums = itertools.accumulate(entropy[place] for place in places)
        return places[: max(1, sum(total < request.eb_threshold for total in sums))]
    sure = [place for place in places if confidence[place] > request.dynamic_threshold]
    if request.strategy == "low_confidence_dynamic" and len(sure) >= quota:
        return sure
    return sorted(places, key=lambda place: -confidence[place])[:quota]


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def everywhere(requests, block, step=0, start=0):
    """`masked`, `steps` and `positions` of blocks in which nothing is fixed yet."""
    positions = torch.arange(start, start + block, device=DEVICE).repeat(requests, 1)
    return positions >= 0, torch.full((requests,), step, device=DEVICE), positions


def draw(logits, requests, mask_id=MASK, **where):
    inputs = everywhere(len(requests), len(logits) // len(requests), **where)
    return unmasker(requests, mask_id).draw(logits, *inputs)


def check_draws(logits, requests, mask_id=MASK):
    before = logits.clone()
    draws = draw(logits, requests, mask_id)[:, 0].tolist()
    assert torch.equal(logits, before)
    for row, request, (token, *found) in zip(logits.tolist(), requests, draws, strict=True):
        # Float32 cannot tell on which side of a sum top_p lies, if they are this close.
        for slack in 1, 1 - 1e-6, 1 + 1e-6:
            top_p = request.top_p * slack if request.top_p < 1 else 1
            logprobs, probs = distribution(row, request._replace(top_p=top_p), mask_id)
            expected = [logprobs[token], probs.get(token, math.nan), entropy_of(probs)]
            if found[1] == pytest.approx(expected[1], rel=1e-5):
                break
        assert found[1] == pytest.approx(expected[1], rel=1e-5), request
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-5), request
        if request.top_k == 1:
            assert token == next(iter(probs))


ROWS = {
    "flat": lambda x: x * 0.6,
    "flat bf16": lambda x: (x + 10).bfloat16(),
    "peaked": lambda x: x * 5 - 40,
    "few values": lambda x: x.round(),
    "mostly -inf": lambda x: x.where(x > 0.5, -math.inf),
    "sorted": lambda x: x.sort(descending=True).values * 2,
}
FILTERS = [(1, 0.5), (0, 1.0), (20, 0.9), (0, 0.9), (6000, 1.0), (9000, 0.6)]


@pytest.mark.parametrize("kind", ROWS)
def test_cutoffs_are_exact(backend, kind):
    filters = FILTERS * 4 if GPU else FILTERS
    requests = [
        PLAIN._replace(temperature=0.8, top_k=k, top_p=p, seed=seed)
        for seed, (k, p) in enumerate(filters)
    ]
    logits = ROWS[kind](gaussian(len(requests), WIDE))
    logits[:, MASK] = 100
    check_draws(logits, requests)


@settings(max_examples=100 if GPU else 20)
@given(
    values=st.lists(
        st.sampled_from([-math.inf, -1e4, -2.5, -1e-40, -0.0, 0.0, 0.5, 0.75, 3.0]),
        min_size=NARROW - 2,
        max_size=NARROW - 2,
    ),
    temperature=st.sampled_from([1e-30, 0.3, 1.0, 1e30]),
    top_k=st.sampled_from([0, 1, 2, 9, NARROW - 1, NARROW, 1 << 30]),
    top_p=st.sampled_from([1e-60, 0.3, 0.97, 1.0]),
    seed=st.integers(-(2**63), 2**63 - 1),
    mask_id=st.sampled_from([0, NARROW - 1, NARROW, 1 << 40]),
)
def test_ties_and_extreme_settings(backend, values, temperature, top_k, top_p, seed, mask_id):
    request = PLAIN._replace(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    check_draws(torch.tensor([[-1.0, *values, -1.0]], device=DEVICE), [request], mask_id)


def test_equal_logits_stay_together(backend):
    logits = torch.full((3, WIDE), -7.0, device=DEVICE)
    logits[:, [2049, 4096, 9000]] = 0
    filters = [(1, 1.0), (2, 1.0), (4, 1.0)]
    draws = draw(logits, [PLAIN._replace(top_k=k, top_p=p, temperature=1e30) for k, p in filters])
    assert draws[0, 0, 0] == 2049
    assert draws[1:, 0, 2].tolist() == pytest.approx([1 / 3, 1 / (WIDE - 1)])


def test_broken_rows_still_give_a_token(backend):
    logits = gaussian(3, NARROW)
    logits[0], logits[1, 3:], logits[2, 9] = -math.inf, math.nan, math.inf
    requests = [PLAIN._replace(top_k=k, top_p=p) for k, p in [(1, 1.0), (0, 1.0), (9, 0.9)]]
    hopeless, with_nan, with_inf = draw(logits.repeat(3, 1), requests, mask_id=0).unbind(1)
    assert hopeless[:, :3].tolist() == [[1, -math.inf, 0]] * 3
    assert set(with_nan[:, 0].tolist()) <= {1, 2} and with_nan.isfinite().all()
    assert with_inf.tolist() == [[9, 0, 1, 0]] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("start", "stride"), [(0, WIDE // 16 * 16 + 16), (1, WIDE + 3)])
def test_rows_of_a_wider_tensor(backend, dtype, start, stride):
    wider = torch.full((2, stride), 50.0, dtype=dtype, device=DEVICE)
    logits = wider[:, start : start + WIDE].copy_(gaussian(2, WIDE))
    check_draws(logits, [PLAIN._replace(top_k=1), PLAIN._replace(top_p=0.5)], WIDE - 1)


@st.composite
def blocks(draw, block, filters=((0, 1.0),)):
    """A request, its step, and which of its positions are masked."""
    steps, (top_k, top_p) = draw(st.integers(1, block)), draw(st.sampled_from(filters))
    request = Settings(
        draw(st.sampled_from(STRATEGIES)), steps, draw(st.sampled_from([0, 0.25, 0.625, 1])),
        draw(st.sampled_from([0, 0.375, 2.5, 1e40])), draw(st.sampled_from([0.7, 1.5])),
        top_k, top_p, draw(st.integers(0, 99)),
    )  # fmt: skip
    chance, share = random.Random(request.seed), draw(st.sampled_from([0.7, 1, 0.2, 0]))
    return request, draw(st.integers(0, steps - 1)), [chance.random() < share for _ in range(block)]


def batches(sizes, most, **options):
    return st.sampled_from(sizes).flatmap(
        lambda block: st.lists(blocks(block, **options), min_size=1, max_size=most)
    )


def unzip(batch):
    requests, steps, masked = zip(*batch, strict=True)
    return requests, torch.tensor(steps, device=DEVICE), torch.tensor(masked, device=DEVICE)


@settings(max_examples=100 if GPU else 25)
@given(batch=batches([4, 7, 1, 33, 256], most=6))
def test_strategies_pick_by_the_contract(backend, batch):
    """Confidences and entropies are eighths, so they tie, and meet the thresholds exactly."""
    requests, steps, masked = unzip(batch)
    draws = (gaussian(*masked.shape, 4).abs() * 4).ceil().clamp(max=8)
    draws[..., 2:] /= 8
    draws[~masked] = math.nan
    tokens = torch.full(masked.shape, 77, device=DEVICE)
    records = backend.fix(draws, tokens, masked, steps, upload(requests, tokens.device))
    for index, (request, step, is_masked) in enumerate(batch):
        drawn, logprobs, confidence, entropy = draws[index].T.tolist()
        fixed = sorted(picks(request, step, is_masked, confidence, entropy))
        expected = [drawn[place] if place in fixed else -1 for place in range(len(drawn))]
        assert records[index, :, 0].tolist() == expected
        assert tokens[index].tolist() == [77 if token < 0 else token for token in expected]
        found = records[index, fixed, 1].view(torch.float32)
        assert found.tolist() == [logprobs[place] for place in fixed]


@settings(max_examples=50 if GPU else 6)
@given(batch=batches([4, 3], most=3, filters=[(1, 1.0), (0, 1.0), (4, 1.0), (0, 0.7), (9, 0.8)]))
def test_a_whole_step(backend, batch):
    requests, steps, masked = unzip(batch)
    # Rows repeat, so positions tie. Every token is the mask's id, as in a prompt that holds it.
    logits = (gaussian(3, NARROW) * 2)[torch.arange(masked.numel()) % 3]
    logits[~masked.flatten()] = math.nan
    tokens, positions = torch.full(masked.shape, MASK, device=DEVICE), everywhere(*masked.shape)[2]
    step_of = unmasker(requests)
    drawn = step_of.draw(logits, masked, steps, positions)[..., 0].tolist()
    records = step_of(logits, tokens, masked, steps.int(), positions)
    assert records.dtype == torch.int32 and torch.equal(tokens != MASK, records[..., 0] >= 0)
    for index, (request, step, is_masked) in enumerate(batch):
        rows, logprob, confidence, entropy = logits.view(*masked.shape, -1)[index], {}, {}, {}
        for place in itertools.compress(itertools.count(), is_masked):
            logprobs, probs = distribution(rows[place].tolist(), request)
            token = drawn[index][place]
            logprob[place], confidence[place] = logprobs[token], probs[token]
            entropy[place] = entropy_of(probs)
        fixed = sorted(picks(request, step, is_masked, confidence, entropy))
        assert (tokens[index] != MASK).nonzero()[:, 0].tolist() == fixed
        assert tokens[index, fixed].tolist() == [drawn[index][place] for place in fixed]
        found = records[index, fixed, 1].view(torch.float32).tolist()
        assert found == pytest.approx([logprob[place] for place in fixed], abs=1e-5)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (12, 1.0), (0, 0.8), (3000, 0.9)])
def test_draws_follow_the_filtered_distribution(top_k, top_p):
    """On the device's own backend. The interpreter is too slow, and is held to the twin below."""
    vocab, requests, block = (WIDE, 256, 256) if GPU else (4200, 100, 64)
    row = gaussian(vocab)
    row[[7, 8, 2055, 2056, 4103, MASK]] = torch.tensor([6.0, 5, 7, 5, 6, 9], device=DEVICE)
    request = PLAIN._replace(temperature=0.9, top_k=top_k, top_p=top_p)
    seeded = [request._replace(seed=seed) for seed in range(requests)]
    tokens = draw(row.expand(requests * block, vocab), seeded)[..., 0].flatten().long()
    counts = tokens.bincount(minlength=vocab).tolist()
    _, probs = distribution(row.tolist(), request)
    assert sum(counts[token] for token in probs) == len(tokens)

    # Likely tokens have a bin each, and rare ones share theirs with those of similar probability.
    observed, expected = [0], [0.0]
    for token in reversed(probs):
        if expected[-1] > len(tokens) / 100:
            observed.append(0), expected.append(0.0)
        observed[-1] += counts[token]
        expected[-1] += probs[token] * len(tokens)
    assert len(observed) > 3 and chisquare(observed, expected).pvalue > 1e-3


def test_kernels_draw_what_the_twin_draws(monkeypatch):
    filters, block = FILTERS * 8 if GPU else FILTERS[1:4], 4
    requests = [
        PLAIN._replace(top_k=k, top_p=p, seed=-(7**seed % 2**63))
        for seed, (k, p) in enumerate(filters)
    ]
    logits, tokens = gaussian(len(requests) * block, WIDE).bfloat16().float(), []
    for kernels in False, True:
        use_kernels(monkeypatch, kernels)
        tokens.append(draw(logits, requests, step=2, start=2**33)[..., 0])
    assert torch.equal(*tokens)


def test_a_draw_depends_on_seed_position_and_step_alone(backend):
    row, mine = gaussian(1, WIDE), PLAIN._replace(top_p=0.9, seed=11)
    alone = draw(row, [mine], step=1, start=9)[0, 0]
    crowd = [PLAIN._replace(top_k=1), mine]
    beside = draw(torch.cat([gaussian(3, WIDE) * 9, row]), crowd, step=1, start=8)[1, 1]
    assert alone[0] == beside[0]
    # The twin's sums are PyTorch's, whose order on a GPU may follow the batch's shape.
    torch.testing.assert_close(alone, beside, atol=0, rtol=1e-6 if backend is twin else 0)
    others = (
        draw(row, [mine._replace(seed=11 + 2**32)], step=1, start=9),
        draw(row, [mine], step=2, start=9),
        draw(row, [mine], step=1, start=10),
    )
    assert len({alone[0].item(), *(other[0, 0, 0].item() for other in others)}) == 4


def test_an_empty_batch_and_mismatched_shapes():
    masked, steps, positions = everywhere(2, 4)
    logits, tokens = gaussian(8, NARROW), positions.clone()
    nothing = logits[:0], tokens[:0], masked[:0], steps[:0], positions[:0]
    assert unmasker([])(*nothing).shape == (0, 4, 2)
    with pytest.raises(ValueError, match="masked and positions"):
        unmasker([PLAIN])(logits, tokens, masked, steps, positions)
    with pytest.raises(ValueError, match="8 rows"):
        unmasker([PLAIN] * 2)(logits[:7], tokens, masked, steps, positions)
    with pytest.raises(ValueError, match="int64"):
        unmasker([PLAIN] * 2)(logits, tokens.int(), masked, steps, positions)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_step_makes_no_host_sync_and_repeats_exactly():
    requests = [
        PLAIN._replace(strategy=strategy, steps=4, top_k=k, top_p=p)
        for strategy, (k, p) in itertools.product(STRATEGIES, FILTERS * 6)
    ]
    logits, inputs = gaussian(len(requests) * 4, WIDE), everywhere(len(requests), 4)
    tokens = torch.full((len(requests), 4), MASK, device=DEVICE)
    unmasker(requests)(logits, tokens.clone(), *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        runs = [unmasker(requests)(logits, tokens, *inputs) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (runs[0][..., 0] >= 0).sum(1).tolist() == [1] * len(requests)
    assert all(torch.equal(run, runs[0]) for run in runs)
