"""How any ranks, broadcasts and strides become runs of a plan."""

import random
from collections.abc import Sequence
from typing import Any

import pytest
import torch
from torch import Tensor

from sdpa_tune.torch import attention, kernel_family
from sdpa_tune.torch._shapes import View
from support import DEVICE, FP32, check, check_training, normal, plain, stored_as

# All matrices have whole rows of these sizes, so that the draws share their kernels.
LEN_Q, LEN_K, DIM = 3, 4, 16


def meta(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def out_strides(q: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return View.of(q).dense(shape).strides


def scrambled(rng: random.Random, shape: list[int], tidy: bool) -> Tensor:
    """Random values with some axes but the last expanded, cropped or out of order."""
    if tidy:
        return normal(*shape, dtype=FP32)
    *leading, columns = shape
    stored = [rng.choice([size, size, size, 1, size + 1]) for size in leading]
    order = [*rng.sample(range(len(leading)), len(leading)), len(leading)]
    tensor = stored_as(normal(*stored, columns, dtype=FP32), order)
    return tensor[tuple(slice(-size, None) for size in shape)].expand(shape)


@pytest.mark.parametrize("enable_gqa", [False, True])
@pytest.mark.parametrize("tidy", [False, True])
@kernel_family("portable")
def test_any_ranks_broadcasts_and_strides(enable_gqa: bool, tidy: bool) -> None:
    for seed in range(60):
        rng = random.Random(seed)
        leading = [rng.randint(1, 3) for _ in range(rng.randint(0, 4))]
        tensors = []
        heads = [[6], [rng.choice([1, 2, 3, 6])], [rng.choice([1, 2, 3, 6])]] if enable_gqa else [[]] * 3
        for own, length in zip(heads, [LEN_Q, LEN_K, LEN_K], strict=True):
            batch = [rng.choice([size, size, size, 1]) for size in leading][rng.choice([0, 0, 0, 1, 4]) :]
            tensors.append(scrambled(rng, [*batch, *own, length, DIM], tidy))
        q, k, v = tensors
        scores = [*plain(q.dtype, q, k, v, enable_gqa=enable_gqa).shape[:-1], LEN_K]
        mask_leading = [rng.choice([size, 1]) for size in scores[:-2]][rng.randrange(len(scores) - 1) :]
        mask = scrambled(rng, [*mask_leading, rng.choice([LEN_Q, 1]), LEN_K], tidy)
        check(q, k, v, mask, enable_gqa=enable_gqa)
        lengths_shape = [rng.choice([size, 1]) for size in scores[:-3]]
        extras: dict[str, Any] = {
            "key_lengths": torch.randint(LEN_K + 1, lengths_shape, device=DEVICE),
            "return_lse": True,
            "return_weights": rng.choice(["per_head", "averaged"]),
        }
        if rng.random() < 0.3 and len(scores) > 2:
            extras = {
                "sinks": normal(scores[-3], dtype=FP32),
                "alibi_slopes": normal(*lengths_shape, scores[-3], dtype=FP32),
            }
        options = {name: extra for name, extra in extras.items() if rng.random() < 0.3 and len(scores) > 2}
        leaves = [it.requires_grad_() for it in (q, k, v)] + [mask.requires_grad_(rng.random() < 0.7)]
        upstream = () if options else [scrambled(rng, [*scores[:-1], DIM], tidy)]
        check_training(*leaves, upstream=upstream, enable_gqa=enable_gqa, **options)


@pytest.mark.parametrize("family", ["hopper", "decode"])
@pytest.mark.parametrize(("len_k", "dim_v"), [(0, 64), (5, 0)])
def test_a_forced_family_does_not_refuse_a_call_with_no_values(family: str, len_k: int, dim_v: int) -> None:
    q, k, v = normal(2, 200, 64), normal(2, len_k, 64), normal(2, len_k, dim_v)
    with kernel_family(family):
        assert torch.equal(attention(q, k, v), q.new_zeros(2, 200, dim_v))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 2, 1, 0)])
def test_the_output_follows_the_query(order: tuple[int, ...]) -> None:
    q = stored_as(meta(2, 3, 5, 16), order)[..., ::2]
    assert out_strides(q, (2, 3, 5, 4)) == stored_as(meta(2, 3, 5, 4), order).stride()


def test_a_broadcast_query_gives_a_dense_output() -> None:
    q = meta(1, 5, 3, 8).transpose(1, 2).expand(2, 3, 5, 8)
    assert out_strides(q, q.shape) == meta(2, 5, 3, 8).transpose(1, 2).stride()
