"""Turns a `score_mod` and a `mask_mod` into the text, tables and numbers of a call."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdpa_tune.torch._closures import fingerprint
from sdpa_tune.torch._internals import next_node_number
from sdpa_tune.torch._traced import BOOL, FLOAT, INT, InexpressibleError, Node, Traced, traced_device

Function = Callable[..., Any] | None

MOST_NUMBERS = 32
MOST_KEPT = 1024
# These tell nothing that a tensor's fingerprint does not.
_TRAITS = frozenset(("shape", "ndim", "dtype", "device", "dim", "size", "numel", "__len__"))
_POSITIONS = ("batch", "head", "query", "key")


class Functions(NamedTuple):
    score: str | None
    keep: str | None
    numbers: tuple[int | float, ...]
    # The score function reads the first so many tables.
    tables_of_score: int

    def types(self) -> tuple[type, ...]:
        """As keys, 1 and 1.0 are the same."""
        return tuple(map(type, self.numbers))


# By fingerprint: the functions and the places of their tables among its tensors, or why there are none.
_known: dict[Hashable, tuple[Functions, list[int]] | str] = {}


def functions_of(
    score_mod: Function, mask_mod: Function, device: torch.device
) -> tuple[Functions, list[Tensor]] | str:
    """With their tables. A text is the reason that they cannot be expressed."""
    marked = fingerprint(score_mod, mask_mod, device)
    if marked is not None and (known := _known.get(marked[0])) is not None:
        return known if isinstance(known, str) else (known[0], [marked[1][it] for it in known[1]])
    tracer = _Tracer()
    traced_device.set(device)
    try:
        found: tuple[Functions, list[Tensor]] | str = tracer.trace(score_mod, mask_mod)
    except InexpressibleError as cause:
        found = str(cause)
    # A function may count its calls, say, but what it computed must not depend on that.
    after = fingerprint(score_mod, mask_mod, device)
    if marked is None or after is None or tracer.has_computed:
        return found
    if len(_known) >= MOST_KEPT:
        _known.clear()
    places = {id(it): place for place, it in enumerate(after[1])}
    if isinstance(found, str):
        _known[after[0]] = found
    elif all(id(it) in places for it in found[1]):
        _known[after[0]] = (found[0], [places[id(it)] for it in found[1]])
    return found


class _Tracer(TorchFunctionMode):
    """Also sees what a function does with real tensors alone."""

    def __init__(self) -> None:
        super().__init__()
        self.has_computed = False
        self.own_nodes = 0
        self.tables: list[Tensor] = []
        self.numbers: list[int | float] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), keywords or {}
        if any(isinstance(it, Traced) for it in _flat((arguments, tuple(keywords.values())))):
            if function is Tensor.where:
                return Traced.of(arguments[0]).where(*arguments[1:], **keywords)
            return Traced.__torch_function__(function, types, arguments, keywords)
        if name == "_set_grad_enabled":
            raise InexpressibleError("`no_grad` or its like")
        self.has_computed |= (function.__self__.__name__ if name == "__get__" else name) not in _TRAITS
        before = next_node_number()
        result = function(*arguments, **keywords)
        self.own_nodes += next_node_number() - before
        return result

    def trace(self, score_mod: Function, mask_mod: Function) -> tuple[Functions, list[Tensor]]:
        positions = [Node(INT, name) for name in _POSITIONS]
        score = self.text("score_mod", score_mod, Node(FLOAT, "score"), *positions)
        tables_of_score, keep = len(self.tables), self.text("mask_mod", mask_mod, *positions)
        return Functions(
            None if score == "score" else score, keep, tuple(self.numbers), tables_of_score
        ), self.tables

    def text(self, title: str, function: Function, *arguments: Node) -> str | None:
        if function is None:
            return None
        first_node = next_node_number() - self.own_nodes
        try:
            with self:
                result = Traced.of(function(*map(Traced.of, arguments)))
            # Ours would be the derivative of its `forward`.
            if next_node_number() - self.own_nodes != first_node:
                raise InexpressibleError("a custom autograd Function")
            if result.shape.numel() != 1:
                raise InexpressibleError("more than one value as its result")
            result = result[(0,) * result.ndim]
            return self.written(
                (result.bool() if title == "mask_mod" and result.kind != BOOL else result).element(())
            )
        except InexpressibleError as cause:
            raise InexpressibleError(f"{title} uses {cause}") from cause
        except Exception as cause:
            # If the fault is the function's own, PyTorch reports it.
            self.has_computed = True
            raise InexpressibleError(f"{title} raised {type(cause).__name__} when traced: {cause}") from cause

    def written(self, result: Node) -> str:
        needed, waiting = {result}, [result]
        while waiting:
            new = set(waiting.pop().operands) - needed
            needed |= new
            waiting += new
        names: dict[Node, str] = {}
        parts: list[str] = []
        for node in sorted(needed, key=lambda it: it.serial):
            if isinstance(node.captured, Tensor) or node.operands:
                text = node.text.format(*map(names.get, node.operands), table=self.table(node.captured))
                names[node] = f"x{len(parts)}"
                parts.append(f"{names[node]} = {text}; ")
            elif node.captured is not None and len(self.numbers) < MOST_NUMBERS:
                names[node] = f"number{len(self.numbers)}"
                self.numbers.append(float(node.captured) if node.kind == FLOAT else int(node.captured))
            else:
                names[node] = node.text
        return "".join(parts) + names[result]

    def table(self, tensor: Tensor | None) -> str:
        if tensor is None:
            return ""
        place = next((place for place, it in enumerate(self.tables) if it is tensor), len(self.tables))
        self.tables[place : place + 1] = [tensor]
        return f"table{place}"


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, (tuple, list)) else (value,)
