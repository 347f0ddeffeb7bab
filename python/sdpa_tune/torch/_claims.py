"""What a differentiable call takes of its mask and key lengths, so that backward sees what forward did.

Of a boolean mask that is large enough to be scanned, that is the summary alone: it has an eighth of the size,
and spares backward its scan. A prepared mask is a snapshot already. A bias that PyTorch would save as it is,
we save so too, and autograd checks it for changes. All else is copied.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_tune.torch import _back_ends, _calls, _checks, _summary
from sdpa_tune.torch._internals import without_guards
from sdpa_tune.torch._options import Inputs, Options
from sdpa_tune.torch._snapshot import copied, snapshot_operator


class Claim(NamedTuple):
    """The steps before forward. Each is None if it is not needed."""

    copy_mask: Callable[[Tensor], Tensor] | None
    scan_mask: Callable[[Tensor], Tensor | None] | None
    copy_key_lengths: Callable[[Tensor], Tensor] | None
    # If not, the summary stands for it.
    saves_mask: bool

    def take(self, inputs: Inputs) -> Inputs:
        query, key, value, mask, summary, key_lengths, seed = inputs
        copy_mask, scan_mask, copy_key_lengths, _ = self
        if copy_mask and mask is not None:
            mask = copy_mask(mask)
        elif scan_mask and mask is not None:
            summary = scan_mask(mask)
        if copy_key_lengths and key_lengths is not None:
            key_lengths = copy_key_lengths(key_lengths)
        return query, key, value, mask, summary, key_lengths, seed


def claim_of(inputs: Inputs, options: Options, *, is_plain: bool) -> Claim | None:
    """None if the inputs can be saved as they are. Unless the call `is_plain`, the steps are operators."""
    query, key, value, mask, summary, key_lengths, _ = inputs
    if mask is None and key_lengths is None:
        return None
    rows = _checks.check_call(inputs, options)[:-1]
    copy = copied if is_plain else snapshot_operator
    claim = Claim(None, None, None if key_lengths is None else copy, saves_mask=True)
    if mask is None:
        return claim
    # Each way is right at any size, so the example's may decide.
    with without_guards((query, key, value, mask)):
        is_scanned = mask.dtype == torch.bool and _scan_pays(mask, prod(rows))
        is_borrowed = mask.dtype != torch.bool and not mask.is_inference()
        is_borrowed = (
            is_borrowed and summary is None and _back_ends.saves_bias(query, key, value, mask, options)
        )
    if is_scanned and summary is None:
        scan = _calls.planned(_summary.plan_scan, (mask,)) if is_plain else _summary.scan_boolean_mask
        return claim._replace(scan_mask=scan, saves_mask=False)
    if is_scanned:
        return claim._replace(saves_mask=False)
    if summary is None and not is_borrowed:
        return claim._replace(copy_mask=snapshot_operator if mask.requires_grad else copy)
    return None if key_lengths is None else claim


def _scan_pays(mask: Tensor, rows: int) -> bool:
    """As `scan_pays` in src/kernels/mask.rs: the kernels of such a call would scan the mask anyway."""
    if not _summary.has_keys_to_skip(mask):
        return False
    keys = mask.shape[-1]
    return (keys > 1024 or (keys > 128 and rows * keys >= 1 << 23)) and _summary.can_scan_booleans(
        mask.device
    )
