"""A call that repeats a recent one skips the checks. One that differs in anything must not."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from sdpa_tune import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _calls, _checks, attention
from sdpa_tune.torch import scaled_dot_product_attention as sdpa
from support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_same,
    check,
    check_training,
    embedded,
    inputs,
    normal,
    plain,
    small,
    stored_as,
)


class Subclass(Tensor):
    pass


@pytest.fixture(autouse=True)
def warm(isolated: None) -> None:
    check_training(*small(), call=sdpa)


def test_a_repeat_is_neither_checked_nor_looked_up(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delattr(_checks, "obstacle")
    monkeypatch.delattr(_calls, "planned")
    check_training(*small(), call=sdpa)


CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "strides": lambda it: stored_as(it, (0, 2, 1, 3)),
    "alignment": lambda it: embedded(it, it.stride(), 1),
    "negative view": torch._neg_view,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("changed", ["key", "gradient"])
def test_a_tensor_that_differs(change: str, changed: str) -> None:
    q, k, v = small()
    upstream = normal(*q.shape, dtype=FP32)
    if changed == "key":
        k = CHANGES[change](k.detach()).requires_grad_()
    else:
        upstream = CHANGES[change](upstream)
    for _ in range(2):
        check_training(q, k, v, call=sdpa, upstream=[upstream])


def test_a_tensor_in_two_places() -> None:
    q, k, _ = small()
    for _ in range(2):
        assert_same(sdpa(q, k, k), plain(FP32, q, k, k))


def test_a_tensor_in_another_place() -> None:
    q, k, v = small()
    lengths = torch.tensor([3, 5], device=DEVICE)
    attention(q, k, v, key_lengths=lengths)
    with pytest.raises(InvalidInputError, match="attn_mask"):
        attention(q, k, v, lengths)


def test_refusals_stand() -> None:
    q, k, v = small()
    listed: Any = k.tolist()
    with pytest.raises(InvalidInputError, match="key is a list"):
        sdpa(q, listed, v)
    with pytest.raises(UnsupportedError, match="Subclass"):
        sdpa(q, k.as_subclass(Subclass), v)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_seen() -> None:
    q, k, v = small()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, torch.ones_like(q))
        assert_same(
            *(forward_ad.unpack_dual(it).tangent for it in (sdpa(dual, k, v), plain(FP32, dual, k, v)))
        )


FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "nested": lambda it: torch.nested.nested_tensor(list(it)),
    "jagged": lambda it: torch.nested.nested_tensor(list(it), layout=torch.jagged),
    "sparse": Tensor.to_sparse,
    "compressed": Tensor.to_sparse_csr,
    "mkldnn": lambda it: it.cpu().to_mkldnn(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_a_tensor_with_no_sizes_or_strides_is_refused(form: str) -> None:
    q, k, v = small()
    with pytest.raises(UnsupportedError, match="a tensor is"):
        sdpa(q, FORMS[form](k.detach()), v)


def test_gradients_are_tracked_only_where_asked() -> None:
    for _ in range(2):
        with torch.no_grad():
            assert not sdpa(*small()).requires_grad
        q, k, v = (it.detach() for it in small())
        assert not sdpa(q, k, v).requires_grad
        assert sdpa(q, k, v.requires_grad_()).requires_grad


@pytest.mark.parametrize("kind", ["trained", "inference"])
def test_a_mask_that_autograd_must_treat_otherwise(kind: str) -> None:
    q, k, v = small()
    mask = normal(q.shape[-2], k.shape[-2], dtype=FP32)
    sdpa(q, k, v, mask).sum().backward()
    with torch.inference_mode(kind == "inference"):
        other = mask.clone().requires_grad_(kind == "trained")
    asked = [q, other] if kind == "trained" else [q]
    expected = torch.autograd.grad(plain(FP32, q, k, v, other if kind == "trained" else mask).sum(), asked)
    for _ in range(2):
        for got, want in zip(torch.autograd.grad(sdpa(q, k, v, other).sum(), asked), expected, strict=True):
            assert_same(got, want)


def test_autocast_follows_its_dtype() -> None:
    for dtype in (BF16, torch.float16):
        with torch.autocast(DEVICE, dtype):
            assert sdpa(*small(BF16)).dtype == dtype


def test_modes_and_tracers_see_a_repeat() -> None:
    out = sdpa(*small())
    upstream = torch.ones_like(out)
    with FlopCounterMode(display=False) as counter:
        out.backward(upstream)
    assert counter.get_total_flops() > 0
    for early in (False, True):
        assert (
            "sdpa_tune.attention" in make_fx(lambda q, k, v: sdpa(q, k, v), pre_dispatch=early)(*small()).code
        )


def test_a_change_in_place_is_an_error() -> None:
    out = sdpa(*small())
    with pytest.raises(RuntimeError, match="inplace"):
        out.mul_(2).sum().backward()


def test_no_tensor_is_kept_alive() -> None:
    gc.disable()
    try:
        q, k, v = small(len_q=10)
        out = sdpa(q, k, v)
        out.backward(torch.ones_like(out), retain_graph=True)
        references = [weakref.ref(it) for it in (q, k, v, out)]
        del q, k, v, out
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("change", ["scale", "causal", "strides", "alignment", "dtype", "mask dtype"])
def test_calls_that_differ_in_one_thing(change: str) -> None:
    q, k, v = inputs("long")
    keep = torch.rand(q.shape[-2], k.shape[-2], device=DEVICE) < 0.5
    first: list[Any] = [q, k, v, keep if change == "mask dtype" else None]
    others: dict[str, list[Any]] = {
        "strides": [q, stored_as(k, (0, 2, 1, 3)), v],
        "alignment": [q, embedded(k, k.stride(), 1), v],
        "dtype": [tensor.to(FP16) for tensor in (q, k, v)],
        "mask dtype": [q, k, v, keep.to(BF16)],
    }
    before = check(*first)
    check(*others.get(change, first), scale=0.3 if change == "scale" else None, is_causal=change == "causal")
    assert torch.equal(check(*first), before)


def test_a_growing_cache_keeps_few_plans(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_calls, "MAX_CALLS", 8)
    q, k, v = inputs("decode")
    for length in [1, 2, 17, *range(2000, 2020)]:
        check(q, k[:, :, :length], v[:, :, :length])
    assert len(_calls._planned) <= 8


def test_dropout_leaves_no_trace_in_the_calls_around_it() -> None:
    tensors = small()
    before, dropped, after = (sdpa(*tensors, dropout_p=rate) for rate in (0.0, 0.5, 0.0))
    assert torch.equal(before, after)
    assert not torch.allclose(before, dropped)
