"""Attention on PyTorch's tensors, streams and memory. Importing this touches no GPU."""

from sdpa_tune.torch._attention import attention, scaled_dot_product_attention
from sdpa_tune.torch._family import kernel_family
from sdpa_tune.torch._multi_head import multi_head_attention_forward
from sdpa_tune.torch._patch import Patch, patch
from sdpa_tune.torch._prepared_mask import PreparedMask, prepare_mask
from sdpa_tune.torch._stats import Stats, stats

__all__ = [
    "Patch",
    "PreparedMask",
    "Stats",
    "attention",
    "kernel_family",
    "multi_head_attention_forward",
    "patch",
    "prepare_mask",
    "scaled_dot_product_attention",
    "stats",
]
