"""`flex_attention`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from sdpa_tune._errors import InvalidInputError
from sdpa_tune.torch import _calls, _checks, _family, _internals, _invariance, _stats
from sdpa_tune.torch._attend import autocast
from sdpa_tune.torch._flex_planning import FIRST_TABLE, LISTS, Settings, plan_backward, plan_forward
from sdpa_tune.torch._functions import functions_of
from sdpa_tune.torch._launch import Run
from sdpa_tune.torch._operands import Tensors
from sdpa_tune.torch._options import Options
from sdpa_tune.torch._tracing import is_plain

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# PyTorch's block mask for a call with none has one block of this size.
_ENDLESS = 1 << 30
_TABLE_DTYPES = (*_checks.FLOATS, torch.bool, torch.int32, torch.int64)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, fused with no `torch.compile`.

    `score_mod` and the block mask's `mask_mod` are compiled into the kernels. The tensors and numbers that
    they capture may change from call to call, and those tensors get gradients. A call that we cannot express
    goes to PyTorch, and `stats` says why. Only such a call uses `kernel_options`.
    """
    arguments = (query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options)
    if not torch.compiler.is_dynamo_compiling():
        return _eager(arguments, return_aux)
    if not _internals.must_be_one_graph():
        return _outside_graph(arguments, return_aux)
    from torch.nn.attention.flex_attention import flex_attention as theirs

    return _stats.hand_over(
        "the call is compiled with fullgraph=True", theirs, *arguments, **_aux(return_aux)
    )


def _aux(return_aux: Any) -> dict[str, Any]:
    """Older versions of PyTorch lack it."""
    return {} if return_aux is None else {"return_aux": return_aux}


def _eager(arguments: tuple[Any, ...], return_aux: Any) -> Any:
    *attended, return_lse, _ = arguments
    if return_lse and return_aux is not None:
        raise InvalidInputError(
            "return_lse and return_aux are both given; use return_aux=AuxRequest(lse=True)"
        )
    results: tuple[Tensor, ...] | str = "return_aux asks for max_scores"
    if return_aux is None or not return_aux.max_scores:
        results = _attend(bool(return_lse or (return_aux and return_aux.lse)), *attended)
    if isinstance(results, str):
        is_fused = arguments[0].is_cuda and is_plain(*arguments[:3])
        return _stats.hand_over(results, _pytorchs(is_fused), *arguments, **_aux(return_aux))
    _stats.served += 1
    if return_aux is None:
        return results[:2] if return_lse else results[0]
    from torch.nn.attention.flex_attention import AuxOutput

    return results[0], AuxOutput(lse=results[1] if return_aux.lse else None)


_outside_graph = _internals.outside_graph(_eager)


@cache
def _pytorchs(is_fused: bool) -> Callable[..., Any]:
    """Uncompiled, it keeps every score in memory."""
    from torch.nn.attention.flex_attention import flex_attention as theirs

    return torch.compile(theirs) if is_fused else theirs


def _attend(
    with_lse: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None,
    block_mask: BlockMask | None,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Tensor, ...] | str:
    """The output and, if it is asked for, the log-sum-exp; or the reason that we do not serve the call."""
    if reason := _checks.obstacle(query, key, value, None):
        return f"a tensor is {reason}"
    if _invariance.is_on:
        return "flex_attention compiles functions into its kernels"
    if _internals.is_any_autocast_enabled():
        query, key, value, _ = autocast(query, key, value, None)
    _check_shapes(query, key, value, enable_gqa)
    if not is_plain(query, key, value):
        return "the call is traced, transformed or under a dispatch mode"
    if key.dtype in _checks.FP8 or 0 in (query.numel(), key.numel(), value.numel()):
        return "a tensor is float8 or empty"
    traced = functions_of(score_mod, None if block_mask is None else block_mask.mask_mod, query.device)
    if isinstance(traced, str):
        return traced
    functions, tables = traced[0], [_table(it, query) for it in traced[1]]
    block = (
        None if block_mask is None or min(block_mask.BLOCK_SIZE) >= _ENDLESS else (*block_mask.BLOCK_SIZE,)
    )
    lists = (None,) * len(LISTS) if block_mask is None or block is None else _lists(block_mask, query, key)
    if key.shape[0] != query.shape[0]:
        key, value = (it.expand(len(query), -1, -1, -1) for it in (key, value))
    tensors = (query, key, value, *lists, *tables)
    if not is_plain(*tensors[3:]):
        return "a captured tensor is traced, transformed or of a subclass"
    trained = None
    if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors):
        trained = tuple(
            place for place, it in enumerate(tables[: functions.tables_of_score]) if it.requires_grad
        )
    if trained and _internals.is_deterministic():
        return "a captured tensor needs a gradient under deterministic algorithms"
    options = Options(
        scale=None if scale is None else float(scale), enable_gqa=True, family=_family.forced, lse=with_lse
    )
    settings = Settings(options, functions, functions.types(), block, trained)
    run = _calls.planned(plan_forward, tensors, settings)
    if isinstance(run, str):
        return run
    follow: Callable[..., Any] = SdpaTuneFlexAttention.apply
    results: tuple[Tensor, ...] = run(tensors) if trained is None else follow(run, settings, *tensors)
    return results


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    if not query.dim() == key.dim() == value.dim() == 4:
        fault = "give each as (batch, heads, length, dim)"
    elif not enable_gqa and query.shape[1] != key.shape[1]:
        fault = "give them as many heads, or pass enable_gqa=True"
    elif key.shape[0] != value.shape[0] or key.shape[0] not in (1, query.shape[0]):
        fault = "give key and value the query's batch size, or 1"
    else:
        return
    raise InvalidInputError(
        f"query is {tuple(query.shape)}, key is {tuple(key.shape)} and value is {tuple(value.shape)}; {fault}"
    )


def _table(tensor: Tensor, query: Tensor) -> Tensor:
    if tensor.device != query.device:
        if tensor.dim():
            raise _checks.on_other_device("a captured tensor", tensor, query)
        if tensor.requires_grad or not tensor.is_cpu:
            tensor = tensor.to(query.device)
        else:
            # Unlike a copy, this does not wait, and a graph can capture it.
            tensor = query.new_full((), tensor.item(), dtype=tensor.dtype)
    if tensor.dtype in _TABLE_DTYPES:
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.int()


def _lists(block_mask: BlockMask, query: Tensor, key: Tensor) -> Tensors:
    """In the order of `LISTS`, with just the call's rows and equal room."""
    lengths = (query.shape[2], key.shape[2])
    if tuple(block_mask.seq_lengths) != lengths:
        raise InvalidInputError(
            f"block_mask was made for lengths of {tuple(block_mask.seq_lengths)}, and query and key have "
            f"{lengths}; make one for those"
        )
    partial_lists = (block_mask.kv_num_blocks, block_mask.kv_indices)
    full_lists = (block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    if full_lists[0] is None or full_lists[1] is None:
        full_lists = (torch.zeros_like(partial_lists[0]), partial_lists[1])
    lists: list[Tensor] = [*partial_lists, *full_lists]  # type: ignore[list-item]
    wanted = (*query.shape[:2], -(-lengths[0] // block_mask.BLOCK_SIZE[0]))
    room = max(lists[1].shape[-1], lists[3].shape[-1])
    for place, it in enumerate(lists):
        if it.device != query.device:
            raise _checks.on_other_device("block_mask", it, query)
        shape = it.shape[:3]
        if (
            it.dim() != 3 + place % 2
            or shape[2] < wanted[2]
            or 1 < shape[0] < wanted[0]
            or 1 < shape[1] < wanted[1]
        ):
            raise InvalidInputError(
                f"block_mask has {tuple(lists[0].shape)} batch entries, heads and rows of blocks, and the "
                f"call has {wanted}; make it for those, or with None for B or H"
            )
        if shape[0] > wanted[0] or shape[1] > wanted[1] or shape[2] > wanted[2]:
            it = it[: wanted[0], : wanted[1], : wanted[2]]
        if place % 2 and it.shape[3] < room:
            it = F.pad(it, (0, room - it.shape[3]))
        lists[place] = it if it.dtype == torch.int32 else it.int()
    return tuple(lists)


class SdpaTuneFlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, settings: Settings, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        *results, stats = run(tensors)
        ctx.save_for_backward(results[0], stats, *tensors)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None = None) -> Tensors:
        out, stats, *inputs = ctx.saved_tensors
        out_grad = torch.zeros_like(out) if out_grad is None else out_grad
        # Kernels take these two contiguous, whatever autograd or a hook on saved tensors has made of them.
        tensors = (
            out_grad,
            None if lse_grad is None else lse_grad.contiguous(),
            out,
            stats.contiguous(),
            *inputs,
        )
        grads = _calls.planned(plan_backward, tensors, ctx.settings, _internals.is_deterministic())(tensors)
        found: list[Tensor | None] = [*grads[:3], *[None] * (len(inputs) - 3)]
        for place, grad in zip(ctx.settings.trained, grads[3:], strict=True):
            found[FIRST_TABLE + place] = grad
        return None, None, *found
