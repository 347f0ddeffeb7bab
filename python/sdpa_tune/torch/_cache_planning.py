"""Works out a call on a cache from its tensors' shapes, in which rows come before heads."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_tune import _native
from sdpa_tune._errors import InvalidInputError
from sdpa_tune.torch import _checks, _launch, _planning
from sdpa_tune.torch._launch import Allocation
from sdpa_tune.torch._operands import (
    CACHE_INPUTS,
    TABLE,
    CacheInputs,
    Inputs,
    Tensors,
    dtype_keys,
    dtype_of,
    named,
)
from sdpa_tune.torch._options import Options, asked_for, call_keys
from sdpa_tune.torch._shapes import View, check_broadcasts

_ROWS = ("batch", "rows", "heads", "dim")
_PACKED_ROWS = ("tokens", "heads", "dim")
# For a tensor's dimensions as the caller has them: which one each of the table's four axes is.
_PLACES: dict[tuple[str, ...], tuple[int | None, ...]] = {
    _ROWS: (0, 2, 1, 3),
    _PACKED_ROWS: (None, 1, 0, 2),
    ("pages", "keys", "heads", "dim"): (0, 2, 1, 3),
    ("sequences",): (0, None, None, None),
    ("sequences + 1",): (0, None, None, None),
    ("sequences", "pages"): (0, None, None, 1),
    ("sequences", "heads"): (0, 1, None, None),
    ("heads",): (None, 0, None, None),
    ("positions", "pairs"): (None, None, 0, 1),
    ("batch", "heads", "rows"): (0, 1, 2, None),
    ("heads", "tokens"): (None, 0, 1, None),
    ("two",): (None, None, None, 0),
}
_TITLES = _checks.TITLES | {
    "q": "query",
    "k": "key_cache",
    "v": "value_cache",
    "q_latent": "query_latent",
    "new_k": "new_key",
    "new_v": "new_value",
}


def _dimensions(name: str, inputs: CacheInputs) -> tuple[str, ...]:
    if name in ("k", "v"):
        return ("pages", "keys", "heads", "dim")
    if name in ("q", "q_latent", "out"):
        return _ROWS if inputs.query_offsets is None else _PACKED_ROWS
    if name in ("new_k", "new_v"):
        return _ROWS if inputs.new_offsets is None else _PACKED_ROWS
    if name == "lse":
        return ("batch", "heads", "rows") if inputs.query_offsets is None else ("heads", "tokens")
    by_first_axis: dict[str, tuple[str, ...]] = {
        "Sequences": ("sequences",),
        "Offsets": ("sequences + 1",),
        "Heads": ("heads",),
        "RotaryPositions": ("positions", "pairs"),
        "Two": ("two",),
    }
    first, *others = TABLE[name].axes
    if first == "Sequences" and others:
        return ("sequences", "pages" if name == "page_table" else "heads")
    return by_first_axis[first]


def _sequences(inputs: CacheInputs) -> int:
    count: int = inputs.q.shape[0] if inputs.query_offsets is None else inputs.query_offsets.shape[0] - 1
    return count


def check(inputs: CacheInputs) -> None:
    """All that needs no plan. Sizes may be symbolic."""
    given, query = named(CACHE_INPUTS, inputs), inputs.q
    for name, tensor in given.items():
        title = _TITLES.get(name, name)
        if tensor.device != query.device:
            raise _checks.on_other_device(title, tensor, query)
        if name == "schedule":
            continue
        dimensions, element = _dimensions(name, inputs), TABLE[name].element
        if tensor.dim() != len(dimensions) and not (dimensions[1:] == ("heads",) and tensor.dim() < 2):
            raise InvalidInputError(f"{title} is {tuple(tensor.shape)}; give it as ({', '.join(dimensions)})")
        if isinstance(element, torch.dtype):
            _checks.check_numbers(title, tensor.dtype, element)
        elif tensor.dtype != dtype_of(name, inputs):
            model = "q" if element == "out" else element
            cause = f"{_TITLES.get(model, model)} is {given[model].dtype}"
            if given[model].dtype == tensor.dtype:
                cause = "must have the output's dtype"
            raise InvalidInputError(
                f"{title} is {tensor.dtype} and {cause}; cast {title} to {dtype_of(name, inputs)}"
            )
    if inputs.k.dtype != query.dtype and inputs.k.dtype not in _checks.FP8:
        raise InvalidInputError(
            f"query is {query.dtype} and key_cache is {inputs.k.dtype}; make the cache that, or float8"
        )
    if inputs.query_offsets is not None and inputs.query_offsets.shape[0] == 0:
        raise InvalidInputError("query_offsets is empty; give the start of every sequence, and then the end")


def results(inputs: CacheInputs, options: Options) -> dict[str, Allocation]:
    """In the order that a call returns them."""
    *batch, rows, heads, _ = inputs.q.shape
    shapes = {
        "out": (*batch, rows, heads, inputs.v.shape[-1]),
        "lse": (*batch, heads, rows),
        "max_scores": (_sequences(inputs), heads),
    }
    return {it: Allocation(*View.contiguous(shapes[it]), dtype_of(it, inputs)) for it in asked_for(options)}


def plan(tensors: Tensors, options: Options, interleaved: bool) -> _launch.Run:
    inputs, given = CacheInputs(*tensors), named(CACHE_INPUTS, tensors)
    check(inputs)
    outputs, copies = results(inputs, options), small_copies(given)
    views = _planning.views_of(given, copies | outputs)
    keys = call_keys(options) | dtype_keys(inputs)
    if inputs.rotary_cos is not None:
        keys |= {"rotary_dtype": str(inputs.rotary_cos.dtype), "rotary_interleaved": interleaved}
    _check_sizes(inputs, views)
    described = [(name, *_four_axes(name, view, inputs), address) for name, (view, address) in views.items()]
    runs = _native.Runs.on_cache(keys, described)

    # A recorder takes the lengths as offsets.
    offsets = None
    if _planning.observers and inputs.key_lengths is not None:
        offsets = F.pad(inputs.key_lengths.cumsum(0), (1, 0))
    observed = Inputs(inputs.q, inputs.k, inputs.v, key_offsets=offsets)
    loaded = _planning.load(runs, observed, options.family, insists=True)
    if inputs.schedule is not None:
        _check_schedule(inputs.schedule, loaded.schedule_bytes)
    return _launch.runner(loaded, runs.operands, inputs.q.get_device(), CACHE_INPUTS, outputs, copies)


def small_copies(given: Mapping[str, Tensor]) -> dict[str, Allocation]:
    """Of the lengths, tables and the like that kernels cannot read as they are."""
    copies = {}
    for name, tensor in given.items():
        element, is_laid_out = TABLE[name].element, TABLE[name].is_strided or tensor.is_contiguous()
        is_ready = name == "schedule" or (is_laid_out and tensor.dtype == element)
        if isinstance(element, torch.dtype) and not is_ready:
            copies[name] = Allocation(*View.contiguous(tuple(tensor.shape)), element)
    return copies


def _four_axes(name: str, view: View, inputs: CacheInputs) -> View:
    if name == "schedule":
        return view
    dimensions = _dimensions(name, inputs)
    missing = len(dimensions) - len(view.shape)
    shape, strides = (1,) * missing + view.shape, (0,) * missing + view.strides
    places = _PLACES[dimensions]
    return View(
        tuple(1 if it is None else shape[it] for it in places),
        tuple(0 if it is None else strides[it] for it in places),
    )


def _check_sizes(inputs: CacheInputs, views: Mapping[str, tuple[View, int]]) -> None:
    """So that a refusal has the caller's names and order."""
    (*_, heads, dim), (pages, page, heads_k, _), (*_, heads_v, dim_v) = (it.shape for it in inputs[:3])
    sequences = _sequences(inputs)
    pages = sequences if inputs.page_table is None else pages
    wanted: dict[str, Sequence[Any]] = {
        "k": (pages, page, heads_k, dim),
        "v": (pages, page, heads_v, dim_v),
        "q_latent": (*inputs.q.shape[:-1], dim_v),
        "page_table": (sequences, ...),
        "new_offsets": (sequences + 1,),
        "sinks": (heads,),
    }
    wanted |= {name: (sequences,) for name in views if TABLE[name].axes == ("Sequences",)}
    if inputs.new_k is not None:
        rows = (sequences, inputs.new_k.shape[1]) if inputs.new_offsets is None else inputs.new_k.shape[:1]
        wanted |= {"new_k": (*rows, heads_k, dim), "new_v": (*rows, heads_v, dim_v)}
    if inputs.rotary_cos is not None:
        wanted["rotary_sin"] = inputs.rotary_cos.shape
    heads_of = {"Heads": heads, "KeyHeads": heads_k, "ValueHeads": heads_v}
    for name, (view, _) in views.items():
        title = _TITLES.get(name, name)
        match TABLE[name].axes:
            case ("Sequences", axis) if axis in heads_of:
                check_broadcasts(title, view.shape, "the sequences and heads", (sequences, heads_of[axis]))
        full = wanted.get(name, view.shape)
        full = tuple(size if it is ... else it for it, size in zip(full, view.shape, strict=True))
        if view.shape != full:
            raise InvalidInputError(f"{title} is {view.shape}; with the other tensors, it must be {full}")


def _check_schedule(schedule: Tensor, needed: int) -> None:
    if schedule.dtype != torch.int32 or not schedule.is_contiguous() or 4 * schedule.numel() < needed:
        raise InvalidInputError(
            f"the schedule is {schedule.dtype} of {tuple(schedule.shape)}, and this call reads {needed // 4} "
            "int32; give one that was made for as many sequences and heads, the same max_query_length, "
            "and under invariant() if the call is"
        )
