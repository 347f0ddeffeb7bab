"""A mask that has no elements until something other than our back end looks at them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdpa_tune.torch._internals import running_node_number, tensor_without_memory
from sdpa_tune.transformers._rules import Rules

_PROPERTIES = "shape ndim dtype device layout is_cuda is_cpu is_meta is_nested is_sparse requires_grad"
_METHODS = "size dim numel nelement element_size is_floating_point is_complex is_inference get_device __len__"
# None of these looks at an element.
_METADATA = {
    *[getattr(Tensor, it).__get__ for it in _PROPERTIES.split()],
    *[getattr(Tensor, it) for it in _METHODS.split()],
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
}


class Contents:
    """What the aliases of a mask share."""

    def __init__(self, shape: tuple[int, ...], rules: Rules, build: Callable[[], Tensor]) -> None:
        self.shape, self.rules, self._build = shape, rules, build
        self.dense: Tensor | None = None
        # Until someone asks for that, the elements may be broadcast over the batch.
        self.is_contiguous = False
        self._ruled_layers: set[int] = set()

    def build(self) -> Tensor:
        return self._build().contiguous() if self.is_contiguous else self._build()

    def rules_for(self, layer: torch.nn.Module, shape: tuple[int, ...]) -> Rules | None:
        """None once the elements exist, as whoever has seen them may have changed them."""
        if shape != self.shape:
            return None
        if torch.compiler.is_compiling():
            return self.rules if self.dense is None else None
        if self.dense is None:
            self._ruled_layers.add(id(layer))
        # A checkpointed layer must repeat its first call, whatever has looked at the mask since.
        elif running_node_number() is None or id(layer) not in self._ruled_layers:
            return None
        return self.rules


class LazyMask(Tensor):
    contents: Contents

    @staticmethod
    def __new__(cls, dtype: torch.dtype, device: Any, contents: Contents) -> "LazyMask":
        mask: LazyMask = tensor_without_memory(cls, contents.shape, dtype=dtype, device=device)
        mask.contents = contents
        return mask

    def __init__(self, *arguments: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mask, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(mask, LazyMask):
            if func in _METADATA and mask.contents.dense is None:
                return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            # Checkpointing detaches a layer's arguments, and offloading and sharding move them.
            if func is Tensor.detach:
                return mask
            # `generate` asks this of a static cache's masks.
            if func is Tensor.contiguous and not kwargs and mask.contents.dense is None:
                mask.contents.is_contiguous = True
                return mask
            if func is Tensor.to and mask.contents.dense is None:
                probe = torch.empty(0, dtype=mask.dtype, device=mask.device)
                if (moved := probe.to(*args[1:], **kwargs)).dtype == mask.dtype:
                    return mask if moved is probe else _copy_on(moved.device, mask)
        elif callable(mask) and torch.compiler.is_compiling():
            return _checkpointed(func, args[0], args[1:], kwargs)
        return _on_elements(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers in C++, such as autograd when it unpacks a saved tensor."""
        if func is torch.ops.aten.detach.default:
            return LazyMask(args[0].dtype, args[0].device, args[0].contents)
        return _on_elements(func, args, kwargs or {})


def elements_of(mask: LazyMask) -> Tensor:
    """For our own reading."""
    # A compiled layer may be checkpointed, and then must leave all objects as they are.
    if torch.compiler.is_compiling():
        return mask.contents.build() if mask.contents.dense is None else mask.contents.dense
    elements: Tensor = _dense(mask)
    return elements


# The compiler of PyTorch 2.11 would recurse without end.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_elements(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    return function(*_dense(arguments), **_dense(keywords))


def _dense(value: Any) -> Any:
    """With each lazy mask in it replaced by its elements, which are made once."""
    if isinstance(value, LazyMask):
        if value.contents.dense is None:
            with torch.inference_mode(value.is_inference()):
                value.contents.dense = value.contents.build()
        return value.contents.dense
    if type(value) in (tuple, list):
        return type(value)([_dense(it) for it in value])
    return {name: _dense(it) for name, it in value.items()} if type(value) is dict else value


def _checkpointed(checkpoint: Callable[..., Any], layer: Any, given: Any, keywords: Any) -> Any:
    """The compiler makes checkpointing an operator, which can take a lazy mask only in a closure."""

    def with_masks(*others: Any, **named: Any) -> Any:
        pairs = zip(given, others, strict=True)
        return layer(*[it if isinstance(it, LazyMask) else other for it, other in pairs], **named)

    return checkpoint(with_masks, *[None if isinstance(it, LazyMask) else it for it in given], **keywords)


def _copy_on(device: torch.device, mask: LazyMask) -> LazyMask:
    fields: list[Any] = [it.to(device) if isinstance(it, Tensor) else it for it in mask.contents.rules]
    build = mask.contents.build
    return LazyMask(
        mask.dtype, device, Contents(mask.contents.shape, Rules(*fields), lambda: build().to(device))
    )
