from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sdpa_tune._problem import Description
from sdpa_tune.torch._devices import Access

_Value = TypeVar("_Value")

__version__: str

def command_line(own_command: list[str], arguments: list[str]) -> int: ...
def device_obstacle(ordinal: int) -> str | None: ...
def first_match(
    candidates: tuple[tuple[int, Callable[..., bool], _Value], ...],
    tensors: tuple[object, ...],
    low_bits: int,
) -> _Value | None: ...

class Launcher:
    def __init__(
        self,
        access: Access,
        results: Sequence[tuple[object, ...] | None],
        *,
        run: Callable[[int, tuple[int, ...], int, tuple[int, int]], None] | None = None,
        places: Sequence[int | None] = ...,
        workspace: tuple[object, ...] | None = None,
        summary: tuple[int, int] | None = None,
    ) -> None: ...
    def __call__(self, inputs: tuple[object, ...]) -> Any: ...

class Problem:
    def __init__(self, description: Description) -> None: ...

class Runtime:
    def __init__(self, device: int) -> None: ...
    def plan(self, problem: Problem, family: str | None) -> Plan: ...
    def plan_mask_scan(self, problem: Problem) -> MaskScan: ...

class MaskScan:
    @property
    def summary_bytes(self) -> int: ...
    def run(self, stream: int, mask: int, summary: int) -> None: ...

class Plan:
    @property
    def workspace_bytes(self) -> int: ...
    def run(
        self, stream: int, addresses: tuple[int, ...], workspace: int, summary: tuple[int, int]
    ) -> None: ...
