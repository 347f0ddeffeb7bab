"""What `attention` adds to PyTorch's arguments, forward and backward."""

import pytest
import torch

from sdpa_tune.torch import attention
from support import assert_same, check_training, every_regime, inputs, small


def trained(regime):
    return [it.requires_grad_() for it in inputs(regime)]


@every_regime
@pytest.mark.parametrize(
    ("window", "corner"), [((None, 3), "top_left"), ((7, None), "bottom_right"), ((7, 3), "bottom_right")]
)
def test_a_window_may_be_open_or_from_the_bottom_right(regime, window, corner):
    check_training(*trained(regime), window=window, causal_corner=corner)


def test_a_window_that_is_open_before_and_closed_after_is_causality():
    assert torch.equal(
        attention(*(tensors := small()), window=(None, 0)), attention(*tensors, is_causal=True)
    )


@every_regime
@pytest.mark.parametrize("is_causal", [False, True])
def test_chunks(regime, is_causal):
    check_training(*trained(regime), chunk=12, is_causal=is_causal, causal_corner="bottom_right")


def test_each_chunk_is_attention_of_its_own():
    tensors = small(len_q=12, len_k=12)
    apart = [attention(*[it[:, :, start : start + 4] for it in tensors]) for start in (0, 4, 8)]
    assert_same(attention(*tensors, chunk=4), torch.cat(apart, 2))
