"""Works out all that a call's shapes and options decide: its outputs, its plan and its runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sdpa_tune import _native
from sdpa_tune._errors import InvalidInputError, UnsupportedError
from sdpa_tune._problem import (
    K_GRAD,
    KEY_LENGTHS,
    LSE,
    MASK,
    MASK_GRAD,
    OPERANDS,
    OUT,
    OUT_GRAD,
    Q_GRAD,
    SEED,
    STATS,
    V_GRAD,
    WEIGHTS,
    Description,
    K,
    Q,
    V,
)
from sdpa_tune.torch import _checks, _devices, _launch, _summary
from sdpa_tune.torch._claims import Claim
from sdpa_tune.torch._geometry import Geometry, geometry
from sdpa_tune.torch._matrices import first_matrices
from sdpa_tune.torch._options import CONTIGUOUS, HEADS_INSIDE_ROWS, BackwardInputs, Inputs, Options
from sdpa_tune.torch._shapes import View, padded, weights_shape

# Each is told of every problem that is planned, and of its mask.
observers: list[Callable[[Description, Tensor | None], None]] = []


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    run: _launch.Run
    options: Options
    # Whether a forward call is one that backward can follow.
    differentiable: bool = False
    # Whether that is with the least that autograd can be shown.
    basic: bool = False
    # What makes the inputs of `run` from the caller's.
    claim: Claim | None = None


def forward_outputs(inputs: Inputs, options: Options, with_stats: bool) -> dict[int, View]:
    query, key = inputs[:2]
    shape = _checks.check_call(inputs, options)
    layouts = {
        None: View.of(query).dense,
        CONTIGUOUS: View.contiguous,
        HEADS_INSIDE_ROWS: View.with_heads_inside_rows,
    }
    outputs = {OUT: layouts[options.layout](shape)}
    if with_stats or options.weights:
        outputs[STATS] = View.contiguous((*shape[:-1], 2))
    if options.lse:
        outputs[LSE] = View.contiguous(shape[:-1])
    if options.weights:
        outputs[WEIGHTS] = View.contiguous(weights_shape(shape, key.shape[-2], options.weights))
    return outputs


def plan_forward(
    inputs: Inputs, options: Options, differentiable: bool, basic: bool = False, claim: Claim | None = None
) -> Call:
    outputs = forward_outputs(inputs, options, with_stats=differentiable)
    given = _given(inputs)
    run = _plan(inputs, given, outputs, _geometry(given, outputs, options), options, deterministic=False)
    return Call(run, options, differentiable, basic, claim)


def plan_backward(tensors: BackwardInputs, options: Options, mask_grad: bool, repeatable: bool) -> Call:
    inputs, upstream = tensors[:7], tensors[7:]
    query, key, value, mask, summary, key_lengths, seed = inputs
    mask_of = None
    if mask is None and summary is not None:
        len_q, len_k = query.shape[-2], key.shape[-2]
        mask_of = partial(_summary.boolean_mask, len_q=len_q, len_k=len_k)
        # Only an observer reads its values.
        blank = summary.new_empty(_summary.boolean_mask_shape(summary, len_q, len_k), dtype=torch.bool)
        inputs = (query, key, value, mask_of(summary) if observers else blank, summary, key_lengths, seed)
    expected = forward_outputs(inputs, options, with_stats=True)
    shape = expected[OUT].shape
    expected[OUT_GRAD] = expected[OUT]
    given = _given(inputs)
    for operand, tensor in zip((OUT, STATS, OUT_GRAD, LSE, WEIGHTS), upstream, strict=True):
        if tensor is not None:
            dtype = torch.float32 if operand in (STATS, LSE) else given[Q].dtype
            wanted = (expected[operand].shape if operand in expected else None, dtype, given[Q].device)
            if (found := (tuple(tensor.shape), tensor.dtype, tensor.device)) != wanted:
                raise InvalidInputError(f"backward was given {found} where the forward pass had {wanted}")
            given[operand] = tensor
    options = options._replace(lse=LSE in given, weights=options.weights if WEIGHTS in given else None)

    def gradient(operand: int, own_axes: int) -> View:
        """It has the output's sizes before its last `own_axes`, which are those that a kernel sums over."""
        own = padded(given[operand].shape, len(shape))
        whole = max(len(shape) - own_axes, 0)
        return View.of(given[operand]).dense((*shape[:whole], *own[whole:]))

    outputs = {Q_GRAD: gradient(Q, 2), K_GRAD: gradient(K, 3), V_GRAD: gradient(V, 3)}
    for own_axes in range(len(shape), 1, -1):
        if mask_grad:
            outputs[MASK_GRAD] = gradient(MASK, own_axes)
        layout = _geometry(given, outputs, options)
        # Two runs must not write the same part of the mask's gradient.
        if not mask_grad or all(axis.strides[MASK_GRAD] for axis in layout.outer):
            break
    return Call(_plan(inputs, given, outputs, layout, options, repeatable, mask_of), options)


def _given(inputs: Inputs) -> dict[int, Tensor]:
    query, key, value, mask, _, key_lengths, seed = inputs
    named = {Q: query, K: key, V: value, MASK: mask, KEY_LENGTHS: key_lengths, SEED: seed}
    return {operand: tensor for operand, tensor in named.items() if tensor is not None}


def _geometry(given: Mapping[int, Tensor], outputs: Mapping[int, View], options: Options) -> Geometry:
    views = {operand: View.of(tensor) for operand, tensor in given.items()} | dict(outputs)
    shape = views[OUT].shape
    # Each gets the axes that it lacks. These four are contiguous by the time that they are read.
    if STATS in views or LSE in views or KEY_LENGTHS in views:
        views[STATS] = View.contiguous((*shape[:-1], 2))
    if LSE in views:
        views[LSE] = View.contiguous((*shape[:-1], 1))
    if KEY_LENGTHS in views:
        views[KEY_LENGTHS] = View.contiguous((*shape[:-3], 1, 1, 1))
    if SEED in views:
        views[SEED] = View.contiguous((*views[SEED].shape[:-1], 1, 1, 1, 2))
    if options.weights == "averaged":
        sizes, strides = views[WEIGHTS]
        views[WEIGHTS] = View((*sizes[:-2], 1, *sizes[-2:]), (*strides[:-2], 0, *strides[-2:]))
    return geometry(views, averaged=options.weights == "averaged")


def _plan(
    inputs: Inputs,
    given: Mapping[int, Tensor],
    outputs: dict[int, View],
    layout: Geometry,
    options: Options,
    deterministic: bool,
    mask_of: Callable[[Tensor], Tensor] | None = None,
) -> _launch.Run:
    """With `mask_of`, each run is given a summary and no mask."""
    query, key, value, mask, summary, _, _ = inputs
    if reason := _checks.place_obstacle(query):
        raise UnsupportedError(f"query is {reason}, which sdpa-tune does not serve")
    firsts = first_matrices(layout, mask) if mask is not None and summary is not None else None
    dtypes = dict.fromkeys(OPERANDS, query.dtype) | {operand: it.dtype for operand, it in given.items()}
    dtypes |= {STATS: torch.float32, LSE: torch.float32, KEY_LENGTHS: torch.int32, MASK_GRAD: dtypes[MASK]}
    element_bytes = [dtypes[operand].itemsize for operand in OPERANDS]

    # The allocator aligns the outputs. Only an address's low bits count, and each run may change them.
    starts = [given[operand].data_ptr() if operand in given else 0 for operand in range(STATS)]
    for axis in layout.outer:
        starts = [at | axis.strides[operand] * element_bytes[operand] for operand, at in enumerate(starts)]
    q_shape = (layout.batch.size, layout.heads.size, query.shape[-2], query.shape[-1])
    has_scores = all((*(axis.size for axis in layout.outer), *q_shape[:3], key.shape[-2]))
    if not has_scores or not (value.shape[-1] or options.lse or options.weights):
        return _launch.runner(None, given, outputs, dtypes, layout)
    before, after = options.keys_before, options.keys_after
    description = Description(
        dtype=str(query.dtype),
        q_shape=q_shape,
        heads_kv=(layout.heads.sizes[K], layout.heads.sizes[V]),
        len_k=key.shape[-2],
        head_dim_v=value.shape[-1],
        layouts=[(layout.strides(operand), start) for operand, start in enumerate(starts)],
        mask_dtype=None if mask is None else str(mask.dtype),
        mask_prepared=firsts is not None,
        causal=options.causal,
        window=None if before is None or after is None else (before, after),
        key_lengths=KEY_LENGTHS in given,
        scale=options.scale,
        softcap=options.softcap,
        dropout=options.dropout,
        lowp_kv=(str(key.dtype), options.k_scale, options.v_scale) if key.dtype != query.dtype else None,
        weights=options.weights,
        backward=Q_GRAD in outputs,
        deterministic=deterministic,
    )
    if MASK_GRAD in outputs:
        axes = zip((*q_shape[:3], key.shape[-2]), layout.strides(MASK_GRAD), strict=True)
        description = description._replace(mask_grad=[size if stride else 1 for size, stride in axes])
    plan = _load(query.get_device(), description, options.family)
    for observer in observers:
        observer(description, mask)
    prepared = None if summary is None or firsts is None else (summary, firsts)
    run = _launch.runner(plan, given, outputs, dtypes, layout, prepared)
    if mask_of is None:
        return run
    reads_mask = _reads_boolean_mask(plan, query.get_device(), description, options.family)
    return _launch.with_mask_from_summary(run, mask_of if reads_mask else None)


def _reads_boolean_mask(plan: _native.Plan, device: int, backward: Description, family: str | None) -> bool:
    """Under a config that scans, only the kernel for the weights' gradient reads the tensor."""
    if backward.weights or not backward.mask_prepared:
        return True
    # Both have one config. If it scans, the plan that is given no summary needs room for its own.
    return (
        _load(device, backward._replace(mask_prepared=False), family).workspace_bytes <= plan.workspace_bytes
    )


def _load(device: int, description: Description, family: str | None) -> _native.Plan:
    try:
        return _devices.plan(device, description, family)
    except UnsupportedError:
        # Autograd chooses the layout of a gradient, so the caller could not have met the family's needs.
        if family is None or not description.backward:
            raise
        return _devices.plan(device, description, None)
