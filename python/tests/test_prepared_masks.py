"""`prepare_mask`."""

import copy
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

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


def check_prepared(q: Tensor, k: Tensor, v: Tensor, prepared: PreparedMask, **options: Any) -> None:
    expected = check(q, k, v, prepared.mask, **options)
    assert torch.equal(scaled_dot_product_attention(q, k, v, prepared, **options), expected)


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("kind", [torch.bool, BF16, FP32], ids=str)
@pytest.mark.parametrize("broadcast", ["", "b", "h", "hq", "bk"])
def test_the_same_bits_as_the_tensor(regime: str, kind: torch.dtype, broadcast: str) -> None:
    shape = [1 if axis in broadcast else size for axis, size in zip("bhqk", REGIMES[regime], strict=True)]
    q, k, v = inputs(regime)
    check_prepared(q, k, v, prepare_mask(banded(*shape, kind=kind)))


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
    check_prepared(q, k, v, prepare_mask(VIEWS[view]()))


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
        check_prepared(q, k, v, prepare_mask(mask))


def test_one_mask_serves_unlike_calls() -> None:
    prepared = prepare_mask(banded(2, 1, 1, LENGTH))
    q, k, v = inputs("long")
    check_prepared(q, k, v, prepared, is_causal=True)
    check_prepared(q[:, :, :1], k[:, :2], v[:, :2], prepared, enable_gqa=True)
    q, k, v = inputs("long", FP16, dim=128)
    check_prepared(q, k, v, prepared)
    with pytest.raises(InvalidInputError, match="does not broadcast"):
        scaled_dot_product_attention(q, k[:, :, 1:], v[:, :, 1:], prepared)


@needs_gpu
def test_a_call_does_not_scan_again() -> None:
    # So many keys that dispatch picks a config that scans.
    q, k, v, mask = normal(8, 256, 64), normal(8, 1 << 16, 64), normal(8, 1 << 16, 64), banded(256, 1 << 16)
    expected, prepared = scaled_dot_product_attention(q, k, v, mask), prepare_mask(mask)
    # Behind the version counter's back.
    mask.data.logical_not_()
    assert torch.equal(scaled_dot_product_attention(q, k, v, prepared), expected)


def test_a_copy_is_prepared_anew() -> None:
    q, k, v = inputs("long")
    check_prepared(q, k, v, copy.deepcopy(prepare_mask(banded(LENGTH, LENGTH))))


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
    prepared, side = prepare_mask(mask.clone()), torch.cuda.Stream()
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
    "a view": lambda mask: mask[0].fill_(False),
    "its strides": lambda mask: mask.t_(),
    "its memory": lambda mask: setattr(mask, "data", mask.clone()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_mask_is_refused(change: str) -> None:
    q, prepared = small(len_q=5)[0], prepare_mask(torch.ones(5, 5, dtype=torch.bool, device=DEVICE))
    scaled_dot_product_attention(q, q, q, prepared)
    CHANGES[change](prepared.mask)
    with pytest.raises(InvalidInputError, match="changed in place after prepare_mask"):
        scaled_dot_product_attention(q, q, q, prepared)


def test_an_inference_tensor() -> None:
    q, k, v = inputs("long")
    with torch.inference_mode():
        prepared = prepare_mask(banded(LENGTH, LENGTH))
        check_prepared(q, k, v, prepared)
    check_prepared(q, k, v, prepared)


def test_gradients_reach_a_prepared_bias() -> None:
    def prepared(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, prepare_mask(mask))

    check_training(*small(), normal(3, 9, 14, dtype=FP32).requires_grad_(), call=prepared)


@pytest.mark.usefixtures("lenient")
def test_a_mask_that_we_do_not_serve_is_handed_over_with_its_call() -> None:
    q, k, v = (it.double() for it in small())
    mask = normal(9, 14, dtype=torch.float64)
    assert_same(scaled_dot_product_attention(q, k, v, prepare_mask(mask)), plain(q.dtype, q, k, v, mask))


def test_refusals() -> None:
    with pytest.raises(InvalidInputError, match="mask is a NoneType"):
        prepare_mask(None)  # type: ignore[arg-type]
    with pytest.raises(InvalidInputError, match="mask is torch.uint8"):
        prepare_mask(torch.ones(2, 2, dtype=torch.uint8, device=DEVICE))
