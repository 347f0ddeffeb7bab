"""Only `_internals.py` may use PyTorch's private names, so that a new release has one place to mend."""

import ast
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

import sdpa_tune

PACKAGE = Path(sdpa_tune.__file__).parent
SOURCES = sorted(str(it.relative_to(PACKAGE)) for it in PACKAGE.rglob("*.py") if it.name != "_internals.py")
# Objects that the package handles, under names of its own.
HANDLED = (
    torch.Tensor,
    torch.nn.Module(),
    torch.autograd.Function,
    torch.library.Library,
    torch.ops.aten.add.Tensor,
)


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def private_names(source: str) -> Iterator[str]:
    nodes, from_torch = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                if path[0] == "torch":
                    from_torch.add(alias.asname or alias.name.partition(".")[0])
                    yield from filter(is_private, path)
    members = {name for it in HANDLED for name in dir(it) if is_private(name)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr in members or ast.unparse(node).partition(".")[0] in from_torch:
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in members:
            yield str(node.value)


@pytest.mark.parametrize("source", SOURCES)
def test_no_other_module_has_one(source: str) -> None:
    assert list(private_names((PACKAGE / source).read_text())) == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import torch._dynamo", ["_dynamo"]),
        ("from torch import _C", ["_C"]),
        ("import torch; torch._C.DispatchKey", ["_C"]),
        ("from torch.autograd import forward_ad as fw; fw._current_level", ["_current_level"]),
        ("mask._version", ["_version"]),
        ("getattr(module, '_forward_hooks')", ["_forward_hooks"]),
        ("import torch; torch.__version__; prepared._summary", []),
    ],
)
def test_each_way_to_reach_one_is_found(source: str, found: list[str]) -> None:
    assert list(private_names(source)) == found
