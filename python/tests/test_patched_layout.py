"""Under the patch the output lies in memory as PyTorch's would, so that every `view` of it still works."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from sdpa_tune.torch import _calls, patch, scaled_dot_product_attention, stats
from support import (
    BF16,
    DEVICE,
    FP32,
    assert_same,
    check_training,
    needs_gpu,
    normal,
    plain,
    small,
    stored_as,
)

ORDERS = [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)]
every_order = pytest.mark.parametrize("order", ORDERS, ids=str)


def order_of(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])


def check_layout(call: Callable[..., Tensor], *tensors: Any) -> None:
    expected = call(*tensors)
    with patch(always=True):
        for _ in range(2):
            out = call(*tensors)
            assert order_of(out) == order_of(expected)
            torch.testing.assert_close(out, expected, rtol=0, atol=0.05 if out.dtype == BF16 else 1e-4)
    assert stats(reset=True).served == 2


@every_order
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_the_layout_follows_the_enabled_back_ends(order: tuple[int, ...], dtype: torch.dtype) -> None:
    tensors = [stored_as(it.detach(), order) for it in small(dtype)]
    efficient, flash, math = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH
    for back_ends in (None, [math], [efficient, math], [flash, math], [math, flash], None):
        with sdpa_kernel(back_ends, set_priority=True) if back_ends else nullcontext():
            check_layout(F.scaled_dot_product_attention, *tensors)


@pytest.mark.parametrize("leading", [(), (3,), (2, 4, 3)], ids=str)
def test_other_ranks(leading: tuple[int, ...]) -> None:
    tensors = [normal(length, *leading, 16, dtype=FP32).movedim(0, -2) for length in (9, 14, 14)]
    check_layout(F.scaled_dot_product_attention, *tensors)


def test_keys_that_only_the_math_back_end_takes() -> None:
    q, k, v = (stored_as(it.detach(), (0, 2, 1, 3)) for it in small())
    check_layout(F.scaled_dot_product_attention, q, k[:1], v[:1])


@needs_gpu
@every_order
def test_a_head_dim_that_flash_attention_pads(order: tuple[int, ...]) -> None:
    tensors = [stored_as(it.detach()[..., :12], order) for it in small(BF16)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        check_layout(F.scaled_dot_product_attention, *tensors)


@needs_gpu
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_a_causal_bias(dtype: torch.dtype) -> None:
    check_layout(F.scaled_dot_product_attention, *small(dtype), causal_lower_right(9, 14))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_view_of_the_output_of_a_contiguous_fp32_query(
    compiled: bool, monkeypatch: pytest.MonkeyPatch, launched: list[Any]
) -> None:
    def layer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).view(2, 9, -1)

    def call(*tensors: Tensor) -> Tensor:
        out = chosen(*tensors)
        # The kernels wrote it.
        assert launched[-1]["out"] == out.data_ptr()
        return out.view(2, 9, 3, 16).transpose(1, 2)

    if DEVICE == "cpu":
        # What PyTorch chooses on a GPU.
        efficient = SDPBackend.EFFICIENT_ATTENTION
        monkeypatch.setattr("sdpa_tune.torch._internals.choose_back_end", lambda *_, **__: efficient)
    chosen = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else layer
    with patch():
        check_training(*small(), call=call)
        assert scaled_dot_product_attention(*small()).is_contiguous()


@pytest.mark.usefixtures("compiler")
def test_compiled_code_has_the_layout_too() -> None:
    def layer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k[:1], v[:1]).view(6, 9, 16)

    q, k, v = (stored_as(it.detach(), (0, 2, 1, 3)) for it in small())
    with patch():
        assert_same(torch.compile(layer, fullgraph=True)(q, k, v), plain(FP32, q, k[:1], v[:1]).flatten(0, 1))


@pytest.mark.usefixtures("compiler")
def test_a_compiled_causal_bias() -> None:
    tensors, bias = small(), causal_lower_right(9, 14)
    compiled = torch.compile(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, bias), backend="aot_eager", fullgraph=True
    )
    with patch():
        out, eager = compiled(*tensors), F.scaled_dot_product_attention(*tensors, bias)
    assert (out.stride(), stats().served) == (eager.stride(), 2)
    assert_same(out, plain(FP32, *tensors, is_causal=True, causal_corner="bottom_right"))


def test_a_repeat_does_not_ask_pytorch_again(monkeypatch: pytest.MonkeyPatch) -> None:
    with patch():
        check_training(*small(), call=F.scaled_dot_product_attention)
        monkeypatch.delattr("sdpa_tune.torch._internals.choose_back_end")
        monkeypatch.delattr(_calls, "planned")
        check_training(*small(), call=F.scaled_dot_product_attention)


def test_a_call_that_pytorch_has_no_kernel_for_is_served_quietly(recwarn: pytest.WarningsRecorder) -> None:
    q, k, v = small()
    with patch(always=True), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert_same(F.scaled_dot_product_attention(q, k[:1], v[:1]), plain(FP32, q, k[:1], v[:1]))
    assert not recwarn.list
