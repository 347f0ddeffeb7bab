"""Refusals that do not depend on shapes."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sdpa_tune._errors import InvalidInputError, UnsupportedError

NAMES = ("query", "key", "value", "attn_mask")
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
USE_PYTORCH = "use torch.nn.functional.scaled_dot_product_attention for this call"


def check_plain(*tensors: object) -> None:
    """Each of Q, K, V and the mask is memory that holds its values."""
    for name, tensor in zip(NAMES, tensors, strict=True):
        if tensor is not None or name != "attn_mask":
            _check_plain(name, tensor)


def _check_plain(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidInputError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise UnsupportedError(f"{name} is a {type(tensor).__name__}, a tensor subclass; {USE_PYTORCH}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise UnsupportedError(f"{name} is nested or sparse; {USE_PYTORCH}")
    if tensor.is_neg():
        raise UnsupportedError(f"{name} is a lazily negated view; call resolve_neg() on it")
    try:
        tensor.data_ptr()
    except RuntimeError as cause:
        raise UnsupportedError(f"{name} has no memory, as under torch.func; {USE_PYTORCH}") from cause


def check_lone_mask(mask: Tensor) -> None:
    """Some call could take this mask."""
    _check_plain("mask", mask)
    if mask.dtype == torch.float64:
        raise UnsupportedError(f"mask is {mask.dtype}; cast it to float32")
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise InvalidInputError(f"mask is {mask.dtype}; make it bool, float32 or the query's dtype")
    if not mask.is_cuda:
        raise UnsupportedError(f"mask is on {mask.device}, which is no CUDA device; move it to the query's")


def check_devices(query: Tensor, *others: Tensor | None) -> None:
    for name, tensor in zip(NAMES[1:], others, strict=True):
        if tensor is not None and tensor.device != query.device:
            raise InvalidInputError(
                f"query is on {query.device} and {name} is on {tensor.device}; move them to one device"
            )


def check_dtypes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, allow_lowp_kv: bool) -> None:
    dtype = query.dtype
    lowp = key.dtype == value.dtype and key.dtype in FP8
    if not (dtype == key.dtype == value.dtype or (lowp and allow_lowp_kv)):
        remedy = "pass allow_lowp_kv=True" if lowp else "cast them to one dtype"
        raise InvalidInputError(f"query is {dtype}, key is {key.dtype} and value is {value.dtype}; {remedy}")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        raise InvalidInputError(
            f"attn_mask is {mask.dtype} and query is {dtype}; make the mask bool, float32 or query's dtype"
        )
    if dtype == torch.float64:
        raise UnsupportedError(f"query is {dtype}; {USE_PYTORCH}")
    if dtype not in FLOATS:
        raise InvalidInputError(f"query is {dtype}; use float16, bfloat16 or float32")


def refuse_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise InvalidInputError(f"dropout_p is {dropout_p}; give a probability from 0 to 1")
    raise UnsupportedError(f"dropout_p is {dropout_p}, and sdpa-tune has no dropout; {USE_PYTORCH}")


def check_no_derivative(*tensors: Tensor | None) -> None:
    """Without this, the result would silently drop out of the graph."""
    for name, tensor in zip(NAMES, tensors, strict=True):
        if tensor is None:
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{name} needs a gradient, and sdpa-tune computes only the forward pass; "
                f"call it under torch.no_grad(), or {USE_PYTORCH}"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise UnsupportedError(f"{name} has a forward-mode tangent; {USE_PYTORCH}")
