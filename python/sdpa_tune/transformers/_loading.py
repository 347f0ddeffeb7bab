"""Checks each model that is built for this back end. `transformers` has no hook for that."""

import copy
import inspect
import warnings
from functools import cache, partial, wraps
from typing import Any, NoReturn

from transformers import PreTrainedModel

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.transformers._conventions import NAME, calls_back_end, globals_of, remedy
from sdpa_tune.transformers._towers import pack_towers


@cache
def watch_loading() -> None:
    """Wraps the methods that a model calls before and after it builds its layers."""
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @wraps(choose)
    def before_layers(model: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = choose(model, *arguments, **keywords)
        if chosen == NAME:
            _refuse_in_tables(model)
            # In `set_attn_implementation`, the layers already exist.
            pack_towers(model)
        return chosen

    @wraps(finish)
    def after_layers(model: Any) -> None:
        finish(model)
        if model.config._attn_implementation == NAME:
            _keep_indexers_eager(model)
            pack_towers(model)
            _warn_if_never_called(model)

    PreTrainedModel.get_correct_attn_implementation = before_layers
    PreTrainedModel.post_init = after_layers


def _refuse_in_tables(model: Any) -> None:
    """Some models look up a layer's class by the back end's name. Others in the same file may not."""
    for table in globals_of(type(model)):
        if type(table) is dict and inspect.isclass(table.get("eager")):
            table[NAME] = partial(_refuse, "sdpa" in table)


def _refuse(supports_sdpa: bool, *arguments: Any, **keywords: Any) -> NoReturn:
    names = [type(model).__name__ for model in _models_being_built()] or ["this model"]
    raise UnsupportedError(
        f"{names[-1]} has attention layers that cannot take a back end; {remedy(supports_sdpa)}"
    )


def _keep_indexers_eager(model: Any) -> None:
    """An indexer that knows of another back end has its layer drop the mask, padding included."""
    for layer in model.modules():
        indexer = getattr(layer, "indexer", None)
        if hasattr(indexer, "block_size") and hasattr(indexer, "config"):
            layer.indexer.config = copy.copy(layer.indexer.config)
            layer.indexer.config._attn_implementation = "eager"


def _warn_if_never_called(model: Any) -> None:
    is_a_part = any(it is not model for it in _models_being_built())
    if not is_a_part and not any(calls_back_end(it) for it in {type(it) for it in model.modules()}):
        warnings.warn(
            f"{type(model).__name__} never calls an attention back end, so it will not run on sdpa-tune; "
            f"{remedy(model._supports_sdpa)}",
            stacklevel=3,
        )


def _models_being_built() -> list[Any]:
    """From the innermost to the one that the user asked for."""
    frame, selves = inspect.currentframe(), []
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            selves.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return [it for it in selves if isinstance(it, PreTrainedModel)]
