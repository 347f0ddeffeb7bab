"""`prepare_mask`."""

import copy
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from sdpa_tune import InvalidInputError
from sdpa_tune.torch import PreparedMask, prepare_mask, scaled_dot_product_attention
from support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    REGIMES,
    assert_right,
    assert_same,
    check,
    check_training,
    embedded,
    inputs,
    needs_gpu,
    normal,
    plain,
    small,
)

LENGTH = REGIMES["long"][3]


def banded(*shape: int, kind: torch.dtype = torch.bool) -> Tensor:
    """Each matrix shows a stretch of keys of its own, with holes in the last part."""
    start = torch.rand(*shape[:-2], *[1] * len(shape[-2:]), device=DEVICE) * 0.6
    place = torch.linspace(0, 1, shape[-1], device=DEVICE) - start
    keep = (place > 0) & (place < 0.4) & ((place < 0.3) | (torch.rand(shape, device=DEVICE) < 0.5))
    return keep if kind == torch.bool else torch.zeros_like(keep, dtype=kind).masked_fill(~keep, -torch.inf)


def check_prepared(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, prepared: PreparedMask | None = None, **options: Any
) -> None:
    prepared = prepared or prepare_mask(mask)
    assert torch.equal(prepared.mask, mask)
    expected = check(q, k, v, prepared.mask, **options)
    assert torch.equal(scaled_dot_product_attention(q, k, v, prepared, **options), expected)


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("kind", [torch.bool, BF16, FP32], ids=str)
@pytest.mark.parametrize("broadcast", ["", "b", "h", "hq", "bk"])
def test_the_same_bits_as_the_tensor(regime: str, kind: torch.dtype, broadcast: str) -> None:
    shape = [1 if axis in broadcast else size for axis, size in zip("bhqk", REGIMES[regime], strict=True)]
    q, k, v = inputs(regime)
    check_prepared(q, k, v, banded(*shape, kind=kind))


VIEWS: dict[str, Callable[[], Tensor]] = {
    "scalar": lambda: torch.tensor(True, device=DEVICE),
    "keys": lambda: banded(LENGTH),
    "expanded": lambda: banded(2, 1, 1, LENGTH).expand(2, 8, LENGTH, LENGTH),
    "expanded keys": lambda: banded(LENGTH)[:, None].expand(LENGTH, LENGTH),
    "odd": lambda: embedded(banded(LENGTH, LENGTH, kind=BF16), (LENGTH + 1, 1), 3),
    "transposed": lambda: banded(LENGTH, LENGTH).mT,
    "heads first": lambda: banded(8, 2, 1, LENGTH).transpose(0, 1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_view(view: str) -> None:
    q, k, v = inputs("long")
    check_prepared(q, k, v, VIEWS[view]())


@pytest.mark.parametrize(("len_q", "len_k"), [(0, 5), (5, 0)])
def test_an_empty_mask(len_q: int, len_k: int) -> None:
    q, k, mask = normal(2, len_q, 64), normal(2, len_k, 64), normal(len_q, len_k)
    assert torch.equal(scaled_dot_product_attention(q, k, k, prepare_mask(mask)), torch.zeros_like(q))


@pytest.mark.parametrize("batches", [(2, 3), (3, 2)])
@pytest.mark.parametrize("broadcast", ["", "a", "b", "h"])
def test_outer_axes(batches: tuple[int, int], broadcast: str) -> None:
    # No strides join the batch axes of these keys and values, nor those of a cropped mask.
    a, b = batches
    q, k, v = normal(a, b, 2, 3, 64), normal(a, 1, 2, LENGTH, 64), normal(1, b, 2, LENGTH, 64)
    shape = [1 if axis in broadcast else size for axis, size in zip("abh", (a, b, 2), strict=True)]
    cropped = banded(*(size + 1 for size in shape), 3, LENGTH)[1:, 1:, 1:]
    for mask in (cropped, cropped.contiguous()):
        check_prepared(q, k, v, mask)


def test_one_mask_serves_unlike_calls() -> None:
    prepared = prepare_mask(mask := banded(2, 1, 1, LENGTH))
    q, k, v = inputs("long")
    check_prepared(q, k, v, mask, prepared, is_causal=True)
    check_prepared(q[:, :, :1], k[:, :2], v[:, :2], mask, prepared, enable_gqa=True)
    q, k, v = inputs("long", FP16, dim=128)
    check_prepared(q, k, v, mask, prepared)
    with pytest.raises(InvalidInputError, match="does not broadcast"):
        scaled_dot_product_attention(q, k[:, :, 1:], v[:, :, 1:], prepared)


@needs_gpu
def test_a_call_does_not_scan_again() -> None:
    # So many keys that dispatch picks a config that scans.
    q, k, v, mask = normal(8, 256, 64), normal(8, 1 << 16, 64), normal(8, 1 << 16, 64), banded(256, 1 << 16)
    expected, prepared = scaled_dot_product_attention(q, k, v, mask), prepare_mask(mask)
    prepared._mask.logical_not_()
    assert torch.equal(scaled_dot_product_attention(q, k, v, prepared), expected)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("trained", [False, True])
def test_a_copy_serves_too(copier: Callable[[Any], PreparedMask], trained: bool) -> None:
    q, k, v = inputs("long")
    mask = banded(LENGTH, LENGTH, kind=BF16).requires_grad_(trained)
    with torch.no_grad():
        expected = check(q, k, v, mask)
    copied = copier(prepare_mask(mask))
    with torch.no_grad():
        assert torch.equal(scaled_dot_product_attention(q, k, v, copied), expected)


@needs_gpu
def test_a_replay_prepares_the_new_mask() -> None:
    q, k, v = inputs("long")
    mask = banded(2, 1, LENGTH, LENGTH)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scaled_dot_product_attention(q, k, v, prepare_mask(mask))
    for _ in range(2):
        mask.copy_(banded(*mask.shape))
        graph.replay()
        assert_right(out, q, k, v, mask)


@needs_gpu
def test_a_side_stream_outlives_the_prepared_mask() -> None:
    q, k, v = inputs("long")
    mask = banded(LENGTH, LENGTH)
    prepared, side = prepare_mask(mask), torch.cuda.Stream()
    assert prepared._summary is not None
    sizes = [prepared._summary.numel(), mask.numel()]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # Loads the kernels and fills this stream's pool, either of which could wait.
        scaled_dot_product_attention(q, k, v, prepared)
        torch.cuda._sleep(2_000_000_000)
        out = scaled_dot_product_attention(q, k, v, prepared)
    del prepared
    # These would take over the memory that was just freed.
    others = [mask.new_zeros(size) for size in sizes for _ in range(8)]
    side.synchronize()
    del others
    assert_right(out, q, k, v, mask)


CHANGES: dict[str, Callable[[Tensor], object]] = {
    "itself": lambda mask: mask.logical_not_(),
    "its data": lambda mask: mask.data.logical_not_(),
    "a view": lambda mask: mask[0].fill_(False),
    "its strides": lambda mask: mask.t_(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_later_change_is_not_seen(change: str, mode: Callable[[], Any]) -> None:
    q, k, v = inputs("long")
    with mode():
        mask = banded(LENGTH, LENGTH)
        before, prepared = mask.clone(), prepare_mask(mask)
        for tensor in (mask, prepared.mask):
            CHANGES[change](tensor)
            check_prepared(q, k, v, before, prepared)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("inside", [False, True])
def test_compiled_code_sees_no_later_change(inside: bool) -> None:
    (q, k, v), mask = (it.detach() for it in small()), banded(9, 14)
    expected, outside = plain(FP32, q, k, v, mask), prepare_mask(mask)

    @torch.compile(fullgraph=True)
    def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        prepared = prepare_mask(mask) if inside else outside
        mask.logical_not_()
        return scaled_dot_product_attention(q, k, v, prepared)

    assert_same(call(q, k, v, mask), expected)


@needs_gpu
def test_a_replay_sees_no_later_change() -> None:
    q, k, v = inputs("short")
    mask = banded(q.shape[-2], k.shape[-2])
    prepared, expected = prepare_mask(mask), check(q, k, v, mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scaled_dot_product_attention(q, k, v, prepared)
    mask.logical_not_()
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("trained", [False, True])
def test_broadcast_axes_take_no_memory(trained: bool) -> None:
    mask = normal(2, 1, 1, 14, dtype=FP32).expand(2, 3, 9, 14).requires_grad_(trained)
    prepared = prepare_mask(mask)
    assert [it.untyped_storage().nbytes() for it in (prepared._mask, prepared.mask)] == [2 * 14 * 4] * 2


def test_cropped_rows_stay_aligned() -> None:
    assert prepare_mask(normal(9, 64)[:, :13]).mask.stride() == (16, 1)


def test_a_mask_from_inference_mode_serves_in_training() -> None:
    with torch.inference_mode():
        prepared = prepare_mask(mask := banded(9, 14))
    check_training(*small(), mask, call=lambda q, k, v, _: scaled_dot_product_attention(q, k, v, prepared))


def with_prepared(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, prepare_mask(mask))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rows", [9, 1])
def test_gradients_reach_a_prepared_bias(rows: int, compiled: bool) -> None:
    call = torch.compile(with_prepared, backend="aot_eager", fullgraph=True) if compiled else with_prepared
    check_training(*small(), normal(3, rows, 14, dtype=FP32).expand(3, 9, 14).requires_grad_(), call=call)


def test_preparing_under_torch_func() -> None:
    def gradients(call: Callable[..., Tensor]) -> Any:
        gradient = torch.func.grad(lambda mask: call(*tensors, mask).square().sum())
        return torch.vmap(gradient, in_dims=1)(masks)

    tensors, masks = small(), normal(9, 4, 14, dtype=FP32)
    assert_same(gradients(with_prepared), gradients(partial(plain, FP32)))


def test_a_causal_bias_stays_a_rule() -> None:
    q, k, v = small()
    expected = plain(FP32, q, k, v, is_causal=True, causal_corner="bottom_right")
    assert_same(with_prepared(q, k, v, causal_lower_right(9, 14)), expected)


@pytest.mark.usefixtures("lenient")
def test_a_mask_that_we_do_not_serve_is_handed_over_with_its_call() -> None:
    q, k, v = (it.double() for it in small())
    mask = normal(9, 14, dtype=torch.float64)
    prepared, expected = prepare_mask(mask), plain(q.dtype, q, k, v, mask)
    mask.neg_()
    assert_same(scaled_dot_product_attention(q, k, v, prepared), expected)


def test_refusals() -> None:
    with pytest.raises(InvalidInputError, match="mask is a NoneType"):
        prepare_mask(None)  # type: ignore[arg-type]
    with pytest.raises(InvalidInputError, match="mask is torch.uint8"):
        prepare_mask(torch.ones(2, 2, dtype=torch.uint8, device=DEVICE))
