"""`make_schedule`."""

from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _calls, _checks, _devices, _invariance, _launch
from sdpa_tune.torch._arguments import read_window
from sdpa_tune.torch._cache_planning import small_copies
from sdpa_tune.torch._launch import Allocation
from sdpa_tune.torch._operands import Tensors, named

_LENGTHS = ("key_lengths", "query_offsets", "query_lengths", "key_starts")
# More than a step of any model has. It keeps a schedule within a few MiB, however large the stated maximum.
_MOST_TOKENS = 1 << 24
_MOST_KEYS = 1 << 29


def make_schedule(
    key_lengths: Tensor,
    heads: int,
    heads_kv: int,
    max_query_length: int | None = None,
    *,
    query_offsets: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
) -> Tensor:
    """Divides a step's work once, for every layer's `attention_with_cache`. It can be captured in a graph.

    The schedule serves calls with as many sequences and heads, whatever their head dims and options, for as
    long as each sequence keeps its number of queries. With any other, all results are NaN. Other key lengths
    or windows only cost speed. Make it under `invariant` just if the calls are.

    Args:
        max_query_length: the queries of each sequence, by default 1. With `query_offsets` it is required, as
            the most that one may have.
        window: as the calls have it. With `is_causal`, give 0 keys after.

    Returns:
        Some int32, whose number depends only on the sizes.
    """
    if max_query_length is None and query_offsets is not None:
        raise InvalidInputError("query_offsets is given with no max_query_length; give that of the calls too")
    # Its size depends on the GPU, so a compiled graph breaks here.
    make = torch.compiler.disable(_make) if torch.compiler.is_dynamo_compiling() else _make
    tensors = (key_lengths, query_offsets, query_lengths, key_starts)
    schedule: Tensor = make(
        tensors, (heads, heads_kv, 1 if max_query_length is None else max_query_length), window
    )
    return schedule


def _make(tensors: tuple[Any, ...], sizes: tuple[int, int, int], window: Any) -> Any:
    for name, tensor in ({"key_lengths": None} | named(_LENGTHS, tensors)).items():
        if reason := _checks.form_obstacle(name, tensor) or _checks.place_obstacle(tensors[0]):
            raise UnsupportedError(f"{name} is {reason}, which sdpa-tune does not serve")
    if not all(isinstance(it, int) and it >= 0 for it in sizes):
        raise InvalidInputError(f"heads, heads_kv and max_query_length are {sizes}; give whole numbers")
    window = None if window is None else read_window(window)
    run = _calls.planned(_plan, tensors, *sizes, window, _invariance.is_on)
    return run(tensors)[0]


def _plan(
    tensors: Tensors, heads: int, heads_kv: int, queries: int, window: Any, is_invariant: bool
) -> _launch.Run:
    given = named(_LENGTHS, tensors)
    device, sequences = given["key_lengths"].device, given["key_lengths"].numel()
    for name, tensor in given.items():
        _checks.check_numbers(name, tensor.dtype, torch.int32)
        wanted = (sequences + (name == "query_offsets"),)
        if tensor.shape != wanted or tensor.device != device:
            raise InvalidInputError(
                f"{name} is {tuple(tensor.shape)} on {tensor.device}; give it as {wanted} on {device}"
            )
    # No tensor of this call has an element.
    call: dict[str, Any] = {
        "dtype": "bf16",
        "shape": [sequences, heads, queries, 0],
        "heads_k": heads_kv,
        "heads_v": heads_kv,
        "len_k": _MOST_KEYS,
        "cache": True,
        "invariant": is_invariant,
    }
    call |= {name: True for name in given if name != "query_offsets"}
    if "query_offsets" in given:
        tokens = min(sequences * queries, _MOST_TOKENS)
        call |= {"shape": [1, heads, tokens, 0], "sequences": sequences, "max_len_q": queries}
    if window is not None:
        call["window"] = window
    index = given["key_lengths"].get_device()
    scheduler = _devices.plan_scheduler(index, call, list(given))
    outputs = {"schedule": Allocation((scheduler.schedule_bytes // 4,), (1,), torch.int32)}
    return _launch.runner(scheduler, ["schedule", *given], index, _LENGTHS, outputs, small_copies(given))
