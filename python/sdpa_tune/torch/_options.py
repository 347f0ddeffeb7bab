"""All of a call but its tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_type_hints

from torch import Tag

from sdpa_tune.torch._operands import REQUESTS

# The values of `Options.layout`. The second is (..., rows, heads, dim). `attend` replaces the last.
CONTIGUOUS, HEADS_INSIDE_ROWS, AS_PYTORCH = "contiguous", "heads_inside_rows", "as_pytorch"


class Options(NamedTuple):
    """The operators take these as their last arguments.

    Each that is not in `_OWN` is the key of that name in `src/problem/call.rs`, passed on unless it has
    its default. The first five are those of `scaled_dot_product_attention`, which gives them by position.
    """

    causal: str | None = None
    scale: float | None = None
    dropout: float = 0.0
    enable_gqa: bool = False
    family: str | None = None
    # The order of the output's axes in memory, if it is not the query's.
    layout: str | None = None
    allow_lowp_kv: bool = False
    allow_fp8: bool = False
    q_scale: float = 1.0
    k_scale: float = 1.0
    v_scale: float = 1.0
    diagonal: str | None = None
    window: tuple[int, int] | None = None
    chunk: int | None = None
    softcap: float | None = None
    # Of a packed batch. Its offsets have one more element than it has sequences.
    sequences: int | None = None
    max_len_q: int | None = None
    max_len_k: int | None = None
    # Backward repeats its bits, whatever PyTorch's own switch says.
    deterministic: bool = False
    invariant: bool = False
    # Each asks for the result of its name. A call returns them in this order.
    lse: bool = False
    weights: str | None = None
    max_scores: bool = False


_TYPES = get_type_hints(Options)
# The kernels learn of a result from its tensor, unless its option says more than that it is wanted.
_SWITCHES = tuple(it for it in REQUESTS if _TYPES.get(it) is bool)
_OWN = ("enable_gqa", "family", "layout", "allow_lowp_kv", "deterministic", *_SWITCHES)
_PASSED_ON = [(place, name, Options()[place]) for place, name in enumerate(_TYPES) if name not in _OWN]
_REQUESTS = tuple((place, name) for place, name in enumerate(_TYPES) if name in REQUESTS)
_PLACES = {name: place for place, name in enumerate(_TYPES)}
_SCHEMA_TYPES = {
    spelled: name + mark
    for kind, name in [
        (bool, "bool"),
        (int, "SymInt"),
        (float, "float"),
        (str, "str"),
        (tuple[int, int], "int[]"),
    ]
    for spelled, mark in [(kind, ""), (kind | None, "?")]
}
OPTIONS_SCHEMA = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in _TYPES.items())
# The strides of an operator's results follow those of its inputs.
OPERATOR_TAGS = (Tag.needs_exact_strides, Tag.pt2_compliant_tag)


def options_from(arguments: Sequence[Any]) -> Options:
    """From an operator's arguments, in which a pair has become a list."""
    return Options(*[tuple(it) if isinstance(it, list) else it for it in arguments[-len(_TYPES) :]])  # type: ignore[arg-type]


def call_keys(options: Options) -> dict[str, Any]:
    return {name: options[place] for place, name, default in _PASSED_ON if options[place] != default}


def asked_for(options: Options) -> list[str]:
    """The results that the caller gets."""
    return ["out", *[name for place, name in _REQUESTS if options[place]]]


def with_option(options: Options, name: str, value: Any) -> Options:
    """The compiler of PyTorch 2.8 can neither follow `_replace` nor slice a named tuple."""
    fields: list[Any] = list(options)
    fields[_PLACES[name]] = value
    return Options(*fields)
