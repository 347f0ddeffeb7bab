"""Has the layers of vision and audio towers make one call with offsets, in place of one for each image.

They do so only if the back end's name has "flash" in it. A whole model under such a name would load
FlashAttention and drop its masks, so only these layers see one.
"""

import inspect
from functools import cache
from typing import Any

from sdpa_tune.torch._checks import place_obstacle
from sdpa_tune.transformers._conventions import NAME
from sdpa_tune.transformers._weights import is_collected

PACKED_NAME = f"{NAME}_flash"
_TEXT_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class TowerConfig:
    """A layer's view of its tower's config, so that it follows `set_attn_implementation`."""

    def __init__(self, shared: Any) -> None:
        self.shared, self.is_packed = shared, False

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling ask an object that is still empty.
        if name == "shared" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)

    @property
    def _attn_implementation(self) -> Any:
        name = self.shared._attn_implementation
        return PACKED_NAME if self.is_packed and name == NAME else name

    @_attn_implementation.setter
    def _attn_implementation(self, name: Any) -> None:
        self.shared._attn_implementation = name


def pack_towers(model: Any) -> None:
    for layer in model.modules():
        kind: type = type(layer)
        if _splits_by_image(kind) and not isinstance(layer.config, TowerConfig):
            layer.config = TowerConfig(layer.config)
            layer.register_forward_pre_hook(_before_layer, with_kwargs=True)


@cache
def _splits_by_image(layer: Any) -> bool:
    code = getattr(inspect.unwrap(layer.forward), "__code__", None)
    names = {"is_flash_attention_requested", "ALL_ATTENTION_FUNCTIONS", "config", "cu_seqlens"}
    return code is not None and names <= {*code.co_names, *code.co_varnames, *code.co_cellvars}


def _before_layer(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if layer.config.shared._attn_implementation != NAME:
        return None
    states = arguments[0] if arguments else keywords.get("hidden_states")
    # Weights, and what goes to PyTorch, would be quadratic in all the images together.
    layer.config.is_packed = (
        states is not None
        and (states.dim() == 2 or states.shape[0] == 1)
        and place_obstacle(states) is None
        and not (keywords.get("output_attentions") or is_collected(layer))
    )
    # The text's offsets would clash with the layer's own.
    return arguments, {name: it for name, it in keywords.items() if name not in _TEXT_KEYWORDS}
