"""Works out a call with functions. All its tensors have four dimensions, but for its tables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_tune import _native
from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _checks, _launch, _planning
from sdpa_tune.torch._functions import Functions
from sdpa_tune.torch._launch import Allocation
from sdpa_tune.torch._operands import GRADIENTS, Inputs, Tensors, named
from sdpa_tune.torch._options import Options, call_keys
from sdpa_tune.torch._shapes import View, padded

LISTS = ("partial_counts", "partial_blocks", "full_counts", "full_blocks")
FIRST_TABLE = 3 + len(LISTS)
# Backward takes these, and then what forward took.
_UPSTREAM = ("out_grad", "lse_grad", "out", "stats")
_TABLE, _TABLE_GRAD = "table{}", "table{}_grad"
_WITHOUT_COLUMNS = ("lse", "lse_grad", "partial_counts", "full_counts")


class Settings(NamedTuple):
    options: Options
    functions: Functions
    number_types: tuple[type, ...]
    block: tuple[int, int] | None
    # The tables that get a gradient. None if autograd does not follow the call.
    trained: tuple[int, ...] | None


def plan_forward(tensors: Tensors, settings: Settings) -> _launch.Run | str:
    """`tensors` are Q, K, V, the lists and the tables. A text says why no kernel serves the call."""
    inputs, names = Inputs(*tensors[:3]), _names(tensors)
    sizes = _checks.check_call(inputs, settings.options)
    outputs = _planning.forward_outputs(inputs, settings.options, sizes, settings.trained is not None)
    try:
        runs = _runs(named(names, tensors), outputs, settings, {})
    except (InvalidInputError, UnsupportedError) as cause:
        return f"its functions are refused: {cause}"
    plan = _planning.load(runs, inputs, settings.options.family, insists=True)
    return _launch.runner(plan, runs.operands, inputs.q.get_device(), names, outputs, {})


def plan_backward(tensors: Tensors, settings: Settings, is_deterministic: bool) -> _launch.Run:
    """It returns the gradients of Q, K, V and the trained tables."""
    names = (*_UPSTREAM, *_names(tensors[len(_UPSTREAM) :]))
    given, trained = named(names, tensors), settings.trained or ()
    outputs = {GRADIENTS[it]: _launch.gradient_like(it, given[it]) for it in "qkv"}
    for place in trained:
        shape = given[_TABLE.format(place)].shape
        outputs[_TABLE_GRAD.format(place)] = Allocation(*View.contiguous(shape), torch.float32)
    keys = {"backward": True, "deterministic": is_deterministic, "table_grads": trained}
    runs, inputs = _runs(given, outputs, settings, keys), Inputs(*(given[it] for it in "qkv"))
    plan = _planning.load(runs, inputs, settings.options.family, insists=False)
    return _launch.runner(plan, runs.operands, inputs.q.get_device(), names, outputs, {})


def _names(tensors: Tensors) -> tuple[str, ...]:
    return ("q", "k", "v", *LISTS, *map(_TABLE.format, range(len(tensors) - FIRST_TABLE)))


def _runs(
    given: Mapping[str, Tensor], outputs: Mapping[str, Allocation], settings: Settings, keys: dict[str, Any]
) -> _native.Runs:
    functions, tables = settings.functions, [it for name, it in given.items() if name.startswith("table")]
    keys = keys | call_keys(settings.options) | {"dtype": str(given["q"].dtype), "numbers": functions.numbers}
    keys["tables"] = [f"{it.dtype}{list(it.shape)}" for it in tables]
    optional = {"score": functions.score, "keep": functions.keep, "block_mask": settings.block}
    keys |= {name: it for name, it in optional.items() if it is not None}
    if settings.block is not None:
        keys["listed_blocks"] = given["partial_blocks"].shape[-1]
    views = _planning.views_of(given, outputs).items()
    return _native.Runs.with_functions(keys, [(name, *_four_axes(name, it), at) for name, (it, at) in views])


def _four_axes(name: str, view: View) -> View:
    if name in _WITHOUT_COLUMNS:
        return View((*view.shape, 1), (*view.strides, 0))
    return View(padded(view.shape, 4), view.broadcast_strides(4))
