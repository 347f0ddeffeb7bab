"""Has the policy of a selective checkpoint take our operator for the one that PyTorch would have called.

Policies name PyTorch's fused operators. They would never keep the results of ours.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from sdpa_tune.torch import _back_ends, _internals, _stats
from sdpa_tune.torch._operands import INPUTS, Inputs, Tensors
from sdpa_tune.torch._options import Options, options_from

_SEED = INPUTS.index("seed")


class _Policy:
    """Asks the program's policy once for each call, as it may be counting them."""

    def __init__(self, theirs: Callable[..., Any]) -> None:
        self._theirs = theirs
        # Of the latest call.
        self._seed: Tensor | None = None
        self._answer: Any = None

    def __call__(self, context: Any, operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if operator is torch.ops.aten.clone.default and arguments[0] is self._seed:
            return self._answer
        if operator != torch.ops.sdpa_tune.attention.default:
            return self._theirs(context, operator, *arguments, **keywords)
        inputs, options = Inputs(*arguments[: len(INPUTS)]), options_from(arguments)
        # No fused operator returns weights, so no policy that names one has agreed to their memory.
        if not options.weights:
            operator, arguments, keywords = _as_pytorchs(inputs, options)
        self._seed, self._answer = inputs.seed, self._theirs(context, operator, *arguments, **keywords)
        return self._answer


class _PlannedOperator:
    """Equals our operator, so that a checkpoint's two passes may each take either."""

    def __init__(self, run: Callable[[Tensors], Tensors]) -> None:
        self._run, self._operator = run, torch.ops.sdpa_tune.attention.default

    def __call__(self, *arguments: Any) -> list[Tensor | None]:
        _stats.served += 1
        return list(self._run(arguments[: len(INPUTS)]))

    def __eq__(self, other: object) -> bool:
        return bool(other == self._operator)

    def __hash__(self) -> int:
        return hash(self._operator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._operator, name)


def through_only_mode(run: Callable[[Tensors], Tensors], inputs: Inputs, options: Options) -> Any:
    """Shows a planned call to the checkpoint as the dispatcher would, which is slow enough to idle a GPU."""
    translate_policies()
    with _internals.mode_set_aside() as mode:
        return mode.__torch_dispatch__(_PlannedOperator(run), (), (*inputs, *options), {})


def translate_policies() -> None:
    """Those of the checkpoints that this thread is in."""
    for mode in _internals.selective_checkpoints():
        if not isinstance(getattr(mode, "policy_fn", None), _Policy | None):
            mode.policy_fn = _Policy(mode.policy_fn)


def with_seed_of_results(inputs: Tensors) -> Tensors:
    """What backward takes of the call that has just run. A policy keeps this seed if it kept the results.

    The repeated forward pass still draws a seed, so that later draws repeat too. But that is another seed
    if the generator's state was not restored, or if an earlier draw was kept.
    """
    seed = inputs[_SEED]
    if seed is None or not _internals.selective_checkpoints():
        return inputs
    return (*inputs[:_SEED], seed.clone(), *inputs[_SEED + 1 :])


def _as_pytorchs(inputs: Inputs, options: Options) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    tensors, mask = (inputs.q, inputs.k, inputs.v), inputs.mask
    with _internals.without_guards(tensors):
        back_end = _back_ends.of_call(*tensors, mask, options)
    if back_end not in _internals.FUSED_OPERATORS:
        is_flashlike = mask is None and inputs.q.element_size() == 2
        back_end = SDPBackend.FLASH_ATTENTION if is_flashlike else SDPBackend.EFFICIENT_ATTENTION
    bias_and_lse = () if back_end == SDPBackend.FLASH_ATTENTION else (mask, True)
    arguments = (*tensors, *bias_and_lse, options.dropout, options.causal is not None)
    return _internals.FUSED_OPERATORS[back_end], arguments, {"scale": options.scale}
