"""Spells each problem that is planned as a suite does."""

import warnings
from pathlib import Path

import torch
from torch import Tensor

from sdpa_tune._errors import Error
from sdpa_tune._problem import MASK, Description
from sdpa_tune._suite_file import Problem, SuiteFile, power_of_two
from sdpa_tune.torch import _planning

DTYPES = {
    "torch.float16": "fp16",
    "torch.bfloat16": "bf16",
    "torch.float32": "fp32",
    "torch.float8_e4m3fn": "e4m3",
    "torch.float8_e5m2": "e5m2",
}
CORNERS = {None: False, "top_left": True, "bottom_right": "bottom-right"}
SAMPLED_ROWS = 64


def record_to(path: Path) -> None:
    """Each problem is written when it is first seen, so a program that is killed loses none."""
    suite = SuiteFile(path)
    # Lookup cannot tell masks apart by their contents, so the first of each kind stands for all.
    patterns: dict[object, str] = {}

    def observe(description: Description, mask: Tensor | None) -> None:
        pattern = None
        if mask is not None:
            broadcast = tuple(stride == 0 for stride in description.layouts[MASK][0][1:])
            kind = (
                mask.dtype,
                broadcast,
                power_of_two(description.q_shape[2]),
                power_of_two(description.len_k),
            )
            pattern = patterns.get(kind) or patterns.setdefault(kind, _pattern(description, mask))
        try:
            suite.add(_spelled(description, pattern))
        except Error as cause:
            warnings.warn(str(cause), RuntimeWarning, stacklevel=1)

    _planning.observers.append(observe)


def _spelled(description: Description, pattern: str | None) -> Problem:
    batch, heads, len_q, head_dim = description.q_shape
    window = description.window
    rules = [f"window:{window[0]}:{window[1]}" if window else None, "key-lengths" * description.key_lengths]
    optional = {
        "kv_dtype": description.lowp_kv and DTYPES[description.lowp_kv[0]],
        "mask": "+".join(part for part in (*rules, pattern) if part),
        "causal": CORNERS[description.causal],
        "softcap": description.softcap is not None,
        "dropout": description.dropout > 0,
        "backward": description.backward,
        "deterministic": description.deterministic,
    }
    return {
        "dtype": DTYPES[description.dtype],
        "batch": batch,
        "heads": heads,
        "heads_kv": max(description.heads_kv),
        "len_q": len_q,
        "len_k": description.len_k,
        "head_dim": max(head_dim, 1),
        "head_dim_v": max(description.head_dim_v, 1),
    } | {key: value for key, value in optional.items() if value}


def _pattern(description: Description, mask: Tensor) -> str:
    """The generated tensor that is most like this one. Reading some of its rows waits for the GPU."""
    (batch, _, len_q, _), len_k = description.q_shape, description.len_k
    strides = description.layouts[MASK][0]
    is_boolean = mask.dtype == torch.bool
    # Lookup takes every float mask that differs between heads for a bias, and no other.
    if not is_boolean and strides[1] and description.q_shape[1] > 1:
        return "bias"
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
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
        width = power_of_two(max(int(seen.sum(-1).max()), 1))
        return (f"window-tensor:{width}" if 2 * width <= len_k else "causal-tensor") + fill
    # Long runs of keys, as padding leaves, mostly fall into whole blocks.
    changes = (seen[..., 1:] != seen[..., :-1]).sum(-1).max()
    return ("random" if changes > 4 else "all-true") + fill
