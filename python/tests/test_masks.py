"""Mask tensors and causality."""

import pytest
import torch
from torch import Tensor

from support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    REGIMES,
    assert_near,
    assert_right,
    attend,
    check,
    embedded,
    every_regime,
    extra_bytes,
    inputs,
    needs_gpu,
    normal,
    plain,
    skip_unless_free,
)

both_kinds = pytest.mark.parametrize("kind", [torch.bool, BF16], ids=str)


def coin_flips(*shape: int) -> Tensor:
    return torch.rand(shape, device=DEVICE) < 0.5


def scattered(regime: str) -> Tensor:
    """Hidden keys at random, then a stretch that every row sees, then one that none does."""
    len_q, len_k = REGIMES[regime][2:]
    keep = coin_flips(len_q, len_k)
    keep[:, len_k // 3 :] = True
    keep[:, 2 * len_k // 3 :] = False
    return keep


def as_kind(keep: Tensor, kind: torch.dtype, fill: float = -torch.inf) -> Tensor:
    return keep if kind == torch.bool else torch.zeros_like(keep, dtype=kind).masked_fill(~keep, fill)


@every_regime
@both_kinds
def test_a_hidden_key_has_no_weight_at_all(regime: str, kind: torch.dtype) -> None:
    q, k, v = inputs(regime)
    keep = scattered(regime)
    keep[:, 5] = False
    q[..., 0], k[..., 0] = 1000, 0
    k[..., 5, 0], v[..., 5, :] = 800, 1e30
    check(q, k, v, as_kind(keep, kind))


@every_regime
@pytest.mark.parametrize(
    ("visible", "other"), [(1.0, 0.0), (0.0, -100.0), (0.0, -10000.0), (-0.0, -torch.inf)]
)
def test_floats_are_a_bias_added_after_scaling(regime: str, visible: float, other: float) -> None:
    check(*inputs(regime), torch.where(scattered(regime), visible, other).to(BF16), scale=0.05)


@every_regime
@pytest.mark.parametrize("fill", [-100.0, -8192.0])
def test_a_moderate_fill_hides_nothing(regime: str, fill: float) -> None:
    q, k, v = inputs(regime)
    q[..., 0], k[..., 0] = 16, 0
    k[..., -1, 0] = -fill
    out = check(q, k, v, as_kind(scattered(regime), BF16, fill))
    assert_near(out, v[:, :, -1:].expand_as(out))


@every_regime
@pytest.mark.parametrize("kind", [torch.bool, BF16, FP32], ids=str)
@pytest.mark.parametrize("broadcast", ["", "b", "h", "bh", "hq", "bhq", "bk", "bhqk"])
def test_any_broadcast(regime: str, kind: torch.dtype, broadcast: str) -> None:
    shape = [1 if axis in broadcast else size for axis, size in zip("bhqk", REGIMES[regime], strict=True)]
    keep = coin_flips(*shape)
    check(*inputs(regime), keep if kind == torch.bool else as_kind(keep, kind) + normal(*shape, dtype=kind))


@every_regime
@both_kinds
@pytest.mark.parametrize("view", ["cropped", "odd", "transposed", "expanded"])
def test_any_strides(regime: str, kind: torch.dtype, view: str) -> None:
    mask = as_kind(scattered(regime), kind)
    len_q, len_k = mask.shape
    views = {
        "cropped": embedded(mask, (4096, 1)),
        "odd": embedded(mask, (len_k + 1, 1), 3),
        "transposed": embedded(mask, (1, len_q)),
        "expanded": mask[:, :1].expand_as(mask),
    }
    check(*inputs(regime), views[view])


@needs_gpu
def test_a_broadcast_mask_is_not_expanded() -> None:
    q = normal(8, 16, 2048, 64)
    mask = coin_flips(2048, 2048)
    assert extra_bytes(q, q, q, mask.expand(8, 16, -1, -1)) <= mask.numel() // 4


@every_regime
@both_kinds
def test_an_empty_row_is_exactly_zero(regime: str, kind: torch.dtype) -> None:
    keep = scattered(regime)
    empty = slice(len(keep) // 2, None)
    keep[empty] = False
    assert not check(*inputs(regime), as_kind(keep, kind))[:, :, empty].any()
    assert not check(*inputs(regime), as_kind(torch.zeros_like(keep), kind)).any()


@every_regime
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_row_of_finfo_min_is_the_mean(regime: str, dtype: torch.dtype, is_causal: bool) -> None:
    q, k, v = inputs(regime, dtype)
    keep = scattered(regime)
    # Under causality, the first rows see only filled keys although later keys are clear.
    keep[: len(keep) // 2, : len(keep) if is_causal else None] = False
    mask = as_kind(keep, dtype, torch.finfo(dtype).min)
    exact, rounded = (plain(it, q, k, v, mask, is_causal=is_causal) for it in (FP32, dtype))
    assert_near(attend(q, k, v, mask, is_causal=is_causal), exact, rounded)


@every_regime
@pytest.mark.parametrize(
    ("dtype", "fill"), [(BF16, torch.finfo(BF16).min), (BF16, -1e9), (FP16, -65504.0)], ids=str
)
def test_a_huge_fill_beside_a_visible_key(regime: str, dtype: torch.dtype, fill: float) -> None:
    check(*inputs(regime, dtype), as_kind(scattered(regime), dtype, fill))


@every_regime
@both_kinds
@pytest.mark.parametrize("visible", [1, 60])
def test_only_the_last_keys_are_visible(regime: str, kind: torch.dtype, visible: int) -> None:
    keep = torch.zeros_like(scattered(regime))
    keep[:, -visible:] = True
    check(*inputs(regime), as_kind(keep, kind))


@every_regime
def test_all_true_is_no_mask(regime: str) -> None:
    # Dispatch may give the two calls different configs, so their bits may differ.
    q, k, v = inputs(regime)
    assert_right(attend(q, k, v, torch.ones_like(scattered(regime))), q, k, v)


@pytest.mark.parametrize(("len_q", "len_k"), [(1100, 300), (300, 1100), (70, 45), (2, 2100)])
def test_causal_starts_at_the_top_left(len_q: int, len_k: int) -> None:
    q, k, v = (normal(2, 8 if DEVICE == "cuda" else 1, length, 64) for length in (len_q, len_k, len_k))
    assert_near(check(q, k, v, is_causal=True)[:, :, 0], v[:, :, 0])


@every_regime
@both_kinds
def test_causal_and_a_mask_both_apply(regime: str, kind: torch.dtype) -> None:
    check(*inputs(regime), as_kind(scattered(regime), kind), is_causal=True)


def test_a_corner_hides_as_booleans_and_is_a_bias_as_floats() -> None:
    q, k, v = (normal(1, 1, 8, 8, dtype=FP32) for _ in range(3))
    corner = torch.zeros(8, 8, dtype=torch.bool, device=DEVICE)
    corner[:4, :4] = True
    assert not check(q, k, v, corner)[:, :, 4:].any()
    assert check(q, k, v, corner.float())[:, :, 4:].all()


@needs_gpu
def test_a_mask_past_32_bits() -> None:
    skip_unless_free(8)
    length = 66_000
    q, k, v = (normal(1, 1, length, 64) for _ in range(3))
    mask = torch.zeros(length, length, dtype=torch.bool, device=DEVICE)
    mask[:, :100] = True
    mask[-200:] = coin_flips(200, length)
    assert_right(attend(q, k, v, mask)[:, :, -300:], q[:, :, -300:], k, v, mask[-300:])
