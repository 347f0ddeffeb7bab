"""Works out all that a call's shapes and options decide: its outputs, its plan and its runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_tune import _native
from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune.torch import _checks, _devices, _launch, _summary
from sdpa_tune.torch._claims import Claim
from sdpa_tune.torch._launch import Allocation
from sdpa_tune.torch._operands import (
    BACKWARD_INPUTS,
    GRADIENTS,
    INPUTS,
    KEPT,
    TABLE,
    UPSTREAM,
    BackwardInputs,
    Inputs,
    Tensors,
    dtype_keys,
    dtype_of,
    forward_inputs,
    named,
)
from sdpa_tune.torch._options import CONTIGUOUS, HEADS_INSIDE_ROWS, Options, asked_for, call_keys
from sdpa_tune.torch._shapes import Sizes, View, check_broadcasts, padded, shape_of

# The places among `Inputs` of those whose gradients backward makes.
Wanted = tuple[int, ...]

# Each is told of every call that is planned, of its inputs, and of how to get its mask.
observers: list[Callable[[_native.Runs, Inputs, Callable[[], Tensor]], None]] = []


@dataclass(frozen=True, slots=True, eq=False)
class PlannedCall:
    run: _launch.Run
    options: Options
    # Empty, unless it is a forward call that autograd follows.
    wanted: Wanted = ()
    # Whether that has only Q, K, V, an output, and perhaps a mask that is simply saved.
    is_basic: bool = False
    # What makes the inputs of `run` from the caller's.
    claim: Claim | None = None


def forward_outputs(
    inputs: Inputs, options: Options, sizes: Sizes, with_stats: bool
) -> dict[str, Allocation]:
    """In the order that a call returns them."""
    layouts = {
        None: View.of(inputs.q).dense,
        CONTIGUOUS: View.contiguous,
        HEADS_INSIDE_ROWS: View.with_heads_inside_rows,
    }
    outputs = {}
    for name in asked_for(options) + ["stats"] * bool(with_stats or options.weights):
        layout = layouts[options.layout] if name == "out" else View.contiguous
        outputs[name] = Allocation(*layout(shape_of(name, sizes)), dtype_of(name, inputs))
    return outputs


def plan_forward(
    tensors: Tensors, options: Options, with_stats: bool, wanted: Wanted = (), claim: Claim | None = None
) -> PlannedCall:
    inputs, given = Inputs(*tensors), named(INPUTS, tensors)
    sizes = _checks.check_call(inputs, options)
    outputs = forward_outputs(inputs, options, sizes, with_stats)
    copies = _copies(given, sizes)
    runs = _runs(_keys(inputs, options), given, copies | outputs)
    if _has_no_scores(inputs, sizes):
        run = _launch.filler(outputs)
    else:
        # Any family will do for a call with no values.
        plan = load(runs, inputs, options.family, insists=inputs.v.numel() > 0)
        run = _launch.runner(plan, runs.operands, inputs.q.get_device(), INPUTS, outputs, copies)
    trained = [INPUTS[place] for place in wanted]
    is_basic = (
        trained == [name for name in given if name != "mask"] == ["q", "k", "v"] and (*outputs,) == KEPT
    )
    return PlannedCall(run, options, wanted, is_basic, claim)


def plan_backward(tensors: Tensors, options: Options, wanted: Wanted, is_deterministic: bool) -> PlannedCall:
    inputs, given = forward_inputs(BackwardInputs(*tensors)), named(BACKWARD_INPUTS, tensors)
    sizes = _checks.check_call(inputs, options)
    _check_upstream(given, inputs, options, sizes)
    # A result with no gradient is none of backward's concern.
    unused: dict[str, Any] = {
        name: getattr(Options(), name) for name in asked_for(options) if GRADIENTS.get(name) not in given
    }
    keys = _keys(inputs, options._replace(**unused))
    keys |= {"backward": True, "deterministic": is_deterministic or options.deterministic}
    trained = [INPUTS[place] for place in wanted]
    returned = [_launch.gradient_like(name, given[name]) for name in trained]
    if _has_no_scores(inputs, sizes):
        return PlannedCall(_launch.filler(dict(zip(trained, returned, strict=True))), options)
    copies = _copies(given, sizes)
    made, unpack = dict(copies), None
    if inputs.mask is None and inputs.mask_summary is not None:
        lengths = (inputs.q.shape[-2], inputs.k.shape[-2])
        unpack = partial(_summary.boolean_mask, len_q=lengths[0], len_k=lengths[1])
        shape = _summary.boolean_mask_shape(inputs.mask_summary, *lengths)
        check_broadcasts("the mask's summary", shape, "the scores", shape_of("mask", sizes))
        made["mask"], keys["mask"] = Allocation(*View.contiguous(shape), torch.bool), "bool"

    # Kernels cannot sum over every choice of the batch's dimensions, so a gradient may need more of them.
    for apart in range(len(sizes["Batch"]) + 1):
        outputs = {GRADIENTS[name]: _gradient(name, inputs, sizes, apart) for name in trained}
        runs = _runs(keys, given, made | outputs)
        if not runs.collide:
            break
    mask = partial(unpack, inputs.mask_summary) if unpack else None
    # Autograd chooses the layout of a gradient, so the caller could not have met the family's needs.
    plan = load(runs, inputs, options.family, insists=False, mask=mask)
    run = _launch.runner(plan, runs.operands, inputs.q.get_device(), BACKWARD_INPUTS, outputs, copies)
    if unpack:
        # A plan that reads no mask still wants an address for it.
        places = (BACKWARD_INPUTS.index("mask_summary"), BACKWARD_INPUTS.index("mask"))
        run = _launch.with_replaced(run, [(*places, unpack if plan.reads_mask else lambda summary: summary)])
    sums = [None if it == computed else it for it, computed in zip(returned, outputs.values(), strict=True)]
    return PlannedCall(_launch.with_sums(run, sums) if any(sums) else run, options)


def _has_no_scores(inputs: Inputs, sizes: Sizes) -> bool:
    """A sink is a score of each query."""
    return 0 in shape_of("mask" if inputs.sinks is None else "lse", sizes)


def _check_upstream(given: Mapping[str, Tensor], inputs: Inputs, options: Options, sizes: Sizes) -> None:
    results = (*asked_for(options), *KEPT)
    for name in (*UPSTREAM, *KEPT):
        if (tensor := given.get(name)) is not None:
            shape = shape_of(name, sizes) if (TABLE[name].gradient_of or name) in results else None
            wanted = (shape, dtype_of(name, inputs), inputs.q.device)
            if (found := (tuple(tensor.shape), tensor.dtype, tensor.device)) != wanted:
                raise InvalidInputError(f"backward was given {found} where the forward pass had {wanted}")


def _unbroadcast(name: str, tensor: Tensor, sizes: Sizes, apart: int = 0) -> tuple[int, ...]:
    """Its shape with each axis that it has in the table at full size, and its first `apart` dimensions too.

    A mask is the exception: kernels read it broadcast, and sum its gradient, over any axis.
    """
    full = shape_of(name, sizes)
    if name == "mask":
        own = len(full)
    elif TABLE[name].has_batch:
        return full
    else:
        own = len(sizes["Batch"])
    return (*full[:apart], *padded(tensor.shape, len(full))[apart:own], *full[own:])


def _copies(given: Mapping[str, Tensor], sizes: Sizes) -> dict[str, Allocation]:
    """Of the tensors that kernels cannot read as they are. Those are all small."""
    copies = {}
    for name, tensor in given.items():
        operand = TABLE[name]
        if isinstance(operand.element, str) or name == "mask_summary":
            continue
        shape = tuple(tensor.shape) if operand.is_strided else _unbroadcast(name, tensor, sizes)
        is_laid_out = operand.is_strided or (
            tensor.is_contiguous() and padded(tensor.shape, len(shape)) == shape
        )
        if not is_laid_out or tensor.dtype != operand.element:
            copies[name] = Allocation(*View.contiguous(shape), operand.element)
    return copies


def _gradient(name: str, inputs: Inputs, sizes: Sizes, apart: int) -> Allocation:
    """As kernels write it."""
    tensor = getattr(inputs, name)
    shape = _unbroadcast(name, tensor, sizes, apart)
    model = View.of(tensor) if TABLE[name].is_strided else View((), ())
    # Leading dimensions of size 1 would only have to be dropped again.
    shape = tuple(tensor.shape) if padded(tensor.shape, len(shape)) == shape else shape
    return Allocation(*model.dense(shape), dtype_of(GRADIENTS[name], inputs))


def _keys(inputs: Inputs, options: Options) -> dict[str, Any]:
    """Those of the call that its tensors' shapes do not tell."""
    if reason := _checks.place_obstacle(inputs.q):
        raise UnsupportedError(f"query is {reason}, which sdpa-tune does not serve")
    keys = call_keys(options) | dtype_keys(inputs)
    if inputs.mask is not None:
        keys["mask"] = str(inputs.mask.dtype)
    return keys


def views_of(given: Mapping[str, Tensor], made: Mapping[str, Allocation]) -> dict[str, tuple[View, int]]:
    """With their addresses. What each call has `made` replaces what is given, and the allocator aligns it."""
    views = {name: (View.of(it), it.data_ptr()) for name, it in given.items() if name not in made}
    return views | {name: (View(it.shape, it.strides), 0) for name, it in made.items()}


def _runs(keys: dict[str, Any], given: Mapping[str, Tensor], made: Mapping[str, Allocation]) -> _native.Runs:
    return _native.Runs(keys, [(name, *view, at) for name, (view, at) in views_of(given, made).items()])


def load(
    runs: _native.Runs,
    inputs: Inputs,
    family: str | None,
    *,
    insists: bool,
    mask: Callable[[], Tensor] | None = None,
) -> _native.Plan:
    """Unless it `insists`, another family serves what this one cannot. `mask` makes one that is not given."""
    try:
        plan = _devices.plan(inputs.q.get_device(), runs, family)
    except UnsupportedError:
        if family is None or insists:
            raise
        plan = _devices.plan(inputs.q.get_device(), runs, None)
    for observer in observers:
        observer(runs, inputs, mask or (lambda: inputs.mask))
    return plan
