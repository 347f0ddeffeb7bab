"""`prepare_mask`: one scan of a mask for many calls."""

from itertools import product
from math import prod

import torch
from torch import Tensor

from sdpa_tune import _native
from sdpa_tune._errors import InvalidInputError, OutOfMemoryError
from sdpa_tune.torch import _checks
from sdpa_tune.torch._geometry import MASK
from sdpa_tune.torch._matrices import distinct_axes
from sdpa_tune.torch._runtimes import runtime


class PreparedMask:
    """A mask and what a scan found in it, from `prepare_mask`. Pass it as `attn_mask`."""

    __slots__ = ("_mask", "_state", "_stream", "_summary")

    def __init__(self, mask: Tensor, summary: Tensor | None, stream: int) -> None:
        self._mask = mask
        # A row of bytes for each matrix that is not broadcast.
        self._summary = summary
        self._stream = stream
        self._state = _state(mask)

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

    def _unchanged(self) -> tuple[Tensor, Tensor | None]:
        """The mask and its summary."""
        if _state(self._mask) != self._state:
            raise InvalidInputError(
                "attn_mask, or a tensor that shares its memory, was changed in place after prepare_mask; "
                "prepare it again, or pass the tensor itself"
            )
        return self._mask, self._summary

    def _keep_for(self, stream: int) -> None:
        """Stops the allocator from reusing either tensor before the current stream is done with it."""
        if stream != self._stream:
            current = torch.cuda.current_stream(self._mask.device)
            self._mask.record_stream(current)
            if self._summary is not None:
                self._summary.record_stream(current)


def prepare_mask(mask: Tensor) -> PreparedMask:
    """Scans a mask once, for all the calls that share it. Each would otherwise scan it again.

    The result serves as `attn_mask` wherever `mask` would, and gives the same bits. The scan runs on
    the current stream: another stream must wait for it, as for any tensor.

    The mask is not copied and must not change afterwards. A call refuses one whose version counter
    shows that it did. Tensors made under `torch.inference_mode` have no such counter.

    Raises:
        InvalidInputError: for a mask that is neither boolean nor float16, bfloat16 or float32.
        UnsupportedError: for float64, tensor subclasses and other devices.
        torch.OutOfMemoryError: if the summary does not fit. It takes about a bit for each element.
    """
    _checks.check_lone_mask(mask)
    stream = torch._C._cuda_getCurrentRawStream(mask.get_device())
    has_keys_to_skip = mask.numel() > 0 and mask.dim() > 0 and mask.shape[-1] > 1 and mask.stride(-1) != 0
    try:
        return PreparedMask(mask, _scan(mask, stream) if has_keys_to_skip else None, stream)
    except OutOfMemoryError as cause:
        raise torch.OutOfMemoryError(str(cause)) from cause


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
    problem = _native.Problem(
        dtype=str(mask.dtype if mask.is_floating_point() else torch.float32),
        q_shape=(*sizes[:3], 0),
        heads_kv=(1, 1),
        len_k=sizes[3],
        head_dim_v=0,
        layouts=[((0, 0, 0, 0), 0)] * MASK + [(strides, mask.element_size())],
        mask_dtype=str(mask.dtype),
        mask_prepared=True,
        causal=False,
        scale=None,
        lowp_kv=None,
    )
    scan = runtime(mask.get_device()).plan_mask_scan(problem)
    if not scan.summary_bytes:
        return None
    shape = (prod(size for size, _ in axes), scan.summary_bytes // (batch[0] * heads[0]))
    summary = mask.new_empty(shape, dtype=torch.uint8)
    for index, steps in enumerate(product(*(range(0, size * stride, stride) for size, stride in outer))):
        start = mask.data_ptr() + sum(steps) * mask.element_size()
        scan.run(stream, start, summary.data_ptr() + index * scan.summary_bytes)
    return summary
