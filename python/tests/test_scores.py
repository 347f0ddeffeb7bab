"""Scores that strain a softmax."""

import pytest
import torch

from support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_near,
    assert_right,
    attend,
    check,
    every_regime,
    inputs,
    plain,
)

pytestmark = every_regime


@pytest.mark.parametrize("scale", [0.0, -0.2])
@pytest.mark.parametrize("is_causal", [False, True])
def test_scale_zero_or_negative(regime: str, scale: float, is_causal: bool) -> None:
    check(*inputs(regime), scale=scale, is_causal=is_causal)


def test_huge_equal_scores_give_the_mean(regime: str) -> None:
    q, k, v = inputs(regime)
    check(q.fill_(133120), k.fill_(133120), v)
    check(q, k, v.fill_(133120))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("level", [4, 256])
def test_padding_keys_do_not_outscore_low_ones(regime: str, dtype: torch.dtype, level: int) -> None:
    q, k, v = inputs(regime, dtype)
    # Every score is -8 * level**2 exactly, so plain attention is accurate and the rule is tight.
    check(q.fill_(level), k.fill_(-level), v)


@pytest.mark.parametrize("rise", [8, 60, 2000])
def test_scores_that_rise_all_along(regime: str, rise: int) -> None:
    q, k, v = inputs(regime, FP16)
    q[..., 0] = 8
    k[..., 0] = torch.linspace(0, rise, k.shape[-2], device=DEVICE)
    check(q, k, v)


def test_a_late_score_far_above_the_rest(regime: str) -> None:
    q, k, v = inputs(regime, FP16)
    q[..., 0], k[..., 0] = 8, 0
    k[..., -3, 0] = 300
    assert_near(attend(q, k, v), plain(torch.float64, q, k, v))


@pytest.mark.parametrize("is_causal", [False, True])
def test_nan_stays_in_its_row(regime: str, is_causal: bool) -> None:
    q, k, v = inputs(regime)
    spoilt = q.clone()
    spoilt[1, 2, 1, 5] = torch.nan
    out = attend(spoilt, k, v, is_causal=is_causal)
    assert out[1, 2, 1].isnan().all()
    out[1, 2, 1] = plain(torch.float64, q, k, v, is_causal=is_causal)[1, 2, 1]
    assert_right(out, q, k, v, is_causal=is_causal)
