"""What a model's code lets us do with its masks.

Under eager attention the mask holds every rule, and no mask means no rule. `sdpa` drops a plain causal
mask and goes by each layer's `is_causal`, which is quicker, but wrong for a layer that misstates it or
works on the mask itself. So we read the layers' source, and drop the mask only where neither can happen.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel

from sdpa_tune.torch._internals import constant_while_compiling

# Some models refuse a name that has "sdpa" in it.
NAME = "tuned"


def remedy(supports_sdpa: bool) -> str:
    if supports_sdpa:
        return 'load it with attn_implementation="sdpa" and call sdpa_tune.torch.patch()'
    return 'load it with attn_implementation="eager"'


@constant_while_compiling
def takes_boolean_masks(config: type) -> bool:
    """The others may add the mask to scores of their own."""
    models = _models_of(config)
    return bool(models) and all(model._supports_sdpa for model in models)


def goes_by_is_causal(config: Any) -> bool:
    """Whether the layers of this config may be left without their causal mask."""
    # Read directly, as each attribute of a config takes microseconds.
    settings = config.__dict__
    # A tower shares its file with the text model, and may have copied `is_causal = True` from it.
    if not ("vocab_size" in settings or reads_text(config)) or not has_plain_layers(type(config)):
        return False
    # These settings turn the layers' `is_causal` off, and not always the mask.
    is_both_ways = settings.get("use_bidirectional_attention") in (True, "all")
    return settings.get("is_causal", True) and not is_both_ways


def reads_text(config: Any) -> bool:
    return hasattr(config, "vocab_size")


@constant_while_compiling
def has_plain_layers(config: type) -> bool:
    return _has_plain_layers(config)


@cache
def leaves_masks_to_us(config: type) -> bool:
    """Whether its layers call a back end, and none of those works on the mask."""
    layers = _layers_of(config)
    try:
        return bool(layers) and all(_only_passes_mask_on(it) for it in layers if _masks_in(it))
    except (OSError, TypeError):  # There is no source to read.
        return False


@cache
def takes_output_attentions(forward: Callable[..., Any]) -> bool:
    return "output_attentions" in inspect.signature(forward).parameters


def calls_back_end(layer: type) -> bool:
    methods = (inspect.unwrap(it) for base in _own_bases(layer) for it in vars(base).values() if callable(it))
    return any(inspect.isfunction(it) and "ALL_ATTENTION_FUNCTIONS" in it.__code__.co_names for it in methods)


def globals_of(model: type) -> list[Any]:
    """All that the files of a model and of its bases define or import."""
    files = (sys.modules.get(base.__module__) for base in _own_bases(model))
    return [it for file in dict.fromkeys(files) if file is not None for it in vars(file).values()]


def _own_bases(module: type) -> list[type]:
    return [it for it in module.__mro__ if it not in PreTrainedModel.__mro__]


@cache
def _models_of(config: type) -> list[Any]:
    package = config.__module__.rpartition(".")[0]
    # A tower's config may have no model class of its own.
    return [it for it in _subclasses(PreTrainedModel) if it.config_class is config] or [
        it for it in _subclasses(PreTrainedModel) if package and it.__module__.startswith(f"{package}.")
    ]


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _layers_of(config: type) -> list[Any]:
    classes = {it for model in _models_of(config) for it in globals_of(model) if inspect.isclass(it)}
    return [it for it in classes if issubclass(it, torch.nn.Module) and calls_back_end(it)]


@cache
def _has_plain_layers(config: type) -> bool:
    try:
        causal = [layer for layer in _layers_of(config) if not _is_never_causal(layer)]
        plain = all(_knows_if_causal(layer) and _only_passes_mask_on(layer) for layer in causal)
    except (OSError, TypeError):  # There is no source to read.
        return False
    return takes_boolean_masks(config) and bool(causal) and plain


def _is_never_causal(layer: Any) -> bool:
    return {ast.unparse(it) for it in _stated_causality(layer)} == {"False"}


def _knows_if_causal(layer: Any) -> bool:
    """One that takes it as an argument depends on each place that builds it, and some forget."""
    stated = _stated_causality(layer)
    return bool(stated) and not any(isinstance(it, ast.Name) for it in stated)


@cache
def _stated_causality(layer: Any) -> list[ast.expr]:
    """What the class sets `self.is_causal` to, or else what `forward` passes as `is_causal`."""
    # The class's source and not its constructor's, which some decorators replace.
    assigned = [
        node.value
        for base in _own_bases(layer)
        for node in _nodes(base)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "self.is_causal"
    ]
    keywords = (node for node in _nodes(layer.forward) if isinstance(node, ast.keyword))
    return assigned or [keyword.value for keyword in keywords if keyword.arg == "is_causal"]


def _only_passes_mask_on(layer: Any) -> bool:
    nodes = _nodes(layer.forward)
    harmless: set[ast.AST] = set()
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id="attention_interface")):
                harmless.update(node.args, (keyword.value for keyword in node.keywords))
            case ast.Assign(targets=[ast.Name(id="attention_mask")], value=ast.Name()):
                harmless.update(node.targets, [node.value])
            case ast.If(test=ast.BoolOp(op=ast.And(), values=[ast.Name(id="using_eager"), *_])):
                harmless.update(it for statement in node.body for it in ast.walk(statement))
    masks = _masks_in(layer)
    return bool(masks) and masks <= harmless


def _masks_in(layer: Any) -> set[ast.Name]:
    return {it for it in _nodes(layer.forward) if isinstance(it, ast.Name) and "mask" in it.id}


@cache
def _nodes(definition: Any) -> list[ast.AST]:
    # Indented further, as a string's lines may start too far left to dedent it.
    return list(ast.walk(ast.parse("if True:\n" + textwrap.indent(inspect.getsource(definition), " "))))
