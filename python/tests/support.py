"""Inputs, plain attention and the error rule that the tests share."""

from collections.abc import Callable, Sequence
from typing import Any

import pytest
import torch
from torch import Tensor

from sdpa_tune.torch import attention, scaled_dot_product_attention

# Without a GPU, `simulator` serves CPU tensors.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# (batch, heads, len_q, len_k) that dispatch gives to different kernels. All end in ragged tiles.
REGIMES = {"long": (2, 8, 1100, 1100), "short": (2, 4, 45, 70), "decode": (2, 4, 2, 2100)}
if DEVICE == "cpu":
    REGIMES = {"long": (2, 8, 50, 50), "short": (2, 4, 9, 14), "decode": (2, 4, 2, 90)}
every_regime = pytest.mark.parametrize("regime", REGIMES)


def normal(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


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


def plain_parts(
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_corner: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    key_lengths: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    gains: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, log-sum-exp and weights step by step, with every step rounded to `dtype`."""
    q, k, v = (tensor.to(dtype) for tensor in (q, k, v))
    if enable_gqa:
        k, v = (it.repeat_interleave(q.shape[-3] // it.shape[-3], -3) for it in (k, v))
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask.to(dtype)
    if is_causal or window is not None or chunk or key_lengths is not None or alibi_slopes is not None:
        rows, keys = (torch.arange(it.shape[-2], device=q.device) for it in (q, k))
        count = len(keys) if key_lengths is None else key_lengths[..., None, None, None]
        ahead = keys - rows[:, None] - (count - len(rows) if causal_corner == "bottom_right" else 0)
        before, after = (1 << 30 if keys is None else keys for keys in window or (None, None))
        seen = (keys < count) & (ahead >= -before) & (ahead <= (0 if is_causal else after))
        if alibi_slopes is not None:
            scores = scores - (alibi_slopes.double()[..., None, None] * ahead.abs()).to(dtype)
        if chunk:
            seen = seen & (keys // chunk == (keys - ahead) // chunk)
        scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype)[..., None, None].expand(*scores.shape[:-1], 1)], -1)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = (scores.softmax(-1).masked_fill(empty, 0)[..., : k.shape[-2]] * gains).to(dtype)
    out = weights @ v
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    return out, lse.expand(out.shape[:-1]), weights.expand(*out.shape[:-1], -1)


def plain(
    dtype: torch.dtype,
    *tensors: Any,
    return_lse: bool = False,
    return_weights: str | None = None,
    **options: Any,
) -> Any:
    """What `attention` returns."""
    out, lse, weights = plain_parts(dtype, *tensors, **options)
    more = [lse] * return_lse
    if return_weights:
        more.append(weights.mean(-3) if return_weights == "averaged" else weights)
    return (out, *more) if more else out


def attend(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """Our result, in memory that the allocator last saw full of NaN."""
    scaled_dot_product_attention(q, k, v, attn_mask, **options).fill_(torch.nan)
    return scaled_dot_product_attention(q, k, v, attn_mask, **options)


def assert_near(
    got: Tensor, exact: Tensor, rounded: Tensor | None = None, largest_gradient: float | None = None
) -> None:
    """The error rule. Without `rounded`, plain attention in `got`'s precision, it allows one rounding."""
    assert got.shape == exact.shape
    exact = exact.double()
    # Where plain attention overflows it sets no standard.
    theirs = 0.0 if rounded is None else (rounded - exact).nan_to_num(0, 0, 0).abs().max().item()
    largest = max(largest_gradient or exact.abs().max().item(), 0.1)
    half_factor = 2 if largest_gradient is None else 3
    factor, rounding = (4, 2e-6) if got.dtype == FP32 else (half_factor, torch.finfo(got.dtype).eps / 2)
    error, allowed = (got - exact).abs().max().item(), factor * theirs + rounding * largest
    assert error <= allowed, describe_error(got, exact, allowed)


def describe_error(got: Tensor, exact: Tensor, allowed: float) -> str:
    wrong = (~((got - exact).abs() <= allowed)).nonzero()
    first = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} wrong and {got.isnan().sum()} NaN in {got.dtype} {tuple(got.shape)}, "
        f"within {wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}; "
        f"at {first}, {got[first].item()} for {exact[first].item()}"
    )


def assert_right(got: Tensor, q: Tensor, *others: Any, **options: Any) -> None:
    assert (got.dtype, got.device) == (q.dtype, q.device)
    assert_near(got, plain(torch.float64, q, *others, **options), plain(q.dtype, q, *others, **options))


def check(*tensors: Any, **options: Any) -> Tensor:
    """Runs a call, holds it to the error rule, and returns its result."""
    got = attend(*tensors, **options)
    assert_right(got, *tensors, **options)
    return got


def small(dtype: torch.dtype = FP32, len_q: int = 9, len_k: int = 14) -> tuple[Tensor, Tensor, Tensor]:
    """For tests of what lies above the kernels. They share a head dim, so that few are compiled."""
    q, k, v = (normal(2, 3, length, 16, dtype=dtype).requires_grad_() for length in (len_q, len_k, len_k))
    return q, k, v


def assert_same(got: Any, expected: Any) -> None:
    """Equal but for float32's rounding."""
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4, check_dtype=False)


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def check_training(
    *tensors: Any, call: Callable[..., Any] = attention, upstream: Sequence[Tensor] = (), **options: Any
) -> tuple[Tensor, ...]:
    """Holds a call's results and gradients to the error rule, and returns the gradients."""
    wanted = [it for it in tensors if it is not None and it.requires_grad]
    results = as_tuple(call(*tensors, **options))
    # Not randn_like, whose draws follow the layout.
    upstream = upstream or [normal(*it.shape, dtype=it.dtype) for it in results]
    grads = torch.autograd.grad(results, wanted, upstream)

    def reference(dtype: torch.dtype) -> list[Tensor]:
        copies = [
            it.detach().to(dtype).requires_grad_() if any(it is one for one in wanted) else it
            for it in tensors
        ]
        found = as_tuple(plain(dtype, *copies, **options))
        leaves = [it for it in copies if it is not None and it.requires_grad]
        return [*found, *torch.autograd.grad(found, leaves, [it.to(dtype) for it in upstream])]

    exact, rounded = reference(torch.float64), reference(tensors[0].dtype)
    largest = max(it.abs().max().item() for it in exact[len(results) :])
    for index, (got, right, theirs) in enumerate(zip((*results, *grads), exact, rounded, strict=True)):
        # A failure shows this.
        print("checking", f"result {index}" if index < len(results) else f"gradient {index - len(results)}")
        assert torch.equal(got.isneginf(), right.isneginf())
        got, right, theirs = (it.masked_fill(right.isneginf(), 0) for it in (got, right, theirs))
        assert_near(got, right, theirs, largest if index >= len(results) else None)
    return grads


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
