"""Reads the arguments that make a batch a packed one."""

from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError


def count_sequences(query: Tensor, key: Tensor, value: Tensor, query_offsets: Any, key_offsets: Any) -> int:
    if not query.dim() == key.dim() == value.dim() == 3:
        raise InvalidInputError(
            f"query is {tuple(query.shape)}, key is {tuple(key.shape)} and value is {tuple(value.shape)}; "
            "a packed batch has each as (tokens, heads, dim)"
        )
    if query_offsets.dim() != 1 or query_offsets.shape[0] == 0 or key_offsets.shape != query_offsets.shape:
        raise InvalidInputError(
            f"query_offsets is {tuple(query_offsets.shape)} and key_offsets is {tuple(key_offsets.shape)}; "
            "give each the start of every sequence, and then the end of the last"
        )
    count: int = query_offsets.shape[0] - 1
    return count


def read_length(name: str, length: Any) -> int:
    if not isinstance(length, (int, torch.SymInt)):
        if not hasattr(length, "__index__"):
            raise InvalidInputError(f"max_{name}_length is {length!r}; give a whole number")
        # For a tensor on the GPU, this waits for it.
        length = int(length)
    # A symbolic one may come from the data, and is checked when the call runs.
    if type(length) is int and length < 0:
        raise InvalidInputError(f"max_{name}_length is {length}; give a number from 0 up")
    whole: int = +length
    return whole
