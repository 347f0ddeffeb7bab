"""Inputs, plain attention and the error rule that the tests share."""

from collections.abc import Sequence
from typing import Any

import pytest
import torch
from torch import Tensor

from sdpa_tune.torch import scaled_dot_product_attention

GPU = "cuda"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# (batch, heads, len_q, len_k) that dispatch gives to different kernels. All end in ragged tiles.
REGIMES = {"long": (2, 8, 1100, 1100), "short": (2, 4, 45, 70), "decode": (2, 4, 2, 2100)}
every_regime = pytest.mark.parametrize("regime", REGIMES)


def normal(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, device=GPU).to(dtype)


def inputs(regime: str, dtype: torch.dtype = BF16, dim: int = 64, dim_v: int | None = None) -> list[Tensor]:
    batch, heads, len_q, len_k = REGIMES[regime]
    shapes = [(len_q, dim), (len_k, dim), (len_k, dim if dim_v is None else dim_v)]
    return [normal(batch, heads, *shape, dtype=dtype) for shape in shapes]


def embedded(tensor: Tensor, strides: Sequence[int], offset: int = 0) -> Tensor:
    """The same values with these strides, in a buffer that is NaN (or True) everywhere else."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    buffer = tensor.new_full((offset + reach + 4096,), True if tensor.dtype == torch.bool else torch.nan)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


def stored_as(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The same values, with the axes in memory in this order."""
    return tensor.permute(*order).contiguous().permute(*(order.index(axis) for axis in range(len(order))))


def plain(
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention step by step, with every step rounded to `dtype`."""
    q, k, v = (tensor.to(dtype) for tensor in (q, k, v))
    if enable_gqa:
        k, v = (it.repeat_interleave(q.shape[-3] // it.shape[-3], -3) for it in (k, v))
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask.to(dtype)
    if is_causal:
        above = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(above, -torch.inf)
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0) @ v


def attend(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """Our result, in memory that the allocator last saw full of NaN."""
    scaled_dot_product_attention(q, k, v, attn_mask, **options).fill_(torch.nan)
    return scaled_dot_product_attention(q, k, v, attn_mask, **options)


def assert_near(got: Tensor, exact: Tensor, rounded: Tensor | None = None) -> None:
    """The error rule. Without `rounded`, plain attention in `got`'s precision, it allows one rounding."""
    assert got.shape == exact.shape
    exact = exact.double()
    # Where plain attention overflows it sets no standard.
    theirs = 0.0 if rounded is None else (rounded - exact).nan_to_num(0, 0, 0).abs().max().item()
    largest = max(exact.abs().max().item(), 0.1)
    factor, rounding = (4, 1e-5) if got.dtype == FP32 else (2, torch.finfo(got.dtype).eps / 2)
    error, allowed = (got - exact).abs().max().item(), factor * theirs + rounding * largest
    assert error <= allowed, f"{got.isnan().sum()} NaN in {tuple(got.shape)}"


def assert_right(got: Tensor, q: Tensor, *others: Any, **options: Any) -> None:
    assert (got.dtype, got.device) == (q.dtype, q.device)
    assert_near(got, plain(torch.float64, q, *others, **options), plain(q.dtype, q, *others, **options))


def check(*tensors: Any, **options: Any) -> Tensor:
    """Runs a call, holds it to the error rule, and returns its result."""
    got = attend(*tensors, **options)
    assert_right(got, *tensors, **options)
    return got


def extra_bytes(*tensors: Any, **options: Any) -> int:
    """The most that a call takes from PyTorch's allocator besides its output."""
    torch.cuda.reset_peak_memory_stats()
    out = scaled_dot_product_attention(*tensors, **options)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del out
    return extra


def skip_unless_free(gib: int) -> None:
    if torch.cuda.mem_get_info()[0] < gib << 30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")
