"""Reads the arguments that several public functions have."""

from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError

# A side that reaches this far is open.
MAX_WINDOW = 1 << 31


def read_scale(scale: Any, query: Tensor) -> tuple[float, Tensor | None]:
    """As a number and a tensor. Like PyTorch, it takes a lone element on the CPU for a number."""
    if isinstance(scale, Tensor) and (scale.device == query.device or not scale.is_cpu or scale.numel() != 1):
        return 1.0, scale
    return float(scale), None


def read_window(window: Any) -> tuple[int, int]:
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    sides: list[Any] = [MAX_WINDOW if keys is None else keys for keys in window] if is_pair else [None]
    if not all(isinstance(keys, (int, torch.SymInt)) and keys >= 0 for keys in sides):
        raise InvalidInputError(
            f"window is {window!r}; give (keys before, keys after), each an integer from 0 up or None"
        )
    before, after = [min(+keys, MAX_WINDOW) for keys in sides]  # the sign makes a bool an int
    return before, after


def read_chunk(chunk: Any) -> int:
    if not isinstance(chunk, (int, torch.SymInt)) or chunk < 1:
        raise InvalidInputError(f"chunk is {chunk!r}; give a number of keys from 1 up")
    keys: Any = chunk
    return int(min(keys, MAX_WINDOW))
