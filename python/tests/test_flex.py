import dataclasses
import enum
import inspect
import math
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from flex import BATCH, HEADS, blocks, check, plain, pytorch, tensors
from sdpa_tune import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _functions, flex_attention, stats
from support import BF16, DEVICE, FP32, assert_same, needs_gpu, normal

pytestmark = pytest.mark.filterwarnings(
    "ignore:return_lse is deprecated", "ignore:flex_attention called without"
)


def causal(b, h, i, j):
    return j <= i


def weighted(weight):
    """All its uses share their kernels."""
    return lambda s, b, h, i, j: s + weight * (j - i)


def detached():
    return [it.detach() for it in tensors()]


def test_the_signature_is_pytorchs():
    def parameters(function):
        return [(it.name, it.kind, it.default) for it in inspect.signature(function).parameters.values()]

    assert parameters(flex_attention) == parameters(pytorch.flex_attention)


def test_results_have_the_forms_and_values_of_pytorchs():
    arguments = (*detached(), weighted(0.1), blocks(lambda b, h, i, j: j < i))
    forms = [{}, {"return_lse": True}, *({"return_aux": pytorch.AuxRequest(lse=it)} for it in (False, True))]
    for options in forms:
        ours, theirs = flex_attention(*arguments, **options), pytorch.flex_attention(*arguments, **options)
        assert type(ours) is type(theirs)
        assert_same(ours, theirs)
    assert stats().served == len(forms)


@pytest.mark.parametrize("lengths", [(150, 200), (1, 300)])
def test_half_precision_with_grouped_heads_a_trained_table_and_a_mask_for_each_head(lengths):
    table = normal(HEADS, 21, dtype=FP32).requires_grad_()
    mask = blocks(lambda b, h, i, j: (j // 64 + h + b) % 3 != 0, *lengths, size=(128, 64))
    relative = lambda s, b, h, i, j: s + table[h, (j - i).clamp(-10, 10) + 10]  # noqa: E731
    check(*tensors(*lengths, BF16, heads_k=1, dim=64), relative, mask, trained=[table], enable_gqa=True)


@pytest.mark.parametrize("scale", [0.0, -0.3, 2])
def test_any_scale_comes_before_the_function(scale):
    check(*tensors(), lambda s, b, h, i, j: 3 * torch.tanh(s / 3 + 0.5), scale=scale)


def test_no_functions_and_a_shared_batch_of_keys():
    q, k, v = tensors()
    check(q, k, v)
    check(q, k[:1], v[:1], None, blocks(causal))


ROWS = torch.arange(24, device=DEVICE).view(2, 3, 4) * 7 % 11
FLAGS = (ROWS[0, 0] > 4).to(torch.uint8)


def in_place(s, b, h, i, j):
    alias = doubled = s * 2
    copy = doubled.clone()
    doubled += j / 9
    return (
        F.relu(alias, inplace=True) + doubled + copy + torch.tensor([1.0, -2.0], device=s.device)[h] * j / 9
    )


OPERATORS = {
    "in_place": in_place,
    "tails": lambda s, b, h, i, j: torch.sigmoid(s - 20).log() + F.softplus(s - 20).log(),
    "integers": lambda s, b, h, i, j: (
        (i - j) // 3 + (i - j) % -4 + 50 // (j + 1) + torch.fmod(i - j, 3) + ((i << 2 ^ ~j) >> 3 & 5 | b)
        + torch.div(i - j, 4, rounding_mode="trunc") + torch.div(j, -2, rounding_mode="floor")
        + (i - j) ** 2 % 3
        + (i - j).sign() + torch.maximum(i, j).clamp_max(3) - j.clip(min=5) + i * 6_000_000_000 % 7
    ) / 4 + s,
    "roundings": lambda s, b, h, i, j: (
        s + ((i - j) / 2).round() % 3 + ((i - j) / 3).trunc() % 2 - (j / 7).ceil() + (0.3 * i).floor().long()
        + ((j - i) / 4).to(int) + (j % 3).to(bool) + j // 0.1 % 2
        + ((j - i) / 5).to(torch.int32).type_as(s) / 8
    ),
    "truths": lambda s, b, h, i, j: (
        torch.where(torch.logical_xor(i % 2, j > 3), s, -s).masked_fill(torch.logical_not(j - 9), -math.inf)
        + s.where((i >= j).logical_and(h != b), 1.5) + (i == j) * 2 + s.new_ones(()) + torch.zeros_like(s)
    ),
    "curves": lambda s, b, h, i, j: (
        torch.sigmoid(s) + F.silu(s) + F.softplus(s) + F.gelu(s, approximate="tanh") - F.relu(s)
        + s.sin() * s.cos() - (1 + s**2) ** 0.7
        + (s.square() + 1).rsqrt() + (s.abs() + 1).log10() + (-s.abs()).expm1() + 2 ** -(h + s.erf())
    ),
    "indices": lambda s, b, h, i, j: s + (
        ROWS[b][-1, j % 4] + ROWS[b, i % 3][1:][-1 - h] + ROWS[..., i % 4][h, 2] + ROWS[b, :, j % 4].sum()
        + (ROWS[h, i % 3] > j).all() + FLAGS[j % 4] + ROWS[b, h].float() @ ROWS[h, j % 3].float() / 50
    ) / 8,
}  # fmt: skip


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_compute_as_pytorchs(name):
    q, k, v = tensors()
    # On a GPU PyTorch multiplies by the reciprocal, so that 21 / 7 is above 3.
    tensors_of_pytorch = (it.cpu() if name == "roundings" else it for it in (q, k, v))
    got = flex_attention(q, k, v, OPERATORS[name])
    want = plain(FP32, *tensors_of_pytorch, OPERATORS[name])[0].to(DEVICE)
    assert_same(got, want)
    if name == "curves":
        assert_same(*(torch.autograd.grad(it.square().sum(), (q, k)) for it in (got, want)))


def test_logsigmoid_which_pytorch_cannot_vmap_on_a_gpu():
    inputs = detached()
    got = flex_attention(*inputs, lambda s, b, h, i, j: F.logsigmoid(s))
    assert_same(got, plain(FP32, *inputs, lambda s, b, h, i, j: s.sigmoid().log())[0])


def test_gradients_at_ties_zero_bases_and_flat_branches():
    powers, floors = (torch.full((HEADS,), it, device=DEVICE, requires_grad=True) for it in (1.3, 0.0))

    def score_mod(s, b, h, i, j):
        tie = torch.maximum(floors[h], torch.zeros_like(s))
        return F.relu(s - 9).sqrt() + s * (1 + tie) - 0.1 * (i - j).abs().float() ** powers[h]

    check(*tensors(), score_mod, trained=[powers, floors])


# ---- Closures


@pytest.fixture
def traces(monkeypatch):
    seen, trace = [], _functions._Tracer.trace
    monkeypatch.setattr(_functions._Tracer, "trace", lambda *it: seen.append(1) or trace(*it))
    monkeypatch.setattr(_functions, "_known", {})
    return seen


def assert_current(score_mod, inputs):
    assert_same(flex_attention(*inputs, score_mod), plain(FP32, *inputs, score_mod)[0])


def test_new_tensors_and_contents_count_with_no_trace_and_no_plan(traces, planned):
    inputs = detached()
    for _ in range(3):
        slopes = normal(HEADS, dtype=FP32)
        score_mod = lambda s, b, h, i, j, slopes=slopes: s + slopes[h] * (j - i) / slopes.shape[0]  # noqa: E731
        assert_current(score_mod, inputs)
        slopes.mul_(-2)
        assert_current(score_mod, inputs)
    assert (len(traces), len(planned)) == (1, 1)


WEIGHT = 0.0


def by_global():
    return lambda s, b, h, i, j: s + WEIGHT * (j - i), lambda it: globals().update(WEIGHT=it)


def by_cell():
    weight = 0.0

    def change(it):
        nonlocal weight
        weight = it

    return lambda s, b, h, i, j: s + weight * (j - i), change


def by_containers():
    held = {"all": [SimpleNamespace(weight=0.0)]}
    return lambda s, b, h, i, j: s + held["all"][0].weight * (j - i), partial(
        setattr, held["all"][0], "weight"
    )


def by_helper_of_a_module():
    class Layer(torch.nn.Module):
        weight = 0.0

        @property
        def slope(self):
            return self.weight

        def bias(self, i, j):
            return self.slope * (j - i)

        def forward(self, s, b, h, i, j):
            return s + self.bias(i, j)

    return Layer(), partial(setattr, Layer, "weight")


def by_partial():
    function = partial(lambda s, b, h, i, j, weight: s + weight * (j - i), weight=0.0)
    return function, lambda it: function.keywords.update(weight=it)


def by_dataclass():
    held = dataclasses.make_dataclass("Config", ["weight"])(0.0)
    return lambda s, b, h, i, j: s + held.weight * (j - i), partial(setattr, held, "weight")


def by_special_method():
    class Weight:
        size = 0.0

        def __mul__(self, other):
            return self.size * other

    held = Weight()
    return lambda s, b, h, i, j: s + held * (j - i), partial(setattr, held, "size")


def by_constructor():
    settings = {}

    class Weight:
        def __init__(self):
            self.size = settings["size"]

    return lambda s, b, h, i, j: s + Weight().size * (j - i), lambda it: settings.update(size=it)


def by_enum():
    held = enum.Enum("Bias", ["LINEAR"]).LINEAR
    return lambda s, b, h, i, j: s + held.weight * (j - i), partial(setattr, held, "weight")


def by_item():
    weight = torch.zeros(())
    return lambda s, b, h, i, j: s + weight.item() * (j - i), weight.fill_


def by_array():
    weight = np.zeros(1)
    return lambda s, b, h, i, j: s + weight[0] * (j - i), weight.fill


def by_computed_name():
    held = SimpleNamespace(weight=0.0)
    return lambda s, b, h, i, j: s + getattr(held, "".join("weight")) * (j - i), partial(
        setattr, held, "weight"
    )


def by_generator():
    source = random.Random()

    def score_mod(s, b, h, i, j):
        state, weight = source.getstate(), source.random()
        source.setstate(state)
        return s + weight * (j - i)

    return score_mod, source.seed


SEEN_INTO = [by_global, by_cell, by_containers, by_helper_of_a_module, by_partial]
SEEN_INTO += [by_dataclass, by_special_method, by_constructor, by_enum]


@pytest.mark.parametrize("make", [*SEEN_INTO, by_item, by_array, by_computed_name, by_generator])
def test_a_changed_number_counts_and_keeps_its_kernel(make, traces, planned):
    (score_mod, change), inputs = make(), detached()
    for weight in (0.25, 0.25, -0.5, -0.5):
        change(weight)
        assert_current(score_mod, inputs)
    assert len(traces) == (2 if make in SEEN_INTO else 4)
    assert [call["score"] for call, _ in planned] == ["score + number0 * (key - query)"] * 2


def test_pytorchs_own_state_counts():
    def score_mod(s, b, h, i, j):
        return s + (0.5 if torch.is_grad_enabled() else -0.5) * (j - i)

    for is_enabled in (True, False):
        with torch.set_grad_enabled(is_enabled):
            assert_current(score_mod, detached())


def test_a_tensor_that_the_function_computes_is_computed_anew_and_passes_its_gradient_on():
    inputs, raw = tensors(), normal(HEADS, dtype=FP32).requires_grad_()
    for _ in range(2):
        check(*inputs, lambda s, b, h, i, j: s * raw.tanh()[h], trained=[raw])
        raw.data += 1


def test_a_table_alone_may_need_a_gradient_and_must_not_change_before_backward():
    factors = normal(HEADS, dtype=FP32).requires_grad_()
    score_mod = lambda s, b, h, i, j: s * factors[h]  # noqa: E731
    check(*detached(), score_mod, trained=[factors])
    out = flex_attention(*tensors(), score_mod)
    factors.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_number_in_a_tensor_on_the_cpu():
    weight = torch.tensor(0.0, dtype=torch.float64)
    for it in (0.5, -0.5):
        weight.fill_(it)
        assert_same(
            flex_attention(*(inputs := detached()), weighted(weight)), plain(FP32, *inputs, weighted(it))[0]
        )


# ---- Block masks


@pytest.mark.parametrize("extent", [(None, None), (BATCH, None), (BATCH + 1, HEADS + 1)])
def test_a_block_mask_may_broadcast_or_be_larger(extent):
    check(*tensors(), None, blocks(causal, 40, 40, *extent))


def test_a_sliced_block_mask_with_an_offset():
    q, k, v = tensors(16, 48)
    mask = blocks(causal, 48)[:, :, 1]
    mask.mask_mod, mask.seq_lengths = lambda b, h, i, j: j <= i + 16, (16, 48)
    check(q, k, v, None, mask)


def test_lists_decide_and_their_contents_count():
    q, k, v = detached()
    counts = torch.ones(1, 1, 3, dtype=torch.int32, device=DEVICE)
    mask = pytorch.BlockMask.from_kv_blocks(
        counts, counts.new_zeros(1, 1, 3, 3), BLOCK_SIZE=16, seq_lengths=(40, 40)
    )
    for block in (0, 2):
        mask.kv_indices.fill_(block)
        keys = slice(16 * block, 16 * block + 16)
        assert_same(flex_attention(q, k, v, block_mask=mask), plain(FP32, q, k[:, :, keys], v[:, :, keys])[0])


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_backward_under_a_block_mask_repeats_its_bits(deterministic, planned):
    inputs, mask = tensors(200, dtype=BF16, dim=64), blocks(causal, 200, size=64)
    first, second = (torch.autograd.grad(flex_attention(*inputs, None, mask).sum(), inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert planned[-1][0]["deterministic"]


def test_refusals_name_the_remedy():
    q, k, v = detached()
    refused = {
        "enable_gqa=True": (q, k[:, :1], v[:, :1]),
        r"\(batch, heads, length, dim\)": (q[0], k[0], v[0]),
        "made for lengths of": (q, k, v, None, blocks(causal, 48)),
        "one dtype": (q, k.half(), v),
        "None for B or H": (*(torch.cat([it, it]) for it in (q, k, v)), None, blocks(causal)),
    }
    for remedy, arguments in refused.items():
        with pytest.raises(InvalidInputError, match=remedy):
            flex_attention(*arguments)


# ---- Handing over, and the compiler


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x), staticmethod(lambda ctx, grad: -grad)


def without_gradient(s, b, h, i, j):
    with torch.no_grad():
        bias = s.tanh()
    return s + bias


INEXPRESSIBLE = {
    "score_mod uses `atan`": lambda s, b, h, i, j: torch.atan(s),
    "`detach`": lambda s, b, h, i, j: s + s.detach(),
    "`add` with these arguments": lambda s, b, h, i, j: torch.add(s, i, alpha=2),
    "aten.tanh": lambda s, b, h, i, j: torch.ops.aten.tanh(s),
    "custom autograd Function": lambda s, b, h, i, j: Reversed.apply(s),
    "`no_grad`": without_gradient,
    "`if`": lambda s, b, h, i, j: s if i > j else -s,
    "a cast to torch.uint8": lambda s, b, h, i, j: s + (i - j).to(torch.uint8),
    "8 or 16 bits": lambda s, b, h, i, j: s + (FLAGS[i % 4] - 1),
    "table of float64": lambda s, b, h, i, j: s + ROWS.double()[b, h, 0],
    "power of integers": lambda s, b, h, i, j: s + 2**h,
}


@pytest.mark.parametrize("reason", INEXPRESSIBLE)
def test_what_we_cannot_express_is_named(reason):
    with pytest.raises(UnsupportedError, match=reason):
        flex_attention(*detached(), INEXPRESSIBLE[reason])


def test_it_then_goes_to_pytorch_and_is_counted(lenient, compiler):
    score_mod = INEXPRESSIBLE["score_mod uses `atan`"]
    assert_current(score_mod, detached())
    assert (stats().served, stats().handed_over) == (0, {"score_mod uses `atan`": 1})


def test_a_compiled_caller_is_served(compiler):
    slopes, mask = normal(HEADS, dtype=FP32), blocks(causal)

    @torch.compile(backend="aot_eager")
    def layer(q, k, v, weight):
        return flex_attention(q * 2, k, v, lambda s, b, h, i, j: s + weight * slopes[h] * (j - i), mask) + 1

    q, k, v = tensors()
    for weight in (0.5, 0.25):
        got, want = layer(q, k, v, weight), layer.__wrapped__(q, k, v, weight)
        assert_same(got, want)
        assert_same(*(torch.autograd.grad(it.sum(), (q, k, v)) for it in (got, want)))
    assert stats().served == 4


def test_one_whole_graph_takes_pytorchs(lenient, compiler):
    arguments = (*detached(), weighted(0.1))
    assert_same(
        torch.compile(flex_attention, backend="eager", fullgraph=True)(*arguments), plain(FP32, *arguments)[0]
    )
    assert list(stats().handed_over) == ["the call is compiled with fullgraph=True"]


def test_autocast_and_checkpoints():
    q, k, v = tensors()
    with torch.autocast(DEVICE, BF16):
        assert flex_attention(q, k, v).dtype == BF16
    again = torch.utils.checkpoint.checkpoint(flex_attention, q, k, v, weighted(0.1), use_reentrant=False)
    assert_same(*(torch.autograd.grad(it.sum(), q) for it in (again, flex_attention(q, k, v, weighted(0.1)))))


@needs_gpu
def test_a_graph_replays_with_the_tables_new_contents():
    inputs, slopes, graph = detached(), normal(HEADS, dtype=FP32), torch.cuda.CUDAGraph()
    arguments = (lambda s, b, h, i, j: s + slopes[h] * (j - i), blocks(causal))
    flex_attention(*inputs, *arguments)
    with torch.cuda.graph(graph):
        out = flex_attention(*inputs, *arguments)
    slopes.neg_()
    graph.replay()
    assert_same(out, plain(FP32, *inputs, *arguments)[0])
