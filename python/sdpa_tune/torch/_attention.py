"""`scaled_dot_product_attention`. All that shapes and options decide is worked out once and kept."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sdpa_tune import _native
from sdpa_tune._errors import InvalidInputError, OutOfMemoryError, UnsupportedError
from sdpa_tune.torch import _checks
from sdpa_tune.torch._geometry import Geometry, K, V, geometry

MAX_PREPARED = 4096


class Options(NamedTuple):
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    allow_lowp_kv: bool
    k_scale: float
    v_scale: float


class Prepared(NamedTuple):
    geometry: Geometry
    # None where the result is all zeros.
    plan: _native.Plan | None
    device: int
    workspace_bytes: int
    # Of Q, K, V, the output and the mask.
    element_bytes: tuple[int, ...]


_prepared: dict[object, Prepared] = {}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    allow_lowp_kv: bool = False,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Tensor:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, as in `torch.nn.functional`.

    It runs on the current stream and copies no input, whatever its strides. The output's axes lie
    in memory in the order of the query's. A row that sees no key is zeros, and `is_causal` and
    `attn_mask` may be given together. The first call of a kind compiles a kernel, in seconds.

    With `allow_lowp_kv`, `key` and `value` may be float8 under a 16-bit `query`, and stand for
    their elements times `k_scale` and `v_scale`.

    Raises:
        InvalidInputError: for arguments that contradict each other. It is a `ValueError` and a
            `RuntimeError`.
        UnsupportedError: for gradients, dropout, float64, tensor subclasses and other devices.
        torch.OutOfMemoryError: if the output or the workspace does not fit.
    """
    if dropout_p != 0:
        _checks.refuse_dropout(dropout_p)
    scale = None if scale is None else float(scale)
    options = (bool(is_causal), scale, bool(enable_gqa), bool(allow_lowp_kv), float(k_scale), float(v_scale))
    try:
        q, k, v = query.data_ptr(), key.data_ptr(), value.data_ptr()
        mask = 0 if attn_mask is None else attn_mask.data_ptr()
        mask_traits = None if attn_mask is None else _traits(attn_mask, mask)
        signature = (_traits(query, q), _traits(key, k), _traits(value, v), mask_traits, options)
    except (AttributeError, RuntimeError, TypeError):
        _checks.check_plain(query, key, value, attn_mask)
        raise
    needs_grad = query.requires_grad or key.requires_grad or value.requires_grad
    if needs_grad or (attn_mask is not None and attn_mask.requires_grad) or forward_ad._current_level >= 0:
        _checks.check_no_derivative(query, key, value, attn_mask)

    try:
        prepared = _prepared.get(signature)
        if prepared is None:
            prepared = _prepare(query, key, value, attn_mask, Options(*options))
            if len(_prepared) >= MAX_PREPARED:
                _prepared.clear()
            _prepared[signature] = prepared
        layout, plan, device, workspace_bytes, element_bytes = prepared

        out = query.new_empty_strided(layout.out_shape, layout.out_strides)
        if plan is None:
            return out.zero_()
        # PyTorch's allocator hands this out again only to later work on the same stream.
        workspace = query.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        scratch = 0 if workspace is None else workspace.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(device)
        addresses = (q, k, v, out.data_ptr(), mask)
        if not layout.outer:
            plan.run(stream, addresses, scratch)
            return out
        for offsets in layout.offsets():
            parts = zip(addresses, offsets, element_bytes, strict=True)
            plan.run(stream, tuple(start + offset * size for start, offset, size in parts), scratch)
        return out
    except OutOfMemoryError as cause:
        raise torch.OutOfMemoryError(str(cause)) from cause


def _traits(tensor: Tensor, address: int) -> object:
    """All of a tensor that a plan or a refusal depends on."""
    return (
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.is_neg(),
        address & 15,
    )


def _prepare(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Prepared:
    _checks.check_plain(query, key, value, mask)
    _checks.check_devices(query, key, value, mask)
    _checks.check_dtypes(query, key, value, mask, options.allow_lowp_kv)
    lowp_kv = (str(key.dtype), options.k_scale, options.v_scale) if key.dtype != query.dtype else None
    if lowp_kv is None and (options.k_scale, options.v_scale) != (1, 1):
        raise InvalidInputError(f"k_scale and v_scale are for float8 keys and values, and key is {key.dtype}")
    layout = geometry(query, key, value, mask, options.enable_gqa)

    # An output from PyTorch's allocator is aligned.
    starts = [0 if tensor is None else tensor.data_ptr() for tensor in (query, key, value, None, mask)]
    element_bytes = tuple(1 if it is None else it.element_size() for it in (query, key, value, query, mask))
    # Only the low bits of an address count, and each call of a loop may change them.
    for axis in layout.outer:
        starts = [
            at | stride * size for at, stride, size in zip(starts, axis.strides, element_bytes, strict=True)
        ]
    problem = None
    if all(layout.out_shape) and key.shape[-2]:
        problem = _native.Problem(
            dtype=str(query.dtype),
            q_shape=(layout.batch.size, layout.heads.size, query.shape[-2], query.shape[-1]),
            heads_kv=(layout.heads.sizes[K], layout.heads.sizes[V]),
            len_k=key.shape[-2],
            head_dim_v=value.shape[-1],
            layouts=[(layout.strides(operand), start) for operand, start in enumerate(starts)],
            mask_dtype=None if mask is None else str(mask.dtype),
            causal=options.is_causal,
            scale=options.scale,
            lowp_kv=lowp_kv,
        )
    if not query.is_cuda:
        raise UnsupportedError(f"query is on {query.device}, which is no CUDA device; {_checks.USE_PYTORCH}")
    device = query.get_device()
    plan = None if problem is None else _runtime(device).plan(problem)
    return Prepared(layout, plan, device, 0 if plan is None else plan.workspace_bytes, element_bytes)


@cache
def _runtime(device: int) -> _native.Runtime:
    return _native.Runtime(device)
