"""Second derivatives and forward mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from sdpa_tune.torch import _tracing, attention, patch, prepare_mask
from support import BF16, DEVICE, FP32, as_tuple, assert_same, normal, plain, small, stored_as

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")
reference = partial(plain, FP32)
BOTH: dict[str, Any] = {"return_lse": True, "return_weights": "averaged"}


def leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [normal(*shape, dtype=FP32).requires_grad_() for shape in shapes]


def with_empty_row(mask: Tensor, hidden: float) -> Tensor:
    mask[4] = hidden
    return mask


def booleans(keys: int) -> Tensor:
    return with_empty_row(torch.rand(9, keys, device=DEVICE) < 0.6, False)


# The tensors and the options.
CASES: dict[str, Callable[[], tuple[Any, dict[str, Any]]]] = {
    "plain": lambda: (small(), {}),
    "boolean": lambda: ([*small(), booleans(14)], {}),
    "scanned": lambda: ([*small(len_k=1100), booleans(1100)], {}),
    "bias": lambda: ([*small(), with_empty_row(normal(9, 14, dtype=FP32), -torch.inf).requires_grad_()], {}),
    "grouped": lambda: (leaves((2, 6, 9, 16), (2, 2, 14, 16), (2, 3, 14, 16)), {"enable_gqa": True}),
    "broadcast": lambda: (leaves((9, 16), (3, 14, 16), (2, 1, 14, 16), (3, 1, 14)), {}),
    "matrices": lambda: (leaves((9, 16), (14, 16), (14, 16)), {"return_weights": "per_head"}),
    "window": lambda: (small(), {"window": (3, 1)}),
    "open window": lambda: (small(), {"window": (3, None), "causal_corner": "bottom_right"}),
    "chunks": lambda: (small(), {"chunk": 4, "causal_corner": "bottom_right"}),
    "alibi": lambda: (
        small(),
        {"alibi_slopes": torch.tensor([0.5, 0.2, 0.0], device=DEVICE), "softcap": 1.5},
    ),
    "cache": lambda: (
        small(),
        {
            "is_causal": True,
            "causal_corner": "bottom_right",
            "key_lengths": torch.tensor([14, 5], device=DEVICE),
        },
    ),
    "softcap": lambda: (small(), {"softcap": 1.5, "scale": 0.7}),
    "lse and weights": lambda: (small(), BOTH),
}
every_case = pytest.mark.parametrize("case", CASES)


def loss_of(results: Any) -> Tensor:
    return sum(it.sin().sum() for it in as_tuple(results))  # type: ignore[return-value]


def penalty_gradients(call: Callable[..., Any], tensors: Any, order: int = 2) -> tuple[Tensor, ...]:
    wanted, loss = [it for it in tensors if it.requires_grad], loss_of(call(*tensors))
    for _ in range(order - 1):
        loss = loss_of(torch.autograd.grad(loss, wanted, create_graph=True))
    return torch.autograd.grad(loss, wanted)


def directions(tensors: Any) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], list[Tensor]]:
    """The floating-point tensors, a tangent for each, and the rest."""
    floats = tuple(it.detach() for it in tensors if it.is_floating_point())
    return floats, tuple(normal(*it.shape, dtype=it.dtype) for it in floats), list(tensors[len(floats) :])


@every_case
def test_a_second_derivative(case: str) -> None:
    tensors, options = CASES[case]()
    assert_same(*(penalty_gradients(partial(it, **options), tensors) for it in (attention, reference)))


@every_case
def test_forward_mode(case: str) -> None:
    tensors, options = CASES[case]()
    primals, tangents, rest = directions(tensors)
    calls = [lambda *given, it=it: it(*given, *rest, **options) for it in (attention, reference)]
    assert_same(*(jvp(it, primals, tangents) for it in calls))
    every = tuple(range(len(primals)))
    gradients = [grad(lambda *given, it=it: loss_of(it(*given)), every) for it in calls]
    assert_same(*(jvp(it, primals, tangents) for it in gradients))


def test_a_third_derivative() -> None:
    tensors = [(it.detach() / 2).requires_grad_() for it in small()]
    assert_same(*(penalty_gradients(it, tensors, order=3) for it in (attention, reference)))


def test_one_tensor_in_every_place() -> None:
    tensors = [(small()[0].detach() / 2).requires_grad_()]
    assert_same(*(penalty_gradients(lambda x, it=it: it(x, x, x), tensors) for it in (attention, reference)))


@pytest.mark.parametrize("batches", [(2, 3), (2, 1, 3)], ids=str)
def test_dropout_drops_the_same_weights(batches: tuple[int, ...]) -> None:
    def ours(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        torch.manual_seed(1)
        return attention(q, k, v, dropout_p=0.25, **options)

    tensors: Any = leaves(*((*batches, length, 16) for length in (9, 14, 14)))
    theirs = partial(reference, gains=(ours(*tensors, return_weights="per_head")[1] != 0) / 0.75)
    assert_same(*(penalty_gradients(it, tensors) for it in (ours, theirs)))
    primals, tangents, _ = directions(tensors)
    assert_same(*(jvp(it, primals, tangents) for it in (ours, theirs)))


def test_keys_past_their_length_may_be_nan() -> None:
    q, k, v = small()
    options = {"key_lengths": torch.tensor([14, 5], device=DEVICE)}
    spoiled = [it.detach().clone() for it in (k, v)]
    for it in spoiled:
        it[1, :, 5:] = torch.nan
    ours = penalty_gradients(partial(attention, **options), [q, *(it.requires_grad_() for it in spoiled)])
    assert_same(ours, penalty_gradients(partial(reference, **options), [q, k, v]))


def test_no_keys() -> None:
    tensors = small(len_k=0)
    primals, tangents, _ = directions(tensors)
    (out, lse), dots = jvp(partial(attention, return_lse=True), primals, tangents)[:2]
    assert lse.isneginf().all()
    assert not any(it.any() for it in (out, *dots, *penalty_gradients(attention, tensors)))


TRANSFORMS: dict[str, Callable[..., Any]] = {
    "hessian": lambda loss, x: hessian(loss)(x),
    "reverse twice": lambda loss, x: jacrev(jacrev(loss))(x),
    "forward twice": lambda loss, x: jacfwd(jacfwd(loss))(x),
    "reverse of forward": lambda loss, x: jacrev(jacfwd(loss))(x),
    "for each sample": lambda loss, x: vmap(grad(lambda x: grad(loss)(x).square().sum()))(
        torch.stack([x, -x])
    ),
    "vectorized": lambda loss, x: torch.autograd.functional.hessian(loss, x, vectorize=True),
    "by a double backward": lambda loss, x: torch.autograd.functional.jvp(loss, x, x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("patched", [False, True])
def test_transforms(transform: str, patched: bool) -> None:
    q, _, v = (it.detach()[0, :1, :3] for it in small())
    mask = torch.ones(3, 3, dtype=torch.bool, device=DEVICE).tril()
    expected = TRANSFORMS[transform](lambda x: loss_of(reference(x, x.cos(), v, mask)), q)
    call: Any = F.scaled_dot_product_attention if patched else attention
    with patch():
        assert_same(TRANSFORMS[transform](lambda x: loss_of(call(x, x.cos(), v, mask)), q), expected)


@pytest.mark.usefixtures("compiler")
def test_compiled_forward_mode() -> None:
    primals, tangents, _ = directions(small())
    compiled = torch.compile(lambda: jvp(attention, primals, tangents), backend="aot_eager", fullgraph=True)
    assert_same(compiled(), jvp(reference, primals, tangents))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("call", [attention, F.scaled_dot_product_attention], ids=["ours", "patched"])
def test_a_compiled_graph_that_enters_forward_mode(call, monkeypatch):
    def tangent(call):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(call(forward_ad.make_dual(q, q.cos()), k, v)).tangent

    monkeypatch.setattr(_tracing, "has_traced_forward_mode", False)
    q, k, v = (it.detach() for it in small())
    with patch():
        # The graph's call then looks like a recent one.
        call(q, k, v)
        found = torch.compile(lambda: tangent(call), backend="eager", fullgraph=True)()
    assert_same(found, tangent(reference))


def test_dual_tensors() -> None:
    def tangents(call: Callable[..., Tensor], prepare: Callable[[Tensor], Any]) -> list[Any]:
        with forward_ad.dual_level():
            out = call(q, k, v, prepare(forward_ad.make_dual(bias, bias.cos())))
            upstream = forward_ad.make_dual(q.detach(), q.detach().cos())
            (q_grad,) = torch.autograd.grad(call(q, k, v), q, upstream)
            return [tuple(forward_ad.unpack_dual(it)) for it in (out, q_grad)]

    (q, k, v), bias = small(), normal(9, 14, dtype=FP32)
    assert_same(tangents(attention, prepare_mask), tangents(reference, lambda it: it))


def test_forward_mode_keeps_the_dtype_and_the_layout() -> None:
    primals = tuple(stored_as(it.detach(), (0, 2, 1, 3)) for it in small(BF16))
    with torch.autocast(DEVICE, BF16):
        out, tangent = jvp(attention, primals, primals)[:2]
    assert (out.dtype, tangent.dtype, out.stride()) == (BF16, BF16, primals[0].stride())
    floats = tuple(it.float() for it in primals)
    torch.testing.assert_close(tangent.float(), jvp(reference, floats, floats)[1], rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("need_weights", [True, False])
def test_a_gradient_penalty_through_a_module(need_weights: bool) -> None:
    def gradients() -> Any:
        (slope,) = torch.autograd.grad(
            heads(x, x, x, need_weights=need_weights)[0].sum(), x, create_graph=True
        )
        return torch.autograd.grad((slope.norm(dim=-1) - 1).square().sum(), (x, heads.in_proj_weight))

    heads, (x,) = nn.MultiheadAttention(32, 2, device=DEVICE), leaves((9, 2, 32))
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients()
    with patch():
        assert_same(gradients(), expected)


def test_a_first_derivative_stays_on_the_kernels(launched: list[Any]) -> None:
    tensors = small()
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        grads = torch.autograd.grad(attention(*tensors).sum(), tensors, create_graph=True)
        grad(lambda *given: attention(*given).sum())(*tensors)
    assert len(launched) == 4
    assert "aten::softmax" not in {event.name for event in profiled.events()}
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        loss_of(grads).backward()
    assert "aten::softmax" in {event.name for event in profiled.events()}
