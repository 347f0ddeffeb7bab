"""Tells a plain eager call from one that PyTorch is tracing, transforming or watching."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., object])

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Dispatch modes, torch.func, functionalization and the JIT's tracer each add a key of their own to these.
_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether a call may skip the dispatcher, which costs more than the rest of the call."""
    if torch.compiler.is_dynamo_compiling() or forward_ad._current_level >= 0:
        return False
    if torch._C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS:
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES:
            return False
        # Memory does not hold the values of these. The last was made under `torch.func`, and outlived it.
        if tensor.is_neg() or tensor._is_zerotensor() or not torch._C._has_storage(tensor):
            return False
    return True


def constant_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, less the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def below_autograd(operator: Any, keys: DispatchKeySet, arguments: Sequence[Any]) -> Callable[..., Any]:
    """The rest of the dispatch. A function's `forward` turns off the modes that outer transforms need."""
    reverse, forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

    def compute() -> Any:
        with (
            torch.set_grad_enabled(reverse),
            forward_ad._set_fwd_grad_enabled(forward),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    return compute
