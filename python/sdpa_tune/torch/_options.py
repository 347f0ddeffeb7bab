"""What a call is made of."""

from typing import Any, NamedTuple

from torch import Tag, Tensor
from typing_extensions import Unpack

# The values of `Options.layout`. The second is (..., rows, heads, dim). `attend` replaces the last.
CONTIGUOUS, HEADS_INSIDE_ROWS, AS_PYTORCH = "contiguous", "heads_inside_rows", "as_pytorch"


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
    # The order of the output's axes in memory, if it is not the query's.
    layout: str | None = None


def with_layout(options: Options, layout: str | None) -> Options:
    """The compiler of PyTorch 2.8 can neither follow `_replace` nor slice a named tuple."""
    fields: list[Any] = list(options)
    fields[-1] = layout
    return Options(*fields)


OPTIONS_SCHEMA = (
    "str? causal, float? scale, float dropout, bool enable_gqa, str? family, bool allow_lowp_kv, "
    "float k_scale, float v_scale, int? keys_before, int? keys_after, float? softcap, bool lse, "
    "str? weights, str? layout"
)
# The strides of an operator's results follow those of its inputs.
OPERATOR_TAGS = (Tag.needs_exact_strides, Tag.pt2_compliant_tag)

Tensors = tuple[Tensor | None, ...]
# Q, K, V, the mask, its summary, the key lengths and dropout's seeds.
Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
INPUTS_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? summary, Tensor? key_lengths, Tensor? seed"
)
# The output, the row statistics, the log-sum-exp and the weights.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# The inputs, the output and the row statistics, then the gradients of the output, the log-sum-exp and the
# weights. A summary with no mask stands for a boolean one.
BackwardInputs = tuple[Unpack[Inputs], Tensor, Tensor, Tensor, Tensor | None, Tensor | None]
UPSTREAM_SCHEMA = "Tensor out, Tensor stats, Tensor out_grad, Tensor? lse_grad, Tensor? weights_grad"
# Of Q, K, V and the mask.
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
