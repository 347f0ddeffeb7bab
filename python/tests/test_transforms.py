"""Autocast, `torch.func`, `torch.compile` and dispatch modes."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sdpa_tune import InvalidInputError
from sdpa_tune.torch import attention, kernel_family, prepare_mask, scaled_dot_product_attention, stats
from sdpa_tune.torch._operands import BackwardInputs, Inputs
from sdpa_tune.torch._options import Options
from support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_same,
    check_training,
    inputs,
    normal,
    plain,
    small,
    stored_as,
)

pytestmark = pytest.mark.usefixtures("compiler")
reference = partial(plain, FP32)
BOTH: dict[str, Any] = {"return_lse": True, "return_weights": "averaged"}


def test_the_signature_is_pytorchs() -> None:
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(scaled_dot_product_attention).parameters.values()
    for one, other in zip(ours, theirs, strict=True):
        default = other.default_value if other.has_default_value() else one.empty
        assert (one.name, one.default, one.kind == one.KEYWORD_ONLY) == (
            other.name,
            default,
            other.kwarg_only,
        )


def test_a_plain_call_pays_for_no_operator() -> None:
    def operators() -> set[str]:
        with torch.autograd.profiler.profile() as profile:
            scaled_dot_product_attention(*small()).sum().backward()
        return {event.name for event in profile.function_events if event.name.startswith("sdpa_tune::")}

    assert not operators()
    with FlopCounterMode(display=False):
        assert operators() == {"sdpa_tune::attention", "sdpa_tune::attention_backward"}


def test_autocast_casts_before_it_validates() -> None:
    q, k, v = inputs("short")
    mixed = (q.float().requires_grad_(), k, v.to(FP16))
    with pytest.raises(InvalidInputError, match="cast them to one dtype"):
        scaled_dot_product_attention(*mixed)
    mask = normal(q.shape[-2], k.shape[-2])
    with torch.autocast(DEVICE, BF16):
        out = scaled_dot_product_attention(*mixed, prepare_mask(mask.to(FP16)))
    assert torch.equal(out, scaled_dot_product_attention(q, k, v.to(FP16).to(BF16), mask.to(FP16).to(BF16)))
    assert torch.autograd.grad(out, mixed[0], out.detach())[0].dtype == FP32


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("bias", "corner"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_a_causal_bias_selects_its_corner(bias: Callable[..., Tensor], corner: str, compiled: bool) -> None:
    mask = bias(9, 14)

    def call(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        return scaled_dot_product_attention(q, k, v, mask)

    chosen = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    check_training(*small(), call=chosen, is_causal=True, causal_corner=corner)
    with pytest.raises(InvalidInputError, match="only one of them"):
        scaled_dot_product_attention(*small(), mask, is_causal=True)


def loss_of(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *tensors: sum(it.square().sum() for it in call(*tensors, **BOTH))


def test_func_grad() -> None:
    tensors = (*small(), normal(9, 14, dtype=FP32))
    assert_same(*(grad(loss_of(it), (0, 1, 2, 3))(*tensors) for it in (attention, reference)))


def test_a_mask_that_was_cached_under_func_grad() -> None:
    tensors, cache = small(), []

    def loss(q: Tensor) -> Tensor:
        cache.append(torch.ones(9, 14, device=DEVICE).tril().log())
        return q.sum()

    grad(loss)(tensors[0])
    check_training(*tensors, cache[0])
    assert_same(attention(*tensors, prepare_mask(cache[0])), reference(*tensors, is_causal=True))


def test_compiled_autograd_after_an_eager_call() -> None:
    tensors = small()
    loss = attention(*tensors).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_same([it.grad for it in tensors], torch.autograd.grad(reference(*tensors).square().sum(), tensors))


@pytest.mark.parametrize(
    "dims", [(0, 0, 0, 0), (1, None, None, None), (None, 2, 0, None), (None, None, None, 1)], ids=str
)
@pytest.mark.parametrize("leading", [(3,), (2, 3)], ids=str)
def test_vmap(dims: tuple[int | None, ...], leading: tuple[int, ...]) -> None:
    shapes = [(*leading, 9, 16), (*leading, 14, 16), (*leading, 14, 16), (9, 14)]
    tensors = [
        normal(*shape, dtype=FP32) if dim is None else normal(4, *shape, dtype=FP32).movedim(0, dim)
        for shape, dim in zip(shapes, dims, strict=True)
    ]
    assert_same(*(vmap(partial(it, **BOTH), dims)(*tensors) for it in (attention, reference)))
    assert stats().served == 1
    assert_same(*(vmap(grad(loss_of(it), (0, 1, 2, 3)), dims)(*tensors) for it in (attention, reference)))
    summed = [lambda *given, it=it: vmap(loss_of(it), dims)(*given).sum() for it in (attention, reference)]
    assert_same(*(grad(it, (0, 1, 2, 3))(*tensors) for it in summed))


def test_vmap_over_key_lengths_alone() -> None:
    tensors, lengths = small(), torch.tensor([[14, 5], [1, 9], [0, 3]], device=DEVICE)
    assert_same(
        *(vmap(lambda n, it=it: it(*tensors, key_lengths=n))(lengths) for it in (attention, reference))
    )


def test_jacobians() -> None:
    q, k, v = (it[0, 0, :3] for it in small())
    expected = jacrev(reference)(q, k, v)
    assert_same(jacrev(attention)(q, k, v), expected)
    assert_same(torch.autograd.functional.jacobian(lambda q: attention(q, k, v), q, vectorize=True), expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_vmap(randomness: str) -> None:
    q, k, v = small()

    def loss(q: Tensor) -> tuple[Tensor, Tensor]:
        out, weights = attention(q, k, v, dropout_p=0.5, return_weights="per_head")
        return out.square().sum(), weights != 0

    samples = q.detach().expand(2, *q.shape)
    grads, kept = vmap(grad(loss, has_aux=True), randomness=randomness)(samples)
    assert torch.equal(kept[0], kept[1]) == (randomness == "same")
    assert_same(grads, grad(lambda q: reference(q, k, v, gains=2 * kept).square().sum())(samples))


def test_one_graph_serves_every_size() -> None:
    def layer(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **_: Any) -> Tensor:
        return scaled_dot_product_attention(q, k, v, mask, scale=q.shape[-1] ** -0.5, enable_gqa=True)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for batch, len_q, len_k in [(5, 9, 14), (3, 20, 7), (7, 11, 33)]:
        shapes = [(len_q, 4), (len_k, 2), (len_k, 2)]
        tensors = [normal(batch, *shape, 16, dtype=FP32).transpose(1, 2).requires_grad_() for shape in shapes]
        check_training(
            *tensors, normal(len_q, len_k, dtype=FP32).requires_grad_(), call=compiled, enable_gqa=True
        )
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


def test_inductor_compiles_all_that_attention_adds() -> None:
    lengths = torch.tensor([14, 5], device=DEVICE)
    tensors = [stored_as(it.detach(), (0, 2, 1, 3)).requires_grad_() for it in small()]
    compiled = torch.compile(attention, fullgraph=True, dynamic=True)
    check_training(*tensors, call=compiled, window=(9, 1), key_lengths=lengths, softcap=2.0, **BOTH)


def test_compiled_dropout_repeats_under_checkpointing() -> None:
    call = partial(attention, dropout_p=0.5, return_weights="per_head")
    compiled = torch.compile(
        lambda *it: checkpoint(call, *it, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    tensors = small()
    out, weights = compiled(*tensors)
    expected = reference(*tensors, gains=2 * (weights != 0))
    assert_same(*(torch.autograd.grad(it.square().sum(), tensors) for it in (out, expected)))
    assert not torch.equal(compiled(*tensors)[0], out)


@pytest.mark.parametrize("inside", [False, True])
def test_compiled_code_takes_a_prepared_mask(inside: bool) -> None:
    mask = torch.rand(9, 14, device=DEVICE) < 0.7
    prepared = prepare_mask(mask)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return attention(q, k, v, prepare_mask(mask) if inside else prepared)

    check_training(*small(), mask, call=call)


def test_compiled_code_follows_the_forced_family(planned: list[Any]) -> None:
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    tensors = small()
    compiled(*tensors)
    with kernel_family("portable"):
        compiled(*tensors)
    assert [family for _, family in planned] == [None, "portable"]


@pytest.mark.usefixtures("lenient")
def test_compiled_code_hands_over_in_one_graph() -> None:
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(scaled_dot_product_attention, backend=counter, fullgraph=True)
    q, k, v = (it.double() for it in small())
    for _ in range(3):
        assert_same(compiled(q, k, v), reference(q, k, v))
    assert (counter.frame_count, stats().handed_over) == (1, {"a tensor is float64": 1})


def test_flops_are_counted_as_pytorch_counts_its_own() -> None:
    tensors = small()
    counts = []
    for call in (scaled_dot_product_attention, F.scaled_dot_product_attention):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as forward:
            out = call(*tensors)
        with FlopCounterMode(display=False) as backward:
            out.sum().backward()
        counts.append((forward.get_total_flops(), backward.get_total_flops()))
    # A fused backward pass makes the scores again: five products to the math back end's four.
    assert (
        counts[0]
        == (counts[1][0], counts[1][1] * 5 // 4)
        == (2 * 2 * 3 * 9 * 14 * 32, 2 * 2 * 3 * 9 * 14 * 80)
    )


@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(everything: bool) -> None:
    q, k, v = small()
    options, mask, seed = Options(), None, None
    if everything:
        options = Options(dropout=0.5, lse=True, weights="averaged")
        k, mask = normal(3, 14, 16, dtype=FP32).requires_grad_(), normal(9, 14, dtype=FP32).requires_grad_()
        seed = torch.tensor([1, 2], device=DEVICE)
    given = Inputs(q, k, v, mask, seed=seed)
    torch.library.opcheck(torch.ops.sdpa_tune.attention.default, (*given, *options))
    detached = {name: it.detach() for name, it in given._asdict().items() if it is not None}
    out, *more, row_stats = torch.ops.sdpa_tune.attention(*Inputs(**detached), *options)
    grads = dict(
        zip(["out_grad", "lse_grad", "weights_grad"], map(torch.randn_like, [out, *more]), strict=False)
    )
    upstream = BackwardInputs(out=out, stats=row_stats, **grads, **detached)
    wanted = [0, 1, 2, 3] if everything else [0, 1, 2]
    torch.library.opcheck(torch.ops.sdpa_tune.attention_backward.default, (*upstream, wanted, *options))


def test_opcheck_of_what_saves_a_mask() -> None:
    bias = normal(2, 1, 1, 70, dtype=FP32).requires_grad_().expand(2, 3, 9, 70)
    torch.library.opcheck(torch.ops.sdpa_tune.snapshot.default, (bias,))
    # The scan leaves the padding of a summary unwritten, so two results cannot be compared.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.sdpa_tune.scan_boolean_mask.default, (bias > 0,), test_utils=checks)
