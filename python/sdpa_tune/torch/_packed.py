"""Reads the arguments that make a batch a packed one."""

import operator
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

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


def read_length(name: str, length: Any) -> int | None:
    # No tensor has so many rows.
    if length is None or (type(length) is int and not is_compiling() and length >> 31 > 0):
        return None
    if isinstance(length, (int, torch.SymInt)):
        whole: Any = length
        # The sign makes a bool an int. `int` would tie a compiled graph to the value.
        return cast(int, +whole)
    if isinstance(length, Tensor) and is_compiling():
        # Reading it would break the graph, and no result depends on a bound that holds.
        return None
    try:
        # For a tensor on the GPU, this waits for it.
        return operator.index(length)
    except TypeError:
        raise InvalidInputError(f"max_{name}_length is {length!r}; give a whole number") from None
