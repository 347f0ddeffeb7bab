"""`scaled_dot_product_attention`. All that shapes and options decide is worked out once and kept."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sdpa_tune import _native
from sdpa_tune._errors import InvalidInputError, OutOfMemoryError, UnsupportedError
from sdpa_tune.torch import _checks
from sdpa_tune.torch._geometry import Geometry, K, V, geometry
from sdpa_tune.torch._matrices import first_matrices
from sdpa_tune.torch._prepared_mask import PreparedMask
from sdpa_tune.torch._runtimes import runtime

MAX_CALLS = 4096
NO_SUMMARY = (0, 0)


class Options(NamedTuple):
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    allow_lowp_kv: bool
    k_scale: float
    v_scale: float
    has_summary: bool


class Call(NamedTuple):
    geometry: Geometry
    # None where the result is all zeros.
    plan: _native.Plan | None
    device: int
    workspace_bytes: int
    # Of Q, K, V, the output and the mask.
    element_bytes: tuple[int, ...]
    # Where each run of the plan starts in a prepared mask's summary. None where it reads none.
    first_matrices: list[int] | None


_calls: dict[object, Call] = {}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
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

    Calls that share a mask can share its scan: see `prepare_mask`.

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
    prepared = summary = None
    if isinstance(attn_mask, PreparedMask):
        prepared = attn_mask
        attn_mask, summary = prepared._unchanged()
    scale = None if scale is None else float(scale)
    lowp = (bool(allow_lowp_kv), float(k_scale), float(v_scale))
    options = (bool(is_causal), scale, bool(enable_gqa), *lowp, summary is not None)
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
        call = _calls.get(signature)
        if call is None:
            call = _plan_call(query, key, value, attn_mask, Options(*options))
            if len(_calls) >= MAX_CALLS:
                _calls.clear()
            _calls[signature] = call
        layout, plan, device, workspace_bytes, element_bytes, firsts = call

        out = query.new_empty_strided(layout.out_shape, layout.out_strides)
        if plan is None:
            return out.zero_()
        # PyTorch's allocator hands this out again only to later work on the same stream.
        workspace = query.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        scratch = 0 if workspace is None else workspace.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(device)
        addresses = (q, k, v, out.data_ptr(), mask)
        if prepared is not None:
            prepared._keep_for(stream)
        if not layout.outer:
            plan.run(stream, addresses, scratch, _summary_part(summary, firsts, 0))
            return out
        for index, offsets in enumerate(layout.offsets()):
            parts = zip(addresses, offsets, element_bytes, strict=True)
            starts = tuple(start + offset * size for start, offset, size in parts)
            plan.run(stream, starts, scratch, _summary_part(summary, firsts, index))
        return out
    except OutOfMemoryError as cause:
        raise torch.OutOfMemoryError(str(cause)) from cause


def _summary_part(summary: Tensor | None, firsts: list[int] | None, run: int) -> tuple[int, int]:
    """The address at which a run's part of the summary starts, and the bytes from there on."""
    if summary is None or firsts is None:
        return NO_SUMMARY
    offset = firsts[run] * summary.stride(0)
    return summary.data_ptr() + offset, summary.numel() - offset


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


def _plan_call(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Call:
    _checks.check_plain(query, key, value, mask)
    _checks.check_devices(query, key, value, mask)
    _checks.check_dtypes(query, key, value, mask, options.allow_lowp_kv)
    lowp_kv = (str(key.dtype), options.k_scale, options.v_scale) if key.dtype != query.dtype else None
    if lowp_kv is None and (options.k_scale, options.v_scale) != (1, 1):
        raise InvalidInputError(f"k_scale and v_scale are for float8 keys and values, and key is {key.dtype}")
    layout = geometry(query, key, value, mask, options.enable_gqa)
    firsts = first_matrices(layout, mask) if mask is not None and options.has_summary else None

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
            mask_prepared=firsts is not None,
            causal=options.is_causal,
            scale=options.scale,
            lowp_kv=lowp_kv,
        )
    if not query.is_cuda:
        raise UnsupportedError(f"query is on {query.device}, which is no CUDA device; {_checks.USE_PYTORCH}")
    device = query.get_device()
    plan = None if problem is None else runtime(device).plan(problem)
    return Call(layout, plan, device, 0 if plan is None else plan.workspace_bytes, element_bytes, firsts)
