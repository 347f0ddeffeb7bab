"""Attention on PyTorch's tensors, streams and memory. Importing this touches no GPU."""

from sdpa_tune.torch._attention import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
