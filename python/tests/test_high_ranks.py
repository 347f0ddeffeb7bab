"""Calls of rank 5 and 6, as windowed and protein models make them, are one run of a plan."""

from math import prod

import pytest
import tomllib
import torch
from torch.func import vmap

from sdpa_tune.torch import _calls, _planning, attention
from support import FP32, assert_same, check_training, normal, plain, stored_as

LEN_Q, LEN_K, DIM = 3, 4, 16


@pytest.fixture
def matrices(monkeypatch):
    """How many (batch entry, head) pairs a run has, for each call that is planned."""
    counts = []

    def observe(runs, *_):
        counts.append(prod(tomllib.loads(f"call = {runs}")["call"]["shape"][:2]))

    _calls.forget()
    monkeypatch.setattr(_planning, "observers", [observe])
    return counts


def leaves(*leading):
    return [normal(*leading, length, DIM, dtype=FP32).requires_grad_() for length in (LEN_Q, LEN_K, LEN_K)]


@pytest.mark.parametrize(
    ("leading", "of_bias"),
    [
        ((5, 2, 3), (1, 2, 1)),
        ((5, 2, 3), (5, 1, 3)),
        ((2, 3, 2, 2), (1, 3, 1, 2)),
        ((2, 3, 2, 2), (2, 1, 2, 1)),
    ],
    ids=str,
)
def test_a_trained_bias_that_part_of_the_batch_shares(leading, of_bias, matrices):
    check_training(*leaves(*leading), normal(*of_bias, LEN_Q, LEN_K, dtype=FP32).requires_grad_())
    assert matrices == [prod(leading)] * 2


def test_a_bias_that_is_expanded_over_other_dimensions_than_it_is_summed_over(matrices):
    bias = normal(1, 1, 3, LEN_Q, LEN_K, dtype=FP32).expand(1, 2, -1, -1, -1).requires_grad_()
    check_training(*leaves(5, 2, 3), bias)
    assert matrices == [30] * 2


def test_windows_that_are_a_view_of_one_projection(matrices):
    check_training(*(stored_as(it.detach(), [0, 3, 2, 1, 4]).requires_grad_() for it in leaves(5, 2, 3)))
    assert matrices == [30] * 2


@pytest.mark.parametrize("leading", [(5, 2, 3), (2, 3, 2, 2)], ids=str)
def test_dropout(leading, matrices):
    tensors = leaves(*leading)
    torch.autograd.grad(attention(*tensors, dropout_p=0.25).sum(), tensors)
    assert matrices == [prod(leading)] * 2


def test_dropout_beside_sinks_that_differ_between_samples():
    (q, k, v), sinks = leaves(5, 2, 3), normal(2, 3, dtype=FP32).requires_grad_()

    def attend(sinks):
        return attention(q, k, v, sinks=sinks, dropout_p=0.5, return_weights="per_head")

    outs, weights = vmap(attend, randomness="same")(sinks)
    assert torch.equal(weights[0] != 0, weights[1] != 0)
    expected = torch.stack(
        [plain(torch.float64, q, k, v, sinks=it, gains=2 * (weights[0] != 0)) for it in sinks]
    )
    assert_same(*(torch.autograd.grad(it.sum(), (q, k, v, sinks)) for it in (outs, expected)))
