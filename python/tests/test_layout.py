"""Any ranks, sizes, strides and alignment."""

import pytest
import torch

from sdpa_tune.torch import attention
from support import (
    BF16,
    FP16,
    FP32,
    REGIMES,
    assert_right,
    attend,
    check,
    embedded,
    every_regime,
    extra_bytes,
    inputs,
    needs_gpu,
    normal,
    skip_unless_free,
    stored_as,
)


@every_regime
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("spread", [1, 3])
def test_contiguous(regime: str, dtype: torch.dtype, spread: int) -> None:
    q, k, v = (spread * tensor for tensor in inputs(regime, dtype))
    assert torch.equal(check(q, k, v), attend(q, k, v))


@every_regime
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)], ids=str)
def test_the_output_follows_any_order(regime: str, order: tuple[int, ...]) -> None:
    out = check(*(stored_as(tensor, order) for tensor in inputs(regime)))
    assert out.permute(*order).is_contiguous()


@needs_gpu
def test_a_fused_projection_is_not_copied() -> None:
    q, k, v = normal(2, 1100, 3, 8, 64).permute(2, 0, 3, 1, 4)
    assert check(q, k, v).transpose(1, 2).is_contiguous()
    assert extra_bytes(q, k, v) <= extra_bytes(q.contiguous(), k.contiguous(), v.contiguous())


@every_regime
def test_last_stride_two(regime: str) -> None:
    check(*(embedded(it, [2 * stride for stride in it.stride()]) for it in inputs(regime)))


@every_regime
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("operands", ["q", "k", "kv", "qkv"])
def test_stride_zero(regime: str, axis: int, operands: str) -> None:
    named = zip("qkv", inputs(regime), strict=True)
    check(*(it.narrow(axis, 0, 1).expand_as(it) if name in operands else it for name, it in named))


@every_regime
@pytest.mark.parametrize("offset", [1, 2, 3])
def test_misaligned_pointers(regime: str, offset: int) -> None:
    check(*(embedded(it, it.stride(), offset) for it in inputs(regime)))


@needs_gpu
@every_regime
@pytest.mark.parametrize("len_k", [37, 1061])
def test_nan_around_the_tensors(regime: str, len_k: int) -> None:
    q, k, v = inputs(regime, dim=40)
    padded = (8 * 2200 * 64, 2200 * 64, 64, 1)
    check(*(embedded(it, padded) for it in (q, k[:, :, :len_k], v[:, :, :len_k])))


@pytest.mark.parametrize(
    "batches",
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2)),
        ((2, 1, 3, 2), (2, 1, 3, 2), (2, 1, 3, 2)),
        ((), (2, 3), (3,)),
        ((2, 1), (1, 3), (1, 1)),
        ((1, 1), (1, 1), (2, 3)),
        ((2, 3, 4), (2, 3, 1), (2, 3, 1)),
        ((2, 1, 2, 3), (3, 1, 3), (2, 3, 2, 1)),
    ],
    ids=str,
)
def test_ranks_and_broadcasts(batches: tuple[tuple[int, ...], ...]) -> None:
    check(*(normal(*batch, length, 64) for batch, length in zip(batches, (45, 70, 70), strict=True)))


@every_regime
@pytest.mark.parametrize(
    ("heads", "heads_k", "heads_v"), [(8, 2, 2), (14, 2, 2), (71, 1, 1), (12, 3, 2), (6, 6, 1)]
)
def test_grouped_heads(regime: str, heads: int, heads_k: int, heads_v: int) -> None:
    _, _, len_q, len_k = REGIMES[regime]
    shapes = [(heads, len_q), (heads_k, len_k), (heads_v, len_k)]
    check(*(normal(1, *shape, 64) for shape in shapes), enable_gqa=True)


@needs_gpu
@pytest.mark.parametrize("regime", ["long", "decode"])
@pytest.mark.parametrize(("dim", "dim_v"), [(5, 5), (192, 128), (1024, 1024)])
def test_head_dims(regime: str, dim: int, dim_v: int) -> None:
    check(*inputs(regime, dim=dim, dim_v=dim_v))


@needs_gpu
@pytest.mark.parametrize("batches", [(70_000, 1), (1, 70_000)], ids=str)
def test_more_batches_than_a_grid_axis(batches: tuple[int, int]) -> None:
    check(*(normal(*batches, length, 16) for length in (3, 5, 5)))


@needs_gpu
@every_regime
def test_strides_past_32_bits(regime: str) -> None:
    skip_unless_free(12)
    tensors = [tensor[:, :2] for tensor in inputs(regime)]
    far = tensors[0].new_empty((1 << 32) + (1 << 22))
    strides = ((1 << 32) + 64, 2200 * 64, 64, 1)
    check(*(far.as_strided(it.shape, strides, index << 20).copy_(it) for index, it in enumerate(tensors)))


@needs_gpu
def test_an_output_past_32_bits() -> None:
    skip_unless_free(12)
    batch = 4100
    q, k, v = normal(1, 8, 2048, 64), normal(1, 8, 20, 64), normal(batch, 8, 20, 64)
    out = attend(q, k, v)
    assert out.numel() > 1 << 32
    picked = [0, batch // 2, batch - 1]
    assert_right(out[picked], q, k, v[picked])


@pytest.mark.parametrize("empty", ["batch", "heads", "len_q", "len_k", "dim_v"])
@pytest.mark.parametrize("enable_gqa", [False, True])
def test_empty_sizes(empty: str, enable_gqa: bool) -> None:
    sizes = {"batch": 2, "heads": 3, "len_q": 5, "len_k": 7, "dim_v": 16} | {empty: 0}
    batch, heads, len_q, len_k, dim_v = sizes.values()
    q, k, v = (normal(batch, heads, *shape) for shape in [(len_q, 8), (len_k, 8), (len_k, dim_v)])
    assert torch.equal(attend(q, k, v, enable_gqa=enable_gqa), q.new_zeros(batch, heads, len_q, dim_v))


def test_no_query_columns_give_the_mean() -> None:
    check(*inputs("short", dim=0, dim_v=64))


@every_regime
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_keys_and_values(regime: str, dtype: torch.dtype) -> None:
    q, k, v = inputs(regime)
    k, v = (4 * k).to(dtype), (v / 2).to(dtype)
    out = attention(q, k, v, allow_lowp_kv=True, k_scale=0.25, v_scale=2.0)
    assert_right(out, q, k.to(BF16) / 4, v.to(BF16) * 2)
