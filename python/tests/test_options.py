"""What `attention` adds to PyTorch's arguments, forward and backward."""

import pytest
import torch

from sdpa_tune.torch import attention
from support import check_training, every_regime, inputs, small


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
