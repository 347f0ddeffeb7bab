"""What a differentiable call takes of its mask and its constants, so that backward sees what forward did.

Of a boolean mask that is large enough to be scanned, that is the summary alone: it has an eighth of the size,
and spares backward its scan. A prepared mask is a snapshot already. A bias that PyTorch would save as it is,
we save so too, and autograd checks it for changes. So it does a packed batch's offsets, whose copies would
cost each layer two more kernels. All else is copied.
"""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_tune._native import is_worth_scanning
from sdpa_tune.torch import _back_ends, _calls, _checks, _summary
from sdpa_tune.torch._internals import example_size, without_guards
from sdpa_tune.torch._launch import Steps
from sdpa_tune.torch._operands import INPUTS, MASK, OWN_INPUTS, SUMMARY, Inputs
from sdpa_tune.torch._options import Options
from sdpa_tune.torch._shapes import shape_of
from sdpa_tune.torch._snapshot import copied, snapshot_operator

# They are small, and often buffers, which `DistributedDataParallel` rewrites between forward and backward.
_SMALL = [place for place, name in enumerate(INPUTS) if place > SUMMARY and name not in OWN_INPUTS]
_OFFSETS = (INPUTS.index("query_offsets"), INPUTS.index("key_offsets"))


class Claim(NamedTuple):
    # What comes before forward.
    steps: Steps
    # If not, the summary stands for it.
    saves_mask: bool = True


def claim_of(inputs: Inputs, options: Options, *, is_plain: bool) -> Claim | None:
    """None if the inputs can be saved as they are. Unless the call `is_plain`, the steps are operators."""
    query, key, value, mask, summary = inputs.q, inputs.k, inputs.v, inputs.mask, inputs.mask_summary
    copy = copied if is_plain else snapshot_operator
    constants = [place for place in _SMALL if inputs[place] is not None and not inputs[place].requires_grad]
    # Autograd cannot save a tensor that was made in inference mode.
    copies = tuple((it, it, copy) for it in constants if it not in _OFFSETS or inputs[it].is_inference())
    if mask is None:
        return Claim(copies) if copies else None
    rows = shape_of("lse", _checks.check_call(inputs, options))
    # Each way is right at any size, so the example's may decide.
    with without_guards((query, key, value, mask)):
        is_scanned = mask.dtype == torch.bool and _is_scanned_anyway(mask, prod(map(example_size, rows)))
        is_borrowed = mask.dtype != torch.bool and not mask.is_inference()
        is_borrowed = (
            is_borrowed and summary is None and _back_ends.saves_bias(query, key, value, mask, options)
        )
    if is_scanned and summary is None:
        scan = _calls.planned(_summary.plan_scan, (mask,)) if is_plain else _summary.scan_boolean_mask
        return Claim((*copies, (MASK, SUMMARY, scan)), saves_mask=False)
    if is_scanned:
        return Claim(copies, saves_mask=False)
    if summary is None and not is_borrowed:
        return Claim((*copies, (MASK, MASK, snapshot_operator if mask.requires_grad else copy)))
    return Claim(copies) if copies else None


def _is_scanned_anyway(mask: Tensor, rows: int) -> bool:
    """By the call's kernels. No plan can tell, as it may be traced for a GPU that this machine lacks."""
    return (
        _summary.has_keys_to_skip(mask)
        and is_worth_scanning(rows, example_size(mask.shape[-1]))
        and _summary.can_scan_booleans(mask.device)
    )
