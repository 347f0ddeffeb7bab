"""Attention on PyTorch's tensors, streams and memory. Importing this touches no GPU."""

from sdpa_tune.torch._attention import attention, scaled_dot_product_attention
from sdpa_tune.torch._family import kernel_family
from sdpa_tune.torch._prepared_mask import PreparedMask, prepare_mask
from sdpa_tune.torch._stats import Stats, stats

__all__ = [
    "PreparedMask",
    "Stats",
    "attention",
    "kernel_family",
    "prepare_mask",
    "scaled_dot_product_attention",
    "stats",
]
