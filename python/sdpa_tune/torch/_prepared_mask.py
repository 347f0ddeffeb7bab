"""`prepare_mask`: one copy and one scan of a mask for many calls."""

from itertools import product
from math import prod

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError
from sdpa_tune._problem import MASK, Description
from sdpa_tune.torch import _checks, _devices
from sdpa_tune.torch._attend import corner_of_bias
from sdpa_tune.torch._matrices import distinct_axes
from sdpa_tune.torch._snapshot import snapshot
from sdpa_tune.torch._tracing import is_plain


class PreparedMask:
    """A snapshot of a mask and what a scan found in it, from `prepare_mask` alone. Pass it as `attn_mask`."""

    __slots__ = ("_mask", "_stream", "_summary")

    def __init__(self, mask: Tensor, *, _summary: Tensor | None, _stream: int | None) -> None:
        # No caller has this tensor, so it cannot come to differ from its summary.
        self._mask = mask
        # A row of bytes for each matrix that is not broadcast.
        self._summary = _summary
        # That of the copy and the scan. None where they were traced, or are not on a GPU that we serve.
        self._stream = _stream

    @property
    def mask(self) -> Tensor:
        """The values that were prepared, in a new tensor each time. Changing it changes nothing here."""
        return _snapshot_of_any(self._open()[0])

    def __repr__(self) -> str:
        mask = self._mask
        return f"PreparedMask(shape={tuple(mask.shape)}, dtype={mask.dtype}, device={mask.device})"

    def __copy__(self) -> "PreparedMask":
        return self

    def __reduce__(self) -> tuple[object, tuple[Tensor]]:
        # A copy lies outside autograd's graph, and may be loaded by a release with other summaries.
        return prepare_mask, (self._mask.detach() if self._mask.requires_grad else self._mask,)

    def _is_of(self, mask: Tensor) -> bool:
        return torch.equal(mask, self._mask)

    def _open(self) -> tuple[Tensor, Tensor | None]:
        """The mask and its summary, for use on the current stream."""
        mask, summary = self._mask, self._summary
        if self._stream is None or torch.compiler.is_dynamo_compiling():
            return mask, summary
        # Stops the allocator from reusing either tensor before this stream is done with it.
        if _devices.current_stream(mask.get_device()) != self._stream:
            current = torch.cuda.current_stream(mask.device)
            mask.record_stream(current)
            if summary is not None:
                summary.record_stream(current)
        return mask, summary


def prepare_mask(mask: Tensor) -> PreparedMask:
    """Copies and scans a mask once, for all the calls that share it. Each would otherwise scan it again.

    The result serves as `attn_mask` wherever `mask` would. It is a snapshot: whatever happens to `mask`
    afterwards, calls see the values of now. Broadcast axes stay broadcast, and gradients reach `mask`.
    The work runs on the current stream: another stream must wait for it, as for any tensor.

    Nothing is scanned while PyTorch traces or transforms the call, or for a mask that we do not serve.

    Raises:
        InvalidInputError: for a mask that is neither boolean nor float16, bfloat16 or float32.
        torch.OutOfMemoryError: if the copy or the summary, of about a bit for each element, does not fit.
    """
    reason = _checks.form_obstacle("mask", mask) or _checks.place_obstacle(mask)
    if reason is None and mask.dtype != torch.bool and mask.dtype not in _checks.FLOATS:
        raise InvalidInputError(f"mask is {mask.dtype}; make it bool, float32 or the query's dtype")
    if reason is not None or not is_plain(mask):
        return PreparedMask(_snapshot_of_any(mask), _summary=None, _stream=None)
    stream, tracks = _devices.current_stream(mask.get_device()), torch.is_grad_enabled()
    # Autograd cannot save what was made under `inference_mode`, and a model may come back to it in training.
    with torch.inference_mode(False), torch.set_grad_enabled(tracks):
        copy = snapshot(mask)
        has_keys_to_skip = copy.numel() > 0 and copy.dim() > 0 and copy.shape[-1] > 1 and copy.stride(-1) != 0
        summary = _scan(copy, stream) if has_keys_to_skip else None
    return PreparedMask(copy, _summary=summary, _stream=stream)


def _snapshot_of_any(mask: Tensor) -> Tensor:
    if _checks.form_obstacle("mask", mask) is None:
        return snapshot(mask)
    # A causal bias stands for a rule, and has no values.
    return mask if corner_of_bias(mask, is_causal=False) else mask.clone()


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
