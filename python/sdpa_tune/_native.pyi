from collections.abc import Sequence

__version__: str

class Problem:
    def __init__(
        self,
        dtype: str,
        q_shape: Sequence[int],
        heads_kv: Sequence[int],
        len_k: int,
        head_dim_v: int,
        layouts: Sequence[tuple[Sequence[int], int]],
        mask_dtype: str | None,
        mask_prepared: bool,
        causal: bool,
        scale: float | None,
        lowp_kv: tuple[str, float, float] | None,
    ) -> None: ...

class Runtime:
    def __init__(self, device: int) -> None: ...
    def plan(self, problem: Problem) -> Plan: ...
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
