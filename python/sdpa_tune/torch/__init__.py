"""Attention on PyTorch's tensors, streams and memory. Importing this touches no GPU."""

from sdpa_tune.torch._attention import attention, scaled_dot_product_attention
from sdpa_tune.torch._cache import attention_with_cache
from sdpa_tune.torch._family import kernel_family
from sdpa_tune.torch._flex import flex_attention
from sdpa_tune.torch._invariance import invariant
from sdpa_tune.torch._merge import merge_attention
from sdpa_tune.torch._multi_head import multi_head_attention_forward
from sdpa_tune.torch._patch import Patch, patch
from sdpa_tune.torch._prepared_mask import PreparedMask, prepare_mask
from sdpa_tune.torch._schedule import make_schedule
from sdpa_tune.torch._stats import Stats, stats

__all__ = [
    "Patch",
    "PreparedMask",
    "Stats",
    "attention",
    "attention_with_cache",
    "flex_attention",
    "invariant",
    "kernel_family",
    "make_schedule",
    "merge_attention",
    "multi_head_attention_forward",
    "patch",
    "prepare_mask",
    "scaled_dot_product_attention",
    "stats",
]
