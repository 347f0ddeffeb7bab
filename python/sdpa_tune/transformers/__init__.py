"""An attention back end for Hugging Face `transformers` 5. Grouped keys and values arrive uncopied."""

from transformers import AttentionInterface, AttentionMaskInterface

from sdpa_tune.transformers._batching import BATCHING_NAME, attend_in_batch, watch_batching
from sdpa_tune.transformers._conventions import NAME
from sdpa_tune.transformers._layer import attend
from sdpa_tune.transformers._loading import watch_loading
from sdpa_tune.transformers._masks import make_mask
from sdpa_tune.transformers._towers import PACKED_NAME

__all__ = ["register"]


def register() -> str:
    """Registers the back end, and returns its name.

    >>> model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=register())

    Building a model with that name raises `UnsupportedError` if the model cannot take a back end, and
    warns if none of its layers would call one.
    """
    AttentionInterface.register(NAME, attend)
    AttentionInterface.register(PACKED_NAME, attend)
    AttentionInterface.register(BATCHING_NAME, attend_in_batch)
    AttentionMaskInterface.register(NAME, make_mask)
    watch_loading()
    watch_batching()
    return NAME
