"""What a call is made of."""

from typing import NamedTuple

from torch import Tensor
from typing_extensions import Unpack


class Options(NamedTuple):
    """All of a call but its tensors. The operators take these as their last arguments.

    The first five are those of `scaled_dot_product_attention`, which gives them by position.
    """

    causal: str | None = None
    scale: float | None = None
    dropout: float = 0.0
    enable_gqa: bool = False
    family: str | None = None
    allow_lowp_kv: bool = False
    k_scale: float = 1.0
    v_scale: float = 1.0
    keys_before: int | None = None
    keys_after: int | None = None
    softcap: float | None = None
    lse: bool = False
    weights: str | None = None


OPTIONS_SCHEMA = (
    "str? causal, float? scale, float dropout, bool enable_gqa, str? family, bool allow_lowp_kv, "
    "float k_scale, float v_scale, int? keys_before, int? keys_after, float? softcap, bool lse, str? weights"
)

Tensors = tuple[Tensor | None, ...]
# Q, K, V, the mask, its summary, the key lengths and dropout's seeds.
Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
INPUTS_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? summary, Tensor? key_lengths, Tensor? seed"
)
# The output, the row statistics, the log-sum-exp and the weights.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# The inputs, the output and the row statistics, then the gradients of the output, the log-sum-exp and the
# weights.
BackwardInputs = tuple[Unpack[Inputs], Tensor, Tensor, Tensor, Tensor | None, Tensor | None]
UPSTREAM_SCHEMA = "Tensor out, Tensor stats, Tensor out_grad, Tensor? lse_grad, Tensor? weights_grad"
# Of Q, K, V and the mask.
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
