"""A call's tensors, from the table in `src/problem/operand.rs`, and the order in which we list them.

A tuple of inputs may leave out the Nones at its end, so a call pays only for the tensors that it has.
"""

from collections import namedtuple
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from sdpa_tune import _native

Tensors = tuple[Tensor | None, ...]
# The one 8-bit dtype that a query may have.
E4M3 = torch.float8_e4m3fn


class Operand(NamedTuple):
    name: str
    # Its dtype, or the name of the tensor whose dtype it has.
    element: torch.dtype | str
    # Those of its four axes that can be longer than 1, as `Axis` in `src/problem/spec.rs` names them.
    axes: tuple[str, ...]
    # If not, kernels take it contiguous.
    is_strided: bool
    needs_cache: bool
    # What a forward call does with it: "Read", "Write" or "Unused".
    forward: str
    gradient_of: str | None
    # Whether its first axis stands for the batch dimensions.
    has_batch: bool


_ELEMENTS: dict[str, torch.dtype | str] = {
    "OfQ": "q",
    "OfOut": "out",
    "OfKv": "k",
    "OfMask": "mask",
    "OfRotary": "rotary_cos",
    "Opaque": torch.uint8,
    "Fixed(F32)": torch.float32,
    "Fixed(I32)": torch.int32,
    "Fixed(U64)": torch.int64,
}


def _operand(element: str, axes: list[str], **same: Any) -> Operand:
    long_axes = tuple(it for it in axes if it != "One")
    return Operand(element=_ELEMENTS[element], axes=long_axes, has_batch=axes[0] != "One", **same)


TABLE = {row["name"]: _operand(**row) for row in _native.operands()}
# The name of each tensor's gradient, if it has one.
GRADIENTS = {it.gradient_of: name for name, it in TABLE.items() if it.gradient_of}

# `scaled_dot_product_attention` gives these, by position. A summary with no mask stands for a boolean one.
_FIRST = ("q", "k", "v", "mask", "mask_summary")
_READ = tuple(name for name, it in TABLE.items() if it.forward == "Read" and name not in _FIRST)
INPUTS = (*_FIRST, *(name for name in _READ if not TABLE[name].needs_cache))
# Those of a call on a cache.
CACHE_INPUTS = ("q", "k", "v", *(name for name in _READ if name != "key_offsets"))
MASK, SUMMARY = INPUTS.index("mask"), INPUTS.index("mask_summary")
# The package makes these. Users give the others.
OWN_INPUTS = ("mask_summary", "seed")

# The results that an option of their name asks for. A call returns the output, those, and the statistics.
REQUESTS = tuple(name for name, it in TABLE.items() if it.forward == "Write" and name not in ("out", "stats"))
# Backward takes the results' gradients, what forward kept, and the inputs.
UPSTREAM = tuple(GRADIENTS[name] for name in ("out", *REQUESTS) if name in GRADIENTS)
KEPT = ("out", "stats")
BACKWARD_INPUTS = (*UPSTREAM, *KEPT, *INPUTS)
# No call does without these.
REQUIRED = ("out_grad", *KEPT, "q", "k", "v")

if TYPE_CHECKING:

    class _Named(tuple[Any, ...]):
        def __new__(cls, *tensors: Any, **named: Any) -> Self: ...
        def __getattr__(self, name: str) -> Any: ...

    class Inputs(_Named): ...

    class BackwardInputs(_Named): ...

    class CacheInputs(_Named): ...

else:
    Inputs = namedtuple("Inputs", INPUTS, defaults=[None] * len(INPUTS))
    BackwardInputs = namedtuple("BackwardInputs", BACKWARD_INPUTS, defaults=[None] * len(BACKWARD_INPUTS))
    CacheInputs = namedtuple("CacheInputs", CACHE_INPUTS, defaults=[None] * len(CACHE_INPUTS))


def forward_inputs(tensors: BackwardInputs) -> Inputs:
    return Inputs(*tensors[-len(INPUTS) :])


def named(names: tuple[str, ...], tensors: Tensors) -> dict[str, Tensor]:
    """Those that are there."""
    return {name: it for name, it in zip(names, tensors, strict=False) if it is not None}


def dtype_of(name: str, inputs: Inputs | CacheInputs) -> torch.dtype:
    """In which kernels take it."""
    element = TABLE[name].element
    if element == "out":
        return torch.bfloat16 if inputs.q.dtype == E4M3 else inputs.q.dtype
    return element if isinstance(element, torch.dtype) else getattr(inputs, element).dtype


def dtype_keys(inputs: Inputs | CacheInputs) -> dict[str, Any]:
    """Those of the call."""
    dtype = dtype_of("out", inputs)
    keys: dict[str, Any] = {"dtype": str(dtype), "fp8_q": inputs.q.dtype == E4M3}
    return keys if inputs.k.dtype == dtype else keys | {"kv_dtype": str(inputs.k.dtype)}


def schema(names: tuple[str, ...]) -> str:
    return ", ".join(f"Tensor {name}" if name in REQUIRED else f"Tensor? {name}" for name in names)
