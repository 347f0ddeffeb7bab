"""Attention kernels for NVIDIA GPUs, generated and tuned for each shape.

See `sdpa_tune.torch`, or for FlashAttention's interfaces `sdpa_tune.flash_attn` and `sdpa_tune.flash_attn_3`.
"""

from sdpa_tune._errors import Error, InvalidInputError, UnsupportedError
from sdpa_tune._native import __version__

__all__ = ["Error", "InvalidInputError", "UnsupportedError", "__version__"]
