"""Adds each call that is planned to a suite, with the patterns that are most like its mask and lengths."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from sdpa_tune._errors import Error
from sdpa_tune._native import Recorder, Runs
from sdpa_tune.torch import _planning
from sdpa_tune.torch._operands import Inputs

SAMPLED_ROWS = 64


def record_to(path: Path) -> None:
    """Each call is written when it is first seen, so a program that is killed loses none."""
    recorder = Recorder(path)
    # Lookup cannot tell masks apart by their contents, so the first of each kind stands for all.
    patterns: dict[object, str] = {}

    def observe(runs: Runs, inputs: Inputs, get_mask: Callable[[], Tensor]) -> None:
        pattern = None
        if (layout := runs.layout("mask")) and all(layout[0]) and (mask := get_mask()).numel():
            sizes, strides = layout
            kind = (mask.dtype, *(stride == 0 for stride in strides[1:]), *map(_power_of_two, sizes[2:]))
            pattern = patterns.get(kind) or patterns.setdefault(kind, _pattern(mask, sizes, strides))
        try:
            recorder.add(runs, pattern, _read(inputs.key_offsets))
        except Error as cause:
            warnings.warn(str(cause), RuntimeWarning, stacklevel=1)

    _planning.observers.append(observe)


def _is_readable(tensor: Tensor) -> bool:
    """Reading waits for the GPU, which would end the capture of a graph."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _read(offsets: Tensor | None) -> list[int]:
    return offsets.flatten().tolist() if offsets is not None and _is_readable(offsets) else []


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _pattern(mask: Tensor, sizes: Sequence[int], strides: Sequence[int]) -> str:
    """The generated tensor that is most like this one. Reading some of its rows waits for the GPU."""
    batch, _, len_q, len_k = sizes
    is_boolean = mask.dtype == torch.bool
    # Lookup takes every float mask that differs between heads for a bias, and no other.
    if not is_boolean and strides[1]:
        return "bias"
    if not _is_readable(mask):
        return ("random" if strides[2] else "padding") + ("" if is_boolean else ":additive")
    step = -(-len_q // SAMPLED_ROWS)
    rows = torch.arange(len_q, device="cpu")[::step, None]
    first_head = mask.detach().as_strided((batch, len_q, len_k), (strides[0], *strides[2:]))
    values = first_head[:: -(-batch // 4), ::step].cpu()
    seen, fill = values, ""
    if not is_boolean:
        seen = values > (-65504 if mask.dtype == torch.float16 else -9.9e8)
        if values[seen].any():
            return ("random" if strides[2] else "padding") + ":additive"
        fill = ":min" if values[~seen].isfinite().any() else ":additive"
    ahead = torch.arange(len_k, device="cpu") - rows - max(len_k - len_q, 0)
    if strides[2] == 0:
        return "padding" + fill
    if seen.all():
        return "all-true" + fill
    if not (seen & (ahead > 0)).any():
        width = _power_of_two(max(int(seen.sum(-1).max()), 1))
        return (f"window-tensor:{width}" if 2 * width <= len_k else "causal-tensor") + fill
    # Long runs of keys, as padding leaves, mostly fall into whole blocks.
    changes = (seen[..., 1:] != seen[..., :-1]).sum(-1).max()
    return ("random" if changes > 4 else "all-true") + fill
