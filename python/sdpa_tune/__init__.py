"""Attention kernels for NVIDIA GPUs, generated and tuned for each shape. See `sdpa_tune.torch`."""

from sdpa_tune._errors import Error, InvalidInputError, UnsupportedError
from sdpa_tune._native import __version__

__all__ = ["Error", "InvalidInputError", "UnsupportedError", "__version__"]
