"""Refusals: of arguments that contradict each other, and of valid ones that we do not serve."""

from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError
from sdpa_tune.torch import _devices
from sdpa_tune.torch._internals import TRACING_TYPES, constant_while_compiling
from sdpa_tune.torch._operands import E4M3, INPUTS, TABLE, Inputs, dtype_of
from sdpa_tune.torch._options import Options
from sdpa_tune.torch._shapes import Sizes, axis_sizes, check_broadcasts, shape_of
from sdpa_tune.torch._tracing import PLAIN_TYPES

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
MAX_HEAD_DIM = 1024
SERVED_TYPES = PLAIN_TYPES + TRACING_TYPES
# What messages call the inputs whose names in the table are not the user's.
TITLES = {
    "k": "key",
    "v": "value",
    "mask": "attn_mask",
    "mask_summary": "the mask's summary",
    "seed": "the seed",
    "q_scales": "q_scale",
    "k_scales": "k_scale",
    "v_scales": "v_scale",
}


def obstacle(query: Any, key: Any, value: Any, mask: Any) -> str | None:
    """Why we do not serve a call on these tensors, if we do not. It ends the sentence "a tensor is"."""
    reason = (
        form_obstacle("query", query)
        or form_obstacle("key", key)
        or form_obstacle("value", value)
        or (None if mask is None else form_obstacle("attn_mask", mask))
        or place_obstacle(query)
    )
    if reason is None and value.dim() and key.dim():
        return width_obstacle(key.shape[-1]) or width_obstacle(value.shape[-1])
    return reason


def width_obstacle(head_dim: int) -> str | None:
    return f"of a head dim above {MAX_HEAD_DIM}" if head_dim > MAX_HEAD_DIM else None


def form_obstacle(name: str, tensor: Any) -> str | None:
    if type(tensor) not in SERVED_TYPES:
        if not hasattr(tensor, "__torch_function__"):
            raise InvalidInputError(f"{name} is a {type(tensor).__name__}; pass a tensor")
        return f"of the class {type(tensor).__name__}"
    return "nested or sparse" if tensor.is_nested or tensor.layout != torch.strided else None


def place_obstacle(tensor: Tensor) -> str | None:
    return _device_obstacle(tensor.device) or ("float64" if tensor.dtype == torch.float64 else None)


@constant_while_compiling
def _device_obstacle(device: torch.device) -> str | None:
    return _devices.obstacle(device)


def check_call(inputs: Inputs, options: Options) -> Sizes:
    query = inputs.q
    for name, tensor in zip(INPUTS, inputs, strict=True):
        if tensor is not None and tensor.device != query.device:
            raise on_other_device(TITLES.get(name, name), tensor, query)
    _check_dtypes(inputs, options)
    for name, length in (("query", options.max_len_q), ("key", options.max_len_k)):
        # A symbolic one may come from the data, and is checked when the call runs.
        if type(length) is int and length < 0:
            raise InvalidInputError(f"max_{name}_length is {length}; give a number from 0 up")
    sizes = axis_sizes(query.shape, inputs.k.shape, inputs.v.shape, options)
    if inputs.mask is not None:
        check_broadcasts("attn_mask", inputs.mask.shape, "the scores", shape_of("mask", sizes))
    for name, tensor in zip(INPUTS, inputs, strict=True):
        if tensor is not None and name != "mask_summary":
            dtype = TABLE[name].element
            if isinstance(dtype, torch.dtype):
                title, has_heads = TITLES.get(name, name), TABLE[name].axes != ("Sequences",)
                check_numbers(title, tensor.dtype, dtype)
                whole = "the dimensions up to the heads" if has_heads else "the dimensions before the heads"
                if options.sequences is not None:
                    whole = "the sequences and heads" if has_heads else "the sequences"
                check_broadcasts(title, tensor.shape, whole, shape_of(name, sizes))
    return sizes


def on_other_device(title: str, tensor: Tensor, query: Tensor) -> InvalidInputError:
    return InvalidInputError(
        f"query is on {query.device} and {title} is on {tensor.device}; move them to one device"
    )


def check_numbers(title: str, given: torch.dtype, read: torch.dtype) -> None:
    """For a small input, which is converted to the dtype that kernels read."""
    if read.is_floating_point and not given.is_floating_point:
        raise InvalidInputError(f"{title} is {given}; give floating-point numbers")
    if not read.is_floating_point and given not in (torch.int32, torch.int64):
        raise InvalidInputError(f"{title} is {given}; make it int32 or int64")


def _check_dtypes(inputs: Inputs, options: Options) -> None:
    dtype, key, value, mask = inputs.q.dtype, inputs.k, inputs.v, inputs.mask
    if dtype == E4M3 == key.dtype == value.dtype and options.allow_lowp_kv:
        dtype = dtype_of("out", inputs)
    elif dtype in FP8:
        raise InvalidInputError(
            f"query is {dtype}, key is {key.dtype} and value is {value.dtype}; use a 16-bit query, or give "
            f"all three as {E4M3} to sdpa_tune.torch.attention"
        )
    elif inputs.q_scales is not None or options.q_scale != 1:
        raise InvalidInputError(f"q_scale is for a query, key and value of {E4M3}, and query is {dtype}")
    lowp = key.dtype == value.dtype and key.dtype in FP8
    if not (dtype == key.dtype == value.dtype or (lowp and options.allow_lowp_kv)):
        remedy = "pass allow_lowp_kv=True to sdpa_tune.torch.attention" if lowp else "cast them to one dtype"
        raise InvalidInputError(f"query is {dtype}, key is {key.dtype} and value is {value.dtype}; {remedy}")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        raise InvalidInputError(
            f"attn_mask is {mask.dtype} and query is {inputs.q.dtype}; make the mask bool, float32 or {dtype}"
        )
    if dtype not in FLOATS and dtype != torch.float64:
        raise InvalidInputError(f"query is {dtype}; use float16, bfloat16 or float32")
    has_scales = inputs.k_scales is not None or inputs.v_scales is not None
    if not lowp and (has_scales or (options.k_scale, options.v_scale) != (1, 1)):
        raise InvalidInputError(f"k_scale and v_scale are for float8 keys and values, and key is {key.dtype}")
