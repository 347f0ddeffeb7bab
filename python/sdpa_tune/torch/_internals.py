"""Every private name of PyTorch that the package uses. Any release of PyTorch may move one.

What an eager call needs is bound here without a wrapper where it can be, as each costs that call time.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import _C, Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import guards
from torch._functorch.utils import enable_single_level_autograd_function
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import config, is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode_temporarily

Function = TypeVar("Function", bound=Callable[..., object])
Node = TypeVar("Node", bound="type[SingleLevelFunction]")

# ---- Tracing and transforms

# PyTorch traces with these, in place of plain tensors and parameters.
TRACING_TYPES = (FakeTensor, FunctionalTensor)
# Dispatch modes, torch.func, functionalization and the JIT's tracer each add a key of their own to these.
_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()

is_any_autocast_enabled = _C._is_any_autocast_enabled
is_deterministic = _C._get_deterministic_algorithms
is_jit_tracing = _C._is_tracing
_count_dispatch_modes = _C._len_torch_dispatch_stack
tensor_without_memory: Callable[..., Any] = Tensor._make_wrapper_subclass


def constant_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, less the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_being_compiled() -> bool:
    """In any stage of the compiler, whatever wraps the tensors."""
    return TracingContext.try_get() is not None


_is_exporting = torch.compiler.is_exporting


@constant_while_compiling
def is_exporting() -> bool:
    """The compiler of PyTorch 2.11 takes PyTorch's function for true wherever it traces it."""
    return _is_exporting()


@constant_while_compiling
def must_be_one_graph() -> bool:
    """Only for code that the compiler is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))


# It imports the compiler only when it is first called.
outside_graph: Callable[[Callable[..., Any]], Callable[..., Any]] = torch._compile._disable_dynamo


def edit_cache_tag(edit: Callable[[str], str]) -> None:
    """For all threads. In later releases, a value that is assigned holds only for the thread that did it."""
    entry, tag = config._config["cache_key_tag"], edit(config.cache_key_tag)  # type: ignore[attr-defined]
    entry.default = edit(entry.default)
    if isinstance(entry.env_value_default, str):
        entry.env_value_default = edit(entry.env_value_default)
    # The program may have assigned one, which hides those.
    if config.cache_key_tag != tag:
        config.cache_key_tag = tag


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_unusual_dispatch() -> bool:
    return bool(_C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS)


def holds_its_values(tensor: Tensor) -> bool:
    """Whether its memory does. One that was made under `torch.func`, and outlived it, has none."""
    return not (tensor.is_neg() or tensor._is_zerotensor()) and _C._has_storage(tensor)


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """The compiler's test of whether other tensors are like these."""
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_guard_blind() -> bool:
    """A guard sees neither tangents nor the dispatch modes that PyTorch traces with."""
    return is_dynamo_compiling() or forward_ad._current_level >= 0 or _count_dispatch_modes() > 0


def without_guards(tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
    """In it, symbolic sizes compare as the example's do, and the compiled graph still serves all others."""
    for tensor in tensors:
        for size in tensor.shape:
            if isinstance(size, torch.SymInt):
                return size.node.shape_env.suppress_guards()
    return nullcontext()


def example_size(size: int | torch.SymInt) -> int:
    """It ties no graph to that size. One that depends on a tensor's values counts as 0."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def has_call_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def members_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Where it keeps the attributes that are not in its `__dict__`."""
    return module._parameters, module._buffers, module._modules


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


# ---- Autograd


class SingleLevelFunction(_SingleLevelFunction):
    """Acts on one level of autograd, as the derivatives of PyTorch's own operators do.

    That lets it run inside the dispatcher under `torch.func`, where `torch.autograd.Function` cannot.
    """

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def with_direct_backward(function: Node) -> Node:
    """A node's own `apply` only chooses between `backward` and `vjp`, anew in each call."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return function


def next_node_number() -> int:
    """A thread numbers the nodes of its graphs in the order that it makes them."""
    return _C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """None outside a backward pass."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def apply_in_operator(function: type[SingleLevelFunction], *arguments: Any) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def below_autograd(operator: Any, keys: Any, arguments: Sequence[Any]) -> Callable[[], Any]:
    """The rest of the dispatch. A function's `forward` turns off the modes that outer transforms need."""
    reverse, forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

    def compute() -> Any:
        with (
            torch.set_grad_enabled(reverse),
            forward_ad._set_fwd_grad_enabled(forward),
            _C._AutoDispatchBelowAutograd(),
        ):
            return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)

    return compute


# It gives the innermost dispatch mode, which sees nothing in the meantime.
mode_set_aside: Callable[[], AbstractContextManager[Any]] = _pop_mode_temporarily


def is_only_mode_a_checkpoints() -> bool:
    return not is_dynamo_compiling() and _count_dispatch_modes() == 1 and bool(selective_checkpoints())


def selective_checkpoints() -> list[Any]:
    """The dispatch modes of those that this thread is in. Each that asks a policy has it as `policy_fn`."""
    kinds = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)
    return [it for it in _get_current_dispatch_mode_stack() if isinstance(it, kinds)]


# ---- Nested tensors of the strided layout, contiguous and of (batch, length, width)


def nested_lengths(nested: Tensor) -> Tensor:
    """They are on the CPU."""
    return nested._nested_tensor_size()[:, 0]


# ---- CUDA. A build of PyTorch without it lacks these, so each is looked up when it is first needed.


def current_stream(device: int) -> int:
    return _C._cuda_getCurrentRawStream(device)


def cuda_functions() -> tuple[Callable[[], int], Callable[[int], int], Callable[..., Tensor]]:
    """The current device, a device's current stream, and the allocator of compiled code."""
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream, guards._empty_strided_cuda  # type: ignore[attr-defined]


# ---- PyTorch's own attention

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_CHOICE = torch.ops.aten._fused_sdp_choice.default
_COMPOSITE = DispatchKey.CompositeImplicitAutograd

# What `torch.nn.functional` has under that name, unless a program has replaced it.
attention_function = _C._nn.scaled_dot_product_attention
# The operator's kernel, whether or not we have replaced it.
attention_kernel: Callable[..., Tensor] = partial(_ATTENTION._op_dk, _COMPOSITE)


def count_attention_back_ends() -> int:
    fused = _C._get_flash_sdp_enabled() + _C._get_mem_efficient_sdp_enabled() + _C._get_cudnn_sdp_enabled()
    return fused + _C._get_math_sdp_enabled()


@constant_while_compiling
def attention_preferences() -> tuple[Any, ...]:
    """All settings that PyTorch's choice of a back end follows."""
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_deterministic_algorithms(),
        *_C._get_sdp_priority_order(),
    )


def choose_back_end(query: Tensor, *arguments: Any, enable_gqa: bool) -> SDPBackend:
    """As the operator does, it goes straight to the device's kernel. So it takes traced tensors too."""
    kernel = DispatchKey.CUDA if query.is_cuda else DispatchKey.CPU
    with _C.DisableTorchFunction():
        return SDPBackend(_CHOICE._op_dk(kernel, query, *arguments, enable_gqa=enable_gqa))


def is_context_parallel() -> bool:
    """`context_parallel` replaces the function by one that goes round the ranks, and sets nothing else."""
    function = nn.functional.scaled_dot_product_attention
    return function is not attention_function and getattr(function, "__module__", "").startswith(
        "torch.distributed."
    )


@contextmanager
def attention_replaced(kernel: Callable[..., Any], keys: Sequence[str]) -> Iterator[None]:
    """Makes `kernel` that of `aten::scaled_dot_product_attention` for these dispatch keys."""
    with ExitStack() as undo:
        library = torch.library.Library("aten", "IMPL")
        undo.callback(_ATTENTION._dispatch_cache.clear)
        undo.callback(library._destroy)
        with warnings.catch_warnings():
            # PyTorch's own kernel for `vmap` comes back with the library's end.
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in keys:
                library.impl(_ATTENTION, kernel, key, allow_override=True)
        # Under inference_mode, the compiler and dispatch modes decompose the operator before any key.
        if _COMPOSITE not in _ATTENTION.py_kernels:
            _ATTENTION.py_impl(_COMPOSITE)(kernel)
            undo.callback(_ATTENTION.py_kernels.pop, _COMPOSITE)
        yield


# ---- PyTorch's fused attention operators

FUSED_OPERATORS = {
    SDPBackend.FLASH_ATTENTION: torch.ops.aten._scaled_dot_product_flash_attention.default,
    SDPBackend.EFFICIENT_ATTENTION: torch.ops.aten._scaled_dot_product_efficient_attention.default,
    SDPBackend.CUDNN_ATTENTION: torch.ops.aten._scaled_dot_product_cudnn_attention.default,
}
_BELOW_BACKEND_SELECT = _C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_WITH_MEMORY = (DispatchKey.CUDA, DispatchKey.NestedTensorCUDA, DispatchKey.CPU, DispatchKey.NestedTensorCPU)


@contextmanager
def operator_intercepted(
    name: str, route: Callable[[Callable[[], Any], dict[str, Any]], Any]
) -> Iterator[None]:
    """Has `route` take the calls of an aten operator on strided tensors with memory, if this PyTorch has it.

    It is given the call of the operator's own kernel, and all arguments by name. `BackendSelect` is the last
    key before a device's. So that kernel stays in its place, as does one that a program puts there.
    """
    if not hasattr(torch.ops.aten, name):
        yield
        return
    operator = getattr(torch.ops.aten, name).default
    defaults = {it.name: it.default_value for it in operator._schema.arguments}

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        keys = keys & _BELOW_BACKEND_SELECT
        theirs = partial(operator.redispatch, keys, *arguments, **keywords)
        if keys.highestPriorityTypeId() not in _WITH_MEMORY:
            return theirs()
        return route(theirs, defaults | dict(zip(defaults, arguments, strict=False)) | keywords)

    library = torch.library.Library("aten", "IMPL")
    try:
        # After a graph break, the compiler would take the kernel for more of the program.
        library.impl(operator, torch.compiler.disable(kernel), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
        operator._dispatch_cache.clear()


@cache
def cudnn_lse_rank() -> int:
    """Of a call with no offsets. It has changed between releases."""
    query = torch.empty(1, 1, 1, 8, dtype=torch.float16, device="meta")
    rank: int = torch.ops.aten._scaled_dot_product_cudnn_attention(query, query, query, None, True)[1].dim()
    return rank


@cache
def cudnn_packs_as_flash() -> bool:
    """Whether its packed log-sum-exp is (heads, tokens), as it is in the releases that take used lengths."""
    arguments = torch.ops.aten._cudnn_attention_forward.default._schema.arguments
    return any(it.name == "seqused_k" for it in arguments)


# Each is an object and the name of one of its attributes. Their modules take seconds to import.


def causal_bias_attention() -> tuple[object, str]:
    from torch.nn.attention.bias import CausalBias

    return CausalBias, "_dispatch"


def jagged_attention() -> tuple[object, str]:
    from torch.nested._internal import ops

    return ops, "jagged_scaled_dot_product_attention"
