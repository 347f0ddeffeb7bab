"""`prepare_mask`: one scan of a mask for many calls."""

from itertools import product
from math import prod

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError
from sdpa_tune._problem import MASK, Description
from sdpa_tune.torch import _checks, _devices
from sdpa_tune.torch._matrices import distinct_axes
from sdpa_tune.torch._tracing import is_plain


class PreparedMask:
    """A mask and what a scan found in it, from `prepare_mask` alone. Pass it as `attn_mask`."""

    __slots__ = ("_mask", "_state", "_stream", "_summary")

    def __init__(self, mask: Tensor, *, _summary: Tensor | None, _stream: int | None) -> None:
        self._mask = mask
        # A row of bytes for each matrix that is not broadcast.
        self._summary = _summary
        # That of the scan. None where there was none to make.
        self._stream = _stream
        self._state = None if _stream is None else _state(mask)

    @property
    def mask(self) -> Tensor:
        """The tensor that was prepared. It is not a copy."""
        return self._mask

    def __repr__(self) -> str:
        mask = self._mask
        return f"PreparedMask(shape={tuple(mask.shape)}, dtype={mask.dtype}, device={mask.device})"

    def __reduce__(self) -> tuple[object, tuple[Tensor]]:
        # A copy lies elsewhere, and may be loaded by a release with other summaries.
        return prepare_mask, (self._mask,)

    def _is_of(self, mask: Tensor) -> bool:
        """Whether `mask` is what was prepared, unchanged as far as PyTorch knows."""
        return _state(mask) == self._state

    def _open(self) -> tuple[Tensor, Tensor | None]:
        """The mask and its summary, for a call on the current stream."""
        mask, summary = self._mask, self._summary
        if self._stream is None or torch.compiler.is_dynamo_compiling():
            return mask, summary
        if not self._is_of(mask):
            raise InvalidInputError(
                "attn_mask, or a tensor that shares its memory, was changed in place after prepare_mask; "
                "prepare it again, or pass the tensor itself"
            )
        # Stops the allocator from reusing either tensor before this stream is done with it.
        if _devices.current_stream(mask.get_device()) != self._stream:
            current = torch.cuda.current_stream(mask.device)
            mask.record_stream(current)
            if summary is not None:
                summary.record_stream(current)
        return mask, summary


def prepare_mask(mask: Tensor) -> PreparedMask:
    """Scans a mask once, for all the calls that share it. Each would otherwise scan it again.

    The result serves as `attn_mask` wherever `mask` would, and gives the same bits. The scan runs on
    the current stream: another stream must wait for it, as for any tensor.

    The mask is not copied and must not change afterwards. A call refuses one whose version counter
    shows that it did. Tensors made under `torch.inference_mode` have no such counter, and compiled
    code does not look at it.

    Nothing is scanned while PyTorch traces or transforms the call, or for a mask that we do not serve.

    Raises:
        InvalidInputError: for a mask that is neither boolean nor float16, bfloat16 or float32.
        torch.OutOfMemoryError: if the summary does not fit. It takes about a bit for each element.
    """
    reason = _checks.form_obstacle("mask", mask) or _checks.place_obstacle(mask)
    if reason is None and mask.dtype != torch.bool and mask.dtype not in _checks.FLOATS:
        raise InvalidInputError(f"mask is {mask.dtype}; make it bool, float32 or the query's dtype")
    if reason is not None or not is_plain(mask):
        return PreparedMask(mask, _summary=None, _stream=None)
    stream = _devices.current_stream(mask.get_device())
    has_keys_to_skip = mask.numel() > 0 and mask.dim() > 0 and mask.shape[-1] > 1 and mask.stride(-1) != 0
    return PreparedMask(mask, _summary=_scan(mask, stream) if has_keys_to_skip else None, _stream=stream)


def _state(mask: Tensor) -> object:
    version = None if mask.is_inference() else mask._version
    return version, mask.data_ptr(), mask.shape, mask.stride(), mask.dtype


def _scan(mask: Tensor, stream: int) -> Tensor | None:
    axes = distinct_axes(mask)
    *outer, batch, heads = [(1, 0)] * (2 - len(axes)) + list(axes)
    has_rows = mask.dim() > 1 and mask.stride(-2) != 0
    rows = (mask.shape[-2], mask.stride(-2)) if has_rows else (1, 0)
    sizes, strides = zip(batch, heads, rows, (mask.shape[-1], mask.stride(-1)), strict=True)
    # Only the mask matters to a scan, so the other tensors are empty.
    problem = Description(
        dtype=str(mask.dtype if mask.is_floating_point() else torch.float32),
        q_shape=(*sizes[:3], 0),
        heads_kv=(1, 1),
        len_k=sizes[3],
        head_dim_v=0,
        layouts=[((0, 0, 0, 0), 0)] * MASK + [(strides, mask.element_size())],
        mask_dtype=str(mask.dtype),
        mask_prepared=True,
    )
    scan = _devices.plan_mask_scan(mask.get_device(), problem)
    if not scan.summary_bytes:
        return None
    shape = (prod(size for size, _ in axes), scan.summary_bytes // (batch[0] * heads[0]))
    summary = mask.new_empty(shape, dtype=torch.uint8)
    for index, steps in enumerate(product(*(range(0, size * stride, stride) for size, stride in outer))):
        start = mask.data_ptr() + sum(steps) * mask.element_size()
        scan.run(stream, start, summary.data_ptr() + index * scan.summary_bytes)
    return summary
