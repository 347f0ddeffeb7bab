"""Stand-ins for the arguments of a `score_mod` or a `mask_mod`, and PyTorch's operators on them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

# The types of the functions' language. An operation has the highest of its operands.
BOOL, INT, LONG, FLOAT = range(4)
_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32)
# A sum over more would not fit a function.
LONGEST_REDUCTION = 128

_PYTHON_DTYPES: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}

_serials = itertools.count()
# That of the call being traced.
traced_device: ContextVar[torch.device] = ContextVar("traced_device")


class InexpressibleError(Exception):
    """Its message says what the function uses."""


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An operation. `text` has a `{}` for each operand, and a load's has `{table}` too."""

    kind: int
    text: str
    operands: tuple[Node, ...] = ()
    # A number that may become an argument, or the tensor of a load.
    captured: Any = None
    serial: int = field(default_factory=partial(next, _serials))


Index = tuple[Node, ...]


class Traced:
    """A tensor of formulas, nearly always of just one. Elements are made only when they are asked for."""

    def __init__(self, shape: Sequence[int], element: Callable[[Index], Node]) -> None:
        self.shape, self.ndim = torch.Size(shape), len(shape)
        only = None if shape else element(())
        self.element = element if only is None else lambda _: only

    @staticmethod
    def of(value: Any) -> Traced:
        if isinstance(value, Traced):
            return value
        if isinstance(value, Tensor):
            if value.dtype == torch.float64 and value.dim():
                raise InexpressibleError("a table of float64")
            text, kind = "{table}[" + ", ".join(["{}"] * value.dim()) + "]", _kind(value.dtype)
            return Traced(value.shape, lambda index: Node(kind, text, index, value))
        node = value if isinstance(value, Node) else _number(value)
        return Traced((), lambda _: node)

    @property
    def kind(self) -> int:
        return self.element((literal(0),) * self.ndim).kind

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.kind]

    @property
    def device(self) -> torch.device:
        return traced_device.get()

    def become(self, other: Traced) -> Traced:
        """For an operation in place. Lazy elements would see it too early or too late."""
        if self.ndim or other.ndim:
            raise InexpressibleError("an operation in place on several values")
        self.element = other.element
        return self

    def clone(self) -> Traced:
        return Traced(self.shape, self.element)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_operation(name), self)

    def __getitem__(self, index: Any) -> Traced:
        return _index(self, index)

    def where(self, condition: Any, other: Any) -> Traced:
        return _where(condition, self, other)

    def __bool__(self) -> bool:
        raise InexpressibleError("Python's `if`, `and`, `or`, `min` or `max` on a position or a score")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (_index(self, it) for it in range(len(self)))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = str(getattr(function, "__name__", function))
        # A registered operator may share a name with PyTorch's own.
        if hasattr(function, "op") or hasattr(function, "namespace"):
            name = str(function)
        return _operation(name)(*arguments, **(keywords or {}))


def literal(value: bool | int | float) -> Node:
    is_short = -(1 << 31) <= value < 1 << 31
    kind = (
        FLOAT if isinstance(value, float) else BOOL if isinstance(value, bool) else INT if is_short else LONG
    )
    return Node(kind, f"({value!r})")


def _number(value: Any) -> Node:
    if not isinstance(value, (int, float)):
        raise InexpressibleError(f"an operand of the class {type(value).__name__}")
    written = literal(float(value) if isinstance(value, float) else value)
    return written if written.kind in (BOOL, LONG) else Node(written.kind, written.text, captured=value)


def _kind(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        raise InexpressibleError("complex numbers")
    return FLOAT if dtype.is_floating_point else {torch.bool: BOOL, torch.int64: LONG}.get(dtype, INT)


def _apply(text: str, kind: Callable[[list[int]], int], *values: Any) -> Traced:
    """Elementwise, with broadcasting."""
    operands = [Traced.of(it).clone() for it in values]
    shapes = [it.shape for it in operands if it.ndim]
    shape = torch.broadcast_shapes(*shapes) if shapes else ()

    def element(index: Index) -> Node:
        def own(it: Traced) -> Index:
            pairs = zip(it.shape, index[len(index) - it.ndim :], strict=True)
            return tuple(literal(0) if size == 1 else at for size, at in pairs)

        nodes = tuple(it.element(own(it)) for it in operands)
        result = Node(kind([it.kind for it in nodes]), text, nodes)
        if result.kind == INT and text != "int({})" and _are_narrow(nodes):
            raise InexpressibleError("arithmetic in integers of 8 or 16 bits")
        return result

    return Traced(shape, element)


def _are_narrow(nodes: Sequence[Node]) -> bool:
    """Whether PyTorch would compute in fewer than 32 bits. A plain number widens nothing."""
    typed = [it for it in nodes if it.kind == INT and not (it.text.startswith("(") and not it.operands)]
    return bool(typed) and all(isinstance(it.captured, Tensor) and it.captured.itemsize < 4 for it in typed)


def _elementwise(text: str, kind: int | None = None) -> Callable[..., Traced]:
    def operation(*values: Any) -> Traced:
        if len(values) != text.count("{}"):
            raise InexpressibleError(f"`{text.replace('{}', 'x')}` with {len(values)} operands")
        return _apply(text, max if kind is None else lambda _: kind, *values)

    return operation


def _index(value: Any, given: Any) -> Traced:
    source, parts = Traced.of(value), list(given) if isinstance(given, tuple) else [given]
    whole_axes = [slice(None)] * (source.ndim - sum(it is not None and it is not ... for it in parts))
    dots = next((place for place, it in enumerate(parts) if it is ...), len(parts))
    parts[dots : dots + 1] = whole_axes
    # For each axis of the source: its index, or the axis of the result that it runs along and how.
    axes: list[Node | tuple[int, range]] = []
    shape: list[int] = []
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            axes.append((len(shape), taken := range(source.shape[len(axes)])[part]))
            shape.append(len(taken))
        else:
            axes.append(_position(part))

    def element(index: Index) -> Node:
        def along(axis: int, taken: range, size: int) -> Node:
            at = index[axis]
            if taken == range(size):
                return at
            start = f"where({{0}} < 0, {{0}} + {len(taken)}, {{0}})"
            return Node(at.kind, f"{start} * {taken.step} + {taken.start}", (at,))

        pairs = zip(axes, source.shape, strict=True)
        return source.element(tuple(it if isinstance(it, Node) else along(*it, size) for it, size in pairs))

    return Traced(shape, element)


def _position(part: Any) -> Node:
    at = Traced.of(part)
    if at.ndim or at.kind not in (INT, LONG):
        raise InexpressibleError("an index that is not one integer")
    return at.element(())


def _reduce(combine: Callable[..., Traced], value: Any, dim: int | None = None) -> Traced:
    source = Traced.of(value)
    if source.ndim == 0:
        return source
    if dim is None:
        return _reduce(combine, _reduce(combine, source, 0))
    before, size = (slice(None),) * (dim % source.ndim), source.shape[dim]
    if not 0 < size <= LONGEST_REDUCTION:
        raise InexpressibleError(f"a reduction over {size} elements")
    return reduce(combine, (_index(source, (*before, literal(it))) for it in range(size)))


def _cast(value: Any, *given: Any, **named: Any) -> Traced:
    """Floats are float32 throughout, and devices do not matter."""
    dtypes = [
        _PYTHON_DTYPES.get(it) if isinstance(it, type) else getattr(it, "dtype", it)
        for it in (*given, *named.values())
    ]
    dtype = next((it for it in dtypes if isinstance(it, torch.dtype)), None)
    if dtype is None:
        if not all(isinstance(it, (torch.device, bool)) for it in dtypes):
            raise InexpressibleError("a cast to neither a dtype nor a device")
        return Traced.of(value)
    if dtype == torch.float64 or (dtype != torch.bool and not dtype.is_floating_point and dtype.itemsize < 4):
        raise InexpressibleError(f"a cast to {dtype}")
    return _elementwise(("bool({})", "int({})", "long({})", "float({})")[_kind(dtype)], _kind(dtype))(value)


def _filled(like: Any, shape: Sequence[int], value: Any, dtype: torch.dtype | None) -> Traced:
    node = _cast(value, dtype or like.dtype).element(())
    return Traced(shape, lambda _: node)


def _dividing(text: str) -> Callable[..., Traced]:
    """Kernels divide quickly by an integer argument, but only by a positive one."""
    operation = _elementwise(text)
    return lambda x, y: operation(x, literal(y) if isinstance(y, int) and y < 1 else y)


def _power(base: Any, exponent: Any) -> Traced:
    """These few need no logarithm."""
    is_easy = isinstance(exponent, (int, float)) and exponent in (0.5, *range(1, 9))
    return _elementwise("{} ** {}")(base, literal(exponent) if is_easy else exponent)


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _elementwise("{} / {}", FLOAT)(x, y)
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    return _formula("where(({0} < 0) != ({1} < 0), -1, 1) * (abs({0}) // abs({1}))", None)(x, y)


def _clamp(value: Any, min: Any = None, max: Any = None) -> Traced:
    raised = Traced.of(value) if min is None else _maximum(value, min)
    return raised if max is None else _minimum(raised, max)


def _where(condition: Any, input: Any, other: Any) -> Traced:
    return _apply("where({}, {}, {})", lambda kinds: max(kinds[1:]), condition, input, other)


def _formula(text: str, kind: int | None = FLOAT) -> Callable[..., Traced]:
    """`text` names its operands by number."""
    return partial(_apply, text, max if kind is None else lambda _: kind)


def _activation(text: str, kind: int | None = FLOAT) -> Callable[..., Traced]:
    def activation(value: Traced, *, inplace: bool = False) -> Traced:
        result = _formula(text, kind)(value)
        return value.become(result) if inplace else result

    return activation


def _gelu(value: Any, approximate: str = "none") -> Traced:
    tanh = f"tanh({math.sqrt(2 / math.pi)} * ({{0}} + 0.044715 * {{0}} ** 3))"
    step = tanh if approximate == "tanh" else f"erf({{0}} * {math.sqrt(0.5)})"
    return _formula(f"0.5 * {{0}} * (1 + {step})")(value)


def _round(value: Any) -> Traced:
    """Halves go to the even neighbour."""
    near = "floor({0}) + ({0} - floor({0}) > 0.5 or {0} - floor({0}) == 0.5 and floor({0}) % 2 == 1)"
    return _formula(near, None)(value)


_floor_divide, _maximum, _minimum = (
    _dividing("{} // {}"),
    _elementwise("max({}, {})"),
    _elementwise("min({}, {})"),
)
_sign = _formula("where({0} > 0, 1, where({0} < 0, -1, {0} * 0))", None)
# Neither it nor its derivative can overflow. At 0 it has the slope of the positive side.
_DECAY = "exp(min(-{0}, {0}))"
_SIGMOID = f"(where({{0}} >= 0, 1, {_DECAY}) / (1 + {_DECAY}))"
_SOFTPLUS = f"max({{0}}, 0) + log1p({_DECAY})"

# Python's own, less their underscores. Each also works from the right.
_BINARY: dict[str, Callable[..., Any]] = {
    "add": _elementwise("{} + {}"),
    "sub": _elementwise("{} - {}"),
    "mul": _elementwise("{} * {}"),
    "truediv": _divide,
    "floordiv": _floor_divide,
    "mod": _dividing("{} % {}"),
    "pow": _power,
    "and": _elementwise("{} & {}"),
    "or": _elementwise("{} | {}"),
    "xor": _elementwise("{} ^ {}"),
    "lshift": _elementwise("{} << {}"),
    "rshift": _elementwise("{} >> {}"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SPECIAL: dict[str, Callable[..., Any]] = {
    **_BINARY,
    **{f"r{name}": lambda x, y, it=it: it(y, x) for name, it in _BINARY.items()},
    **{f"i{name}": lambda x, y, it=it: _traced(x).become(it(x, y)) for name, it in _BINARY.items()},
    **{name: _elementwise(f"{{}} {symbol} {{}}", BOOL) for name, symbol in _COMPARISONS.items()},
    "neg": _elementwise("-{}"),
    "pos": Traced.of,
    "abs": _elementwise("abs({})"),
    "invert": _elementwise("~{}"),
    "matmul": lambda x, y: _OPERATIONS["dot"](x, y),
}
for _name, _it in _SPECIAL.items():
    setattr(Traced, f"__{_name}__", lambda *values, it=_it: it(*values))


def _traced(value: Any) -> Traced:
    if not isinstance(value, Traced):
        raise InexpressibleError("an operation in place on a tensor")
    return value


def _dot(x: Any, y: Any) -> Traced:
    if (x.ndim, y.ndim) != (1, 1):
        raise InexpressibleError("a product of matrices")
    return _reduce(operator.add, _BINARY["mul"](x, y))


def _unsqueeze(value: Any, dim: int) -> Traced:
    return _index(value, (*[slice(None)] * (dim % (value.ndim + 1)), None))


def _extreme(name: str, x: Any, other: Any) -> Traced:
    """At a tie, each operand gets half of the gradient."""
    if isinstance(other, int):
        raise InexpressibleError(f"`{name}` along a dimension")
    is_float = FLOAT in (Traced.of(x).kind, Traced.of(other).kind)
    shared = f"0.5 * {name}({{0}}, {{1}}) + 0.5 * {name}({{1}}, {{0}})"
    return _formula(shared if is_float else f"{name}({{0}}, {{1}})", None)(x, other)


_FLOATING = ("tanh", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "sin", "cos", "erf")
_CASTS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64} | dict.fromkeys(
    ("float", "half", "bfloat16"), torch.float32
)
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_SPECIAL,
    **{name: _elementwise(f"{name}({{}})", FLOAT) for name in _FLOATING},
    **{name: _elementwise(f"{name}({{}})") for name in ("floor", "ceil")},
    **{name: lambda value, dtype=dtype: _cast(value, dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("to", "type", "type_as"), _cast),
    "clone": Traced.clone,
    "contiguous": Traced.of,
    "getitem": _index,
    "div": _divide,
    "fmod": _formula("where({0} < 0, -1, 1) * (abs({0}) % abs({1}))", None),
    **{name: partial(_extreme, name[:3]) for name in ("max", "min", "maximum", "minimum")},
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda value, max: _clamp(value, max=max),
    "masked_fill": lambda input, mask, value: _where(mask, value, input),
    "logical_and": _elementwise("bool({}) & bool({})", BOOL),
    "logical_or": _elementwise("bool({}) | bool({})", BOOL),
    "logical_xor": _elementwise("bool({}) ^ bool({})", BOOL),
    "logical_not": _elementwise("not {}", BOOL),
    "sign": _sign,
    "round": _round,
    "trunc": _formula("where({0} < 0, ceil({0}), floor({0}))", None),
    "square": _formula("{0} * {0}", None),
    "reciprocal": _formula("1 / {0}"),
    "rsqrt": _formula("1 / sqrt({0})"),
    "log10": _formula(f"log({{0}}) / {math.log(10)}"),
    "sigmoid": _formula(_SIGMOID),
    "relu": _activation("max(0, {0})", None),
    "silu": _activation("{0} * " + _SIGMOID),
    "softplus": _activation(_SOFTPLUS),
    "log_sigmoid": lambda value: _formula(f"-({_SOFTPLUS})")(-value),
    "gelu": _gelu,
    "sum": lambda value, dim=None: _reduce(operator.add, _formula("{} + 0", None)(value), dim),
    "any": lambda value, dim=None: _reduce(operator.or_, _cast(value, torch.bool), dim),
    "all": lambda value, dim=None: _reduce(operator.and_, _cast(value, torch.bool), dim),
    "dot": _dot,
    "unsqueeze": _unsqueeze,
    "where": _where,
    "new_ones": lambda like, size, dtype=None, device=None: _filled(like, size, literal(1), dtype),
    "new_zeros": lambda like, size, dtype=None, device=None: _filled(like, size, literal(0), dtype),
    "new_full": lambda like, size, value, dtype=None, device=None: _filled(like, size, value, dtype),
    "ones_like": lambda like, dtype=None, device=None: _filled(like, like.shape, literal(1), dtype),
    "zeros_like": lambda like, dtype=None, device=None: _filled(like, like.shape, literal(0), dtype),
    "full_like": lambda like, value, dtype=None, device=None: _filled(like, like.shape, value, dtype),
}
_SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "invert",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
}


def _operation(name: str) -> Callable[..., Any]:
    """By the name of a function of PyTorch, or of a tensor's method."""
    bare = name[2:-2] if name.startswith("__") else name
    found = _OPERATIONS.get(_SYNONYMS.get(bare, bare))
    if found is None:
        raise InexpressibleError(f"`{name}`")

    def operation(*arguments: Any, **keywords: Any) -> Any:
        try:
            return found(*arguments, **keywords)
        except TypeError as cause:
            raise InexpressibleError(f"`{name}` with these arguments") from cause

    return operation
