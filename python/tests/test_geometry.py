"""How any ranks, broadcasts and strides become runs of a plan."""

import random
from collections.abc import Sequence
from itertools import product
from typing import Any

import pytest
import torch
from torch import Tensor

from sdpa_tune._problem import MASK, OUT, K, Q, V
from sdpa_tune.torch import _geometry
from sdpa_tune.torch._matrices import Axes, distinct_axes, first_matrices
from sdpa_tune.torch._shapes import View, output_shape
from support import DEVICE, FP32, check, check_training, normal, plain, stored_as

# On a GPU, each draw would compile kernels for its own alignments.
on_the_simulator = pytest.mark.skipif(DEVICE != "cpu", reason="compiles too many kernels")


def meta(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def geometry(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> _geometry.Geometry:
    views = {operand: View.of(it) for operand, it in {Q: q, K: k, V: v, MASK: mask}.items() if it is not None}
    return _geometry.geometry(views | {OUT: views[Q].dense(output_shape(q.shape, k.shape, v.shape, False))})


def out_strides(q: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return View.of(q).dense(shape).strides


def scrambled(rng: random.Random, shape: list[int], tidy: bool) -> Tensor:
    """Random values with some axes expanded, cropped or out of order."""
    if tidy:
        return normal(*shape, dtype=FP32)
    stored = [rng.choice([size, size, size, 1, size + 1]) for size in shape]
    tensor = stored_as(normal(*stored, dtype=FP32), rng.sample(range(len(shape)), len(shape)))
    return tensor[tuple(slice(-size, None) for size in shape)].expand(shape)


@on_the_simulator
@pytest.mark.parametrize("enable_gqa", [False, True])
@pytest.mark.parametrize("tidy", [False, True])
def test_any_ranks_broadcasts_and_strides(enable_gqa: bool, tidy: bool) -> None:
    for seed in range(120):
        rng = random.Random(seed)
        leading = [rng.randint(1, 3) for _ in range(rng.randint(0, 4))]
        lengths, tensors = (rng.randint(1, 3), rng.randint(1, 4)), []
        heads = [[6], [rng.choice([1, 2, 3, 6])], [rng.choice([1, 2, 3, 6])]] if enable_gqa else [[]] * 3
        for own, matrix in zip(heads, [(lengths[0], 3), (lengths[1], 3), (lengths[1], 2)], strict=True):
            batch = [rng.choice([size, size, size, 1]) for size in leading][rng.choice([0, 0, 0, 1, 4]) :]
            tensors.append(scrambled(rng, [*batch, *own, *matrix], tidy))
        q, k, v = tensors
        scores = [*plain(q.dtype, q, k, v, enable_gqa=enable_gqa).shape[:-1], lengths[1]]
        mask = scrambled(rng, [rng.choice([size, 1]) for size in scores][rng.randrange(len(scores)) :], tidy)
        check(q, k, v, mask, enable_gqa=enable_gqa)
        lengths_shape = [rng.choice([size, 1]) for size in scores[:-3]]
        extras: dict[str, Any] = {
            "key_lengths": torch.randint(5, lengths_shape),
            "return_lse": True,
            "return_weights": rng.choice(["per_head", "averaged"]),
        }
        options = {name: extra for name, extra in extras.items() if rng.random() < 0.3 and len(scores) > 2}
        leaves = [it.requires_grad_() for it in (q, k, v)] + [mask.requires_grad_(rng.random() < 0.7)]
        upstream = () if options else [scrambled(rng, [*scores[:-1], 2], tidy)]
        check_training(*leaves, upstream=upstream, enable_gqa=enable_gqa, **options)


def starts(axes: Axes) -> list[int]:
    return [sum(at) for at in product(*(range(0, size * step, step) for size, step in axes if step))]


def test_each_call_finds_its_matrices_in_a_summary() -> None:
    looped = 0
    for seed in range(300):
        rng = random.Random(seed)
        leading = [rng.randint(1, 3) for _ in range(rng.randint(0, 4))]
        q = scrambled(rng, [*leading, 2, 2], tidy=seed % 2 == 0)
        k, mask = (scrambled(rng, [*(rng.choice([it, it, 1]) for it in leading), 2, 2], False) for _ in "km")
        layout = geometry(q, k, k, mask)
        firsts = first_matrices(layout, mask)
        if firsts is None:
            assert len(leading) > 2, f"seed {seed}"
            continue
        scanned = starts(distinct_axes(mask))
        own = starts([(axis.size, axis.strides[MASK]) for axis in (layout.batch, layout.heads)])
        for first, offsets in zip(firsts, layout.offsets(), strict=True):
            assert scanned[first : first + len(own)] == [offsets[MASK] + at for at in own], f"seed {seed}"
        looped += any(firsts)
    assert looped >= 5


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 2, 1, 0)])
def test_the_output_follows_the_query(order: tuple[int, ...]) -> None:
    q = stored_as(meta(2, 3, 5, 16), order)[..., ::2]
    assert out_strides(q, (2, 3, 5, 4)) == stored_as(meta(2, 3, 5, 4), order).stride()


def test_a_broadcast_query_gives_a_dense_output() -> None:
    q = meta(1, 5, 3, 8).transpose(1, 2).expand(2, 3, 5, 8)
    assert out_strides(q, q.shape) == meta(2, 5, 3, 8).transpose(1, 2).stride()


def test_dense_batch_axes_are_one_call() -> None:
    q = meta(2, 3, 4, 5, 6, 8)
    layout = geometry(q, q, q, meta(6, 6))
    assert (layout.outer, layout.batch.size, layout.heads.size) == ([], 24, 5)


def test_a_group_axis_becomes_grouped_heads() -> None:
    q, kv = meta(2, 6, 3, 4, 8).permute(0, 2, 3, 1, 4), meta(2, 9, 3, 1, 8).permute(0, 2, 3, 1, 4)
    layout = geometry(q, kv, kv)
    assert (layout.outer, layout.heads.size, layout.heads.sizes[K], layout.heads.sizes[V]) == ([], 12, 3, 3)


def test_the_shorter_of_two_stubborn_axes_is_looped_over() -> None:
    layout = geometry(meta(50, 2, 3, 5, 8), meta(50, 1, 3, 5, 8), meta(1, 2, 3, 5, 8), meta(2, 1, 5, 5))
    assert ([axis.size for axis in layout.outer], layout.batch.size) == ([2], 50)


def test_a_mask_keeps_its_own_strides() -> None:
    q = meta(2, 3, 5, 8)
    assert geometry(q, q, q, meta(2, 1, 1, 9)[..., :5]).strides(MASK) == (9, 0, 0, 1)
    assert geometry(q, q, q, meta(5, 1)).strides(MASK) == (0, 0, 1, 0)
