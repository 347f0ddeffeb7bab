"""Recognizes the mask functions that `transformers` composes, by their code. Any other is an overlay."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Tensor]

# Each of these makes a closure.
_FACTORIES = (
    "and_masks",
    "chunked_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
    "sliding_window_bidirectional_overlay",
    "sliding_window_overlay",
)
_NAMES = {
    code: name
    for name in _FACTORIES
    if hasattr(masking_utils, name)
    for code in getattr(masking_utils, name).__code__.co_consts
    if hasattr(code, "co_freevars")
} | {
    masking_utils.causal_mask_function.__code__: "causal",
    masking_utils.bidirectional_mask_function.__code__: "bidirectional",
}


class Pattern(NamedTuple):
    is_causal: bool = False
    window: tuple[int, int | None] | None = None
    chunk: int | None = None
    # The number of each token's document in its row, and the positions that its chunk goes by.
    documents: Tensor | None = None
    positions: Tensor | None = None


def pattern_of(function: MaskFunction) -> Pattern | None:
    """None unless the kernels have a rule for each part."""
    found: dict[str, Any] = {}
    for name, captured in _parts(function):
        rule: dict[str, Any]
        match name, captured:
            case "bidirectional", _:
                continue
            case "causal", _:
                rule = {"is_causal": True}
            case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
                rule = {"window": (size - 1, None)}
            case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
                rule = {"window": (size, size)}
            case "chunked_overlay", {"chunk_size": int(size)} if size > 0:
                rule = {"chunk": size}
            case "packed_sequence_mask_function", {"packed_sequence_mask": documents}:
                rule = {"documents": documents}
            case "remap_positions_for_packed_sequence", {"position_ids": positions}:
                rule = {"positions": positions}
            case _:
                return None
        if rule.keys() & found.keys():
            return None
        found |= rule
    return None if "positions" in found and "documents" not in found else Pattern(**found)


def _parts(function: Any) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """The functions that must all be true, each by its name and the variables that it has captured."""
    name = _NAMES.get(getattr(function, "__code__", None))
    if name is None:
        yield None, {}
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    captured = {variable: cell.cell_contents for variable, cell in cells}
    if name == "and_masks":
        for part in captured.get("mask_functions", [None]):
            yield from _parts(part)
        return
    yield name, captured
    if name == "remap_positions_for_packed_sequence":
        yield from _parts(captured.get("mask_function"))
