"""Tells whether functions would do again what they did when they were traced, without running them.

It reads all that they can reach: closures, defaults, globals, and the attributes that their code names. What
it cannot see into, it does not vouch for, and then each call is traced.
"""

import builtins
import dis
import enum
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor

from sdpa_tune.torch._internals import has_call_hooks, members_of

# Past so many values, a trace is as quick.
MOST_VALUES = 400

_CONSTANTS = (type(None), bool, int, str, range, type(...), torch.dtype, torch.device, torch.Size)
# Nothing of theirs changes a result behind the tracer's back.
_TRUSTED = ("torch", "math", "operator", "_operator", "functools", "typing")
_PURE_BUILTINS = frozenset(
    {abs, all, any, bool, divmod, enumerate, float, int, isinstance, len, list, max, min, pow, print}
    | {range, reversed, round, slice, sorted, sum, tuple, zip}
)
_REFLECTIVE = frozenset(("__dict__", "__getattr__", "__getattribute__", "__class__", "__globals__"))
# Python calls special methods with no code naming them. These, it does not call on an object that exists.
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_UNCALLED = frozenset(
    (*_CONSTRUCTORS, "__repr__", "__getstate__", "__setstate__", "__init_subclass__", "__replace__")
)
# PyTorch's functions of such names tell of its own state, as `is_grad_enabled` does.
_QUERIES = ("is_", "get_", "are_")
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__
_MISSING = object()


class _OpaqueError(Exception):
    pass


def fingerprint(*functions: Any) -> tuple[Hashable, list[Tensor]] | None:
    """With the tensors that they reach. Functions with equal ones differ only in those tensors' contents."""
    reader = _Reader()
    try:
        reader.read_all(functions)
        reader.read_attributes()
    except _OpaqueError:
        return None
    return tuple(reader.marks), reader.tensors


@lru_cache(1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The globals and the attributes that it reads. None if it can reach more than those."""
    of_globals, of_attributes = [], []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            of_globals.append(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            of_attributes.append(instruction.argval)
        elif instruction.opname in ("IMPORT_NAME", "LOAD_NAME", "MATCH_CLASS"):
            return None
    for inner in (it for it in code.co_consts if isinstance(it, CodeType)):
        if (theirs := _names(inner)) is None:
            return None
        of_globals += theirs[0]
        of_attributes += theirs[1]
    if any(it in _REFLECTIVE or (it.startswith(_QUERIES) and it in vars(torch)) for it in of_attributes):
        return None
    return tuple(dict.fromkeys(of_globals)), tuple(dict.fromkeys(of_attributes))


def _is_trusted(module: str | None) -> bool:
    """PyTorch's layers read attributes, as a user's do."""
    name = module or ""
    return name.partition(".")[0] in _TRUSTED and not name.startswith("torch.nn.modules.")


class _Reader:
    def __init__(self) -> None:
        self.marks: list[Any] = []
        self.tensors: list[Tensor] = []
        # Each stays alive here, so that its id stays its own.
        self.seen: dict[int, tuple[int, Any]] = {}
        self.names: dict[str, None] = {"forward": None}
        # Of objects, classes and modules, each with how many of the names it has been searched for.
        self.namespaces: list[tuple[Mapping[str, Any], int]] = []

    def read_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.read(value)

    def read(self, value: Any) -> None:
        marks, kind = self.marks, type(value)
        if len(marks) > MOST_VALUES:
            raise _OpaqueError
        if kind in _CONSTANTS or value is _MISSING:
            marks.append((kind, value))
        elif kind is float:
            marks.append(value.hex())
        elif (known := self.seen.get(id(value))) is not None:
            marks.append(known[0])
        else:
            self.seen[id(value)] = (len(marks), value)
            self.read_new(value, kind)

    def read_new(self, value: Any, kind: type) -> None:
        marks = self.marks
        if kind is FunctionType:
            self.read_function(value)
        elif isinstance(value, Tensor):
            marks.append((kind, value.shape, value.dtype, value.device))
            self.tensors.append(value)
            self.search(vars(value))
        elif kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            marks.append((kind, len(value)))
            self.read_all(value)
            if kind not in (tuple, list):
                self.search_class(kind)
        elif kind is dict:
            marks.append((kind, len(value)))
            self.read_all(it for pair in value.items() for it in pair)
        elif kind in (MethodType, partial, property, staticmethod):
            marks.append(kind)
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            self.read_all(getattr(value, name, None) for name in parts)
        elif kind is BuiltinFunctionType:
            is_of_torch = value.__self__ is None and value.__qualname__.startswith("_VariableFunctionsClass")
            is_known = value in _PURE_BUILTINS or _is_trusted(value.__module__) or is_of_torch
            if not is_known or value.__name__.startswith(_QUERIES):
                raise _OpaqueError
            marks.append(value)
        elif isinstance(value, enum.Enum):
            marks.append(value)
            self.search(vars(value))
            self.search(vars(kind))
        elif kind is ModuleType:
            marks.append(value)
            if not _is_trusted(value.__name__):
                self.search(vars(value))
        elif isinstance(value, type):
            self.read_class(value)
        elif kind.__module__ == "_collections" and kind.__name__ == "_tuplegetter":
            marks.append(value)
        else:
            self.read_object(value, kind)

    def read_function(self, function: FunctionType) -> None:
        code = function.__code__
        self.marks.append(code)
        if not _is_trusted(function.__globals__.get("__name__")):
            names = _names(code)
            if names is None:
                raise _OpaqueError
            self.names.update(dict.fromkeys(names[1]))
            self.read_all(function.__globals__.get(it, vars(builtins).get(it, _MISSING)) for it in names[0])
            self.search(vars(function))
        self.read(function.__defaults__)
        self.read(function.__kwdefaults__)
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                contents = _MISSING
            self.read(contents)

    def read_class(self, kind: type) -> None:
        """One that a function names, and so may make an object of."""
        if kind.__module__ == "builtins" and kind not in _PURE_BUILTINS and not issubclass(kind, Exception):
            raise _OpaqueError
        self.search_class(kind, _UNCALLED.difference(_CONSTRUCTORS))

    def search_class(self, kind: type, uncalled: frozenset[str] = _UNCALLED) -> None:
        self.marks.append(kind)
        for it in kind.__mro__:
            if it is not torch.nn.Module and it.__module__ != "builtins" and not _is_trusted(it.__module__):
                if not _REFLECTIVE.isdisjoint(vars(it).keys() - {"__dict__"}):
                    raise _OpaqueError
                self.search(vars(it))
                for name, member in vars(it).items():
                    if (
                        name.startswith("__")
                        and name not in uncalled
                        and isinstance(member, (FunctionType, staticmethod))
                    ):
                        self.read_special(member)

    def read_special(self, method: Any) -> None:
        """Those that `dataclass` writes only read its fields."""
        if isinstance(method, FunctionType) and method.__code__.co_filename == "<string>":
            self.names.update(dict.fromkeys(method.__code__.co_names))
        else:
            self.read(method)

    def read_object(self, value: Any, kind: type) -> None:
        if kind is SimpleNamespace:
            self.marks.append(kind)
        # One of another size has slots, or state in C.
        elif (
            kind.__basicsize__ == _PLAIN_SIZE
            and hasattr(value, "__dict__")
            and not _is_trusted(kind.__module__)
        ):
            self.search_class(kind)
        else:
            raise _OpaqueError
        self.search(vars(value))
        if isinstance(value, torch.nn.Module):
            if has_call_hooks(value):
                raise _OpaqueError
            for members in members_of(value):
                self.search(members)

    def search(self, namespace: Mapping[str, Any]) -> None:
        if namespace:
            self.namespaces.append((namespace, 0))

    def read_attributes(self) -> None:
        """An attribute may lead to more code, and so to more names."""
        while any(count < len(self.names) for _, count in self.namespaces):
            for place, (namespace, count) in enumerate(self.namespaces):
                names = list(self.names)
                self.namespaces[place] = (namespace, len(names))
                for name in names[count:]:
                    if name in namespace:
                        self.marks.append((place, name))
                        self.read(namespace[name])
