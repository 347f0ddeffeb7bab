"""Has CPU tensors take the way to PyTorch's fused operators that only CUDA tensors take by themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten


def swapped(*tensors: Tensor) -> list[Tensor]:
    return [it.transpose(1, 2) for it in tensors]


# These do what the CUDA kernels of `_scaled_dot_product_*_attention` do.


def flash(q: Tensor, k: Tensor, v: Tensor, p: float = 0.0, causal: bool = False, **scale: Any) -> Any:
    lengths = (q.shape[2], k.shape[2])
    out, lse, *rest = aten._flash_attention_forward(
        *swapped(q, k, v), None, None, *lengths, p, causal, False, **scale
    )
    return *swapped(out), lse, None, None, *lengths, *rest


def flash_backward(*given: Any, **scale: Any) -> Any:
    return tuple(swapped(*aten._flash_attention_backward(*swapped(*given[:5]), *given[5:], **scale)))


def efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, lse: bool, p: float = 0.0, causal: bool = False, **scale: Any
) -> Any:
    out, *rest = aten._efficient_attention_forward(
        *swapped(q, k, v), bias, *[None] * 4, p, int(causal), lse, **scale
    )
    return *swapped(out), *rest[:3]


def efficient_backward(*given: Any, **scale: Any) -> Any:
    grad, q, k, v, bias, out, lse, seed, offset, p, _, *causal = given
    tensors = (*swapped(grad, q, k, v), bias, *swapped(out), None, None, q.shape[2], k.shape[2], lse)
    *grads, of_bias = aten._efficient_attention_backward(
        *tensors, p, seed, offset, sum(causal), False, **scale
    )
    return *swapped(*grads), of_bias


def cudnn(q: Tensor, k: Tensor, v: Tensor, bias: Any, *rest: Any, **scale: Any) -> Any:
    return aten._cudnn_attention_forward(q, k, v, bias, None, None, q.shape[2], k.shape[2], *rest, **scale)


# In the place of PyTorch's own flash kernels.


def sevens(q: Tensor, *_: Any, **__: Any) -> Any:
    lse = q.new_zeros(q.shape[:-1], dtype=torch.float32).mT.contiguous()
    return (
        torch.full_like(q, 7),
        lse,
        *(q.new_zeros(shape, dtype=torch.uint64) for shape in (2, ())),
        q.new_empty(0),
    )


def sevens_backward(_: Tensor, *given: Any, **__: Any) -> Any:
    return tuple(torch.full_like(it, 7) for it in given[:3])


KERNELS: dict[str, Any] = {
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "_scaled_dot_product_cudnn_attention": cudnn,
    "_scaled_dot_product_cudnn_attention_backward": lambda *it, **scale: aten._cudnn_attention_backward(
        *it, **scale
    ),
    "_flash_attention_forward": sevens,
    "_flash_attention_backward": sevens_backward,
}


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, p: float = 0.0, causal: bool = False, **keywords: Any
) -> Any:
    if q.dtype == torch.float64:
        return aten._scaled_dot_product_attention_math(q, k, v, mask, p, causal)[0]
    if q.dtype == torch.float32:
        return aten._scaled_dot_product_efficient_attention(
            q, k, v, mask, q.requires_grad, p, causal, scale=keywords.get("scale")
        )[0]
    return aten._scaled_dot_product_flash_attention(q, k, v, p, causal, scale=keywords.get("scale"))[0]


@contextmanager
def on_cpu() -> Iterator[None]:
    """Enter it before the patch."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in KERNELS.items():
        library.impl(name, kernel, "CPU")
    with pytest.MonkeyPatch.context() as replaced:
        replaced.setattr("sdpa_tune.torch._internals.attention_kernel", attention)
        replaced.setattr("sdpa_tune.torch._back_ends.is_fused", lambda q, *_: q.dtype != torch.float64)
        replaced.setattr(
            "torch.nested._internal.sdpa._select_sdp_backend",
            lambda q, *_: (
                SDPBackend.EFFICIENT_ATTENTION if q.dtype == torch.float32 else SDPBackend.FLASH_ATTENTION
            ),
        )
        try:
            yield
        finally:
            library._destroy()
