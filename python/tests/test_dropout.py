"""Dropout. The returned weights show which were kept."""

from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sdpa_tune.torch import attention, scaled_dot_product_attention
from support import FP32, assert_same, needs_gpu, normal, plain, small, stored_as


def kept(q: Tensor, k: Tensor, v: Tensor, rate: float = 0.5) -> Any:
    """The weights that the next call keeps."""
    with torch.random.fork_rng():
        return attention(q, k, v, dropout_p=rate, return_weights="per_head")[1] != 0


@pytest.mark.parametrize("batches", [(), (2, 3), (2, 3, 2), (2, 1, 2, 3)], ids=str)
def test_forward_and_backward_drop_the_same_weights(batches: tuple[int, ...]) -> None:
    q, k, v = (normal(*batches, length, 16, dtype=FP32).requires_grad_() for length in (9, 14, 14))
    tensors = (q, k, v)
    upstream = normal(*batches, 9, 16, dtype=FP32)
    expected = plain(torch.float64, *tensors, gains=kept(*tensors, rate=0.25) / 0.75)
    out = scaled_dot_product_attention(*tensors, dropout_p=0.25)
    assert_same(out, expected)
    # With batch axes that no strides can join, where those of the forward call could.
    upstream = stored_as(upstream, [*range(len(batches))[::-1], len(batches), len(batches) + 1])
    assert_same(*(torch.autograd.grad(it, tensors, upstream) for it in (out, expected)))


def test_every_matrix_has_its_own_draws_at_the_rate() -> None:
    q = normal(32, 16, dtype=FP32).expand(2, 3, 2, 2, -1, -1)
    matrices = kept(q, q, q, rate=0.25).flatten(0, 3).flatten(1)
    assert len(matrices.unique(dim=0)) == 24
    assert matrices.float().mean().item() == pytest.approx(0.75, abs=0.015)


def test_it_follows_the_generator() -> None:
    call = partial(scaled_dot_product_attention, *small(), dropout_p=0.5)
    torch.manual_seed(1)
    first, second = call(), call()
    torch.manual_seed(1)
    with torch.no_grad():
        assert torch.equal(call(), first)
    assert not torch.equal(second, first)


def test_a_rate_of_one_gives_zeros() -> None:
    tensors = small()
    out = scaled_dot_product_attention(*tensors, dropout_p=1)
    assert not any(it.any() for it in (out, *torch.autograd.grad(out, tensors, torch.ones_like(out))))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_it_repeats_under_checkpointing(use_reentrant: bool) -> None:
    tensors = small()
    expected = torch.autograd.grad(plain(FP32, *tensors, gains=kept(*tensors) * 2).square().sum(), tensors)
    call = partial(scaled_dot_product_attention, dropout_p=0.5)
    checkpoint(call, *tensors, use_reentrant=use_reentrant).square().sum().backward()
    assert_same([it.grad for it in tensors], expected)


@needs_gpu
def test_each_replay_of_a_training_step_draws_afresh() -> None:
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensors = small()

        def step() -> tuple[Tensor, ...]:
            out, weights = attention(*tensors, dropout_p=0.5, return_weights="per_head")
            return weights.detach(), *torch.autograd.grad(out.square().sum(), tensors)

        step()
        graph, seen = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph, stream=side):
            weights, *grads = step()
        for _ in range(2):
            graph.replay()
            seen.append(weights != 0)
            expected = plain(FP32, *tensors, gains=seen[-1] * 2)
            assert_same(grads, torch.autograd.grad(expected.square().sum(), tensors))
        assert not torch.equal(*seen)
