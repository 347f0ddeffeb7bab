"""Attention on PyTorch's tensors, streams and memory. Importing this touches no GPU."""

from sdpa_tune.torch._attention import scaled_dot_product_attention
from sdpa_tune.torch._prepared_mask import PreparedMask, prepare_mask

__all__ = ["PreparedMask", "prepare_mask", "scaled_dot_product_attention"]
