"""`prepare_mask`: one copy and one scan of a mask for many calls."""

import torch
from torch import Tensor

from sdpa_tune._errors import InvalidInputError
from sdpa_tune.torch import _calls, _checks, _devices
from sdpa_tune.torch._attend import corner_of_bias
from sdpa_tune.torch._snapshot import snapshot
from sdpa_tune.torch._summary import has_keys_to_skip, plan_scan
from sdpa_tune.torch._tracing import is_plain


class PreparedMask:
    """A snapshot of a mask and what a scan found in it, from `prepare_mask` alone. Pass it as `attn_mask`."""

    __slots__ = ("_mask", "_stream", "_summary")

    def __init__(self, mask: Tensor, *, _summary: Tensor | None, _stream: int | None) -> None:
        # No caller has this tensor, so it cannot come to differ from its summary.
        self._mask = mask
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
        summary = _calls.planned(plan_scan, (copy,))(copy) if has_keys_to_skip(copy) else None
    return PreparedMask(copy, _summary=summary, _stream=stream)


def _snapshot_of_any(mask: Tensor) -> Tensor:
    if _checks.form_obstacle("mask", mask) is None:
        return snapshot(mask)
    # A causal bias stands for a rule, and has no values.
    return mask if corner_of_bias(mask, is_causal=False) else mask.clone()
