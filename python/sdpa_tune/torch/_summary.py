"""A mask's summary: what one scan finds in it. That of a boolean mask holds every element, as a bit.

Its shape is the mask's leading axes, with size 1 where they are broadcast, and then the bytes of a matrix.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sdpa_tune._errors import Error
from sdpa_tune.torch import _calls, _devices
from sdpa_tune.torch._operands import Tensors
from sdpa_tune.torch._options import OPERATOR_TAGS

# As in `Summary` of src/kernels/mask.rs, a cell has this many rows and keys.
CELL = 64


def has_keys_to_skip(mask: Tensor) -> bool:
    return mask.numel() > 0 and mask.dim() > 0 and mask.shape[-1] > 1 and mask.stride(-1) != 0


def plan_scan(masks: Tensors) -> Callable[[Tensor], Tensor | None]:
    """For masks like this one, which `has_keys_to_skip`. It gives None if a bundle has no kernel for it."""
    (model,) = masks
    assert model is not None
    device = model.get_device()
    scans = _devices.plan_scans(device, model.dtype, model.shape, model.stride())
    if not scans.matrix_bytes:
        return lambda mask: None
    shape = (*_distinct_leading(model), scans.matrix_bytes)

    def run(mask: Tensor) -> Tensor:
        summary = mask.new_empty(shape, dtype=torch.uint8)
        scans.run(_devices.current_stream(device), mask.data_ptr(), summary.data_ptr())
        return summary

    return run


@cache
def can_scan_booleans(device: torch.device) -> bool:
    """False only where kernels come from a bundle that has no scan."""
    # Tracing may name a GPU that this machine lacks.
    if device.type == "cuda" and not torch.cuda.is_available():
        return True
    return _devices.plan_scans(device.index or 0, torch.bool, (CELL,), (1,)).matrix_bytes > 0


def boolean_mask_shape(summary: Tensor, len_q: int, len_k: int) -> tuple[int, ...]:
    """Two rows take more bytes than one, so the size tells whether they are broadcast."""
    return (*summary.shape[:-1], 1 if summary.shape[-1] == _matrix_bytes(1, len_k) else len_q, len_k)


def boolean_mask(summary: Tensor, len_q: int, len_k: int) -> Tensor:
    """The mask that was scanned, with size 1 on the axes that it was broadcast over."""
    rows, cells = boolean_mask_shape(summary, len_q, len_k)[-2], _cells(len_k)
    # A row of a cell has 16 bits for each of four lanes: key 8 j + 2 lane + e is bit 2 j + e of them.
    words: Tensor = summary[..., : cells * _padded(rows) * 8].unflatten(-1, (cells, _padded(rows), 4, 2))
    by_key = words[..., :rows, :, :].transpose(-4, -3).mT.contiguous()[..., None, :, None]
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=summary.device).view(4, 1, 2)
    return by_key.bitwise_and(bits).flatten(-5)[..., :len_k].ne(0).contiguous()


# Sizes may be symbolic from here on, and must not tie a graph to the example's.


def _distinct_leading(mask: Tensor) -> list[int]:
    return [1 if stride == 0 else size for size, stride in zip(mask.shape[:-2], mask.stride(), strict=False)]


def _distinct_rows(mask: Tensor) -> int:
    return mask.shape[-2] if mask.dim() > 1 and mask.stride(-2) != 0 else 1


def _cells(length: int) -> int:
    return (length + CELL - 1) // CELL


def _padded(rows: int) -> int:
    """More rows than a cell has are rounded up to a multiple of 4."""
    return rows + ((rows + 3) // 4 * 4 - rows) * torch.sym_min(rows // (CELL + 1), 1)  # type: ignore[no-any-return]


def _matrix_bytes(rows: int, keys: int) -> int:
    """Of a boolean mask: the bits, then a byte for each cell."""
    return (_cells(keys) * (8 * _padded(rows) + _cells(rows)) + 15) // 16 * 16


def _fake_scan(mask: Tensor) -> Tensor:
    shape = (*_distinct_leading(mask), _matrix_bytes(_distinct_rows(mask), mask.shape[-1]))
    return mask.new_empty(shape, dtype=torch.uint8)


def _scan(mask: Tensor) -> Tensor:
    summary = _calls.planned(plan_scan, (mask,))(mask)
    if summary is None:
        raise Error("this graph was compiled to scan its mask, and the bundle has no scan; compile it again")
    return summary


def _batched_scan(info: Any, dims: tuple[int], mask: Tensor) -> tuple[Tensor, int]:
    masks = mask.movedim(dims[0], 0)
    summary = scan_boolean_mask(masks if masks.dim() > 2 else masks.unsqueeze(1))
    return summary.expand(info.batch_size, *summary.shape[1:]), 0


_library = torch.library.Library("sdpa_tune", "FRAGMENT")
_library.define("scan_boolean_mask(Tensor mask) -> Tensor", tags=OPERATOR_TAGS)
_library.impl("scan_boolean_mask", _scan, "CompositeExplicitAutograd")
torch.library.register_fake("sdpa_tune::scan_boolean_mask", _fake_scan, lib=_library)
torch.library.register_vmap("sdpa_tune::scan_boolean_mask", _batched_scan, lib=_library)
scan_boolean_mask = torch.ops.sdpa_tune.scan_boolean_mask.default
