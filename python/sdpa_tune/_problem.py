"""What the extension module is told about a call."""

from collections.abc import Sequence
from typing import NamedTuple

# The order of a call's tensors, wherever they are listed. Backward has the gradients of the weights
# and of the log-sum-exp in their places. Those before STATS have strides; the rest are contiguous.
Q, K, V, OUT, MASK, WEIGHTS, OUT_GRAD, Q_GRAD, K_GRAD, V_GRAD, MASK_GRAD = range(11)
STATS, LSE, KEY_LENGTHS, SEED = range(11, 15)
OPERANDS = range(15)


class Description(NamedTuple):
    """The arguments of the Rust `ProblemBuilder`."""

    dtype: str
    q_shape: Sequence[int]
    heads_kv: Sequence[int]
    len_k: int
    head_dim_v: int
    # The strides and the alignment of each tensor that has strides.
    layouts: Sequence[tuple[Sequence[int], int]]
    mask_dtype: str | None = None
    mask_prepared: bool = False
    causal: str | None = None
    window: tuple[int, int] | None = None
    key_lengths: bool = False
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    lowp_kv: tuple[str, float, float] | None = None
    weights: str | None = None
    backward: bool = False
    deterministic: bool = False
    mask_grad: Sequence[int] | None = None
