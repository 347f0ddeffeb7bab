"""Backward sees the mask and the key lengths as forward did, whatever has happened to them since."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from sdpa_tune.torch import _calls, _devices, _summary, attention, patch, prepare_mask
from sdpa_tune.torch import scaled_dot_product_attention as sdpa
from support import BF16, DEVICE, FP32, assert_same, check_training, normal, plain, small

pytestmark = pytest.mark.usefixtures("compiler")
reference = partial(plain, FP32)
# A boolean mask of so many keys is copied, and scanned.
FEW, MANY = 14, 1100
both_sizes = pytest.mark.parametrize("keys", [FEW, MANY])


def booleans(*shape: int) -> Tensor:
    return torch.rand(shape, device=DEVICE) < 0.6


def then_changed(call: Callable[..., Any], behind_autograd: bool = False) -> Callable[..., Any]:
    """`call` on a mask that is changed as soon as it returns."""

    def changing(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **options: Any) -> Any:
        own = mask.clone()
        results = call(q, k, v, own, **options)
        target = own.data if behind_autograd else own
        target.copy_(~mask if mask.dtype == torch.bool else -mask.detach())
        return results

    return changing


def counted(*arguments: Any) -> Tensor:
    with FlopCounterMode(display=False):
        return sdpa(*arguments)


def patched(*arguments: Any) -> Tensor:
    with patch():
        return F.scaled_dot_product_attention(*arguments)


PATHS: dict[str, Callable[[], Callable[..., Any]]] = {
    "plain": lambda: sdpa,
    "with lse": lambda: lambda *it: attention(*it, return_lse=True)[0],
    "operator": lambda: counted,
    "patched": lambda: patched,
    "compiled": lambda: torch.compile(sdpa, backend="aot_eager", fullgraph=True),
}


@both_sizes
@pytest.mark.parametrize("path", PATHS)
def test_a_boolean_mask_may_change(path: str, keys: int) -> None:
    call = PATHS[path]()
    for behind_autograd in (False, True):
        check_training(*small(len_k=keys), booleans(2, 1, 9, keys), call=then_changed(call, behind_autograd))


def test_one_graph_of_inductor_serves_masks_of_every_size() -> None:
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True)
    check_training(*small(len_q=70, len_k=MANY), booleans(70, MANY), call=then_changed(compiled))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_training(*small(), booleans(9, FEW), call=then_changed(compiled))


@both_sizes
def test_with_a_gradient_of_the_weights(keys: int) -> None:
    mask = booleans(3, 9, keys)
    check_training(*small(len_k=keys), mask, call=then_changed(attention), return_weights="averaged")


@both_sizes
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 1)], ids=str)
def test_under_torch_func(dims: tuple[int | None, int | None], keys: int) -> None:
    def gradients(call: Callable[..., Tensor]) -> Any:
        gradient = torch.func.grad(lambda q, mask: call(q, k, v, mask).square().sum())
        return torch.vmap(gradient, dims)(q, mask)

    q, k, v = small(len_k=keys)
    q = q if dims[0] is None else normal(4, *q.shape, dtype=FP32)
    mask = booleans(9, keys) if dims[1] is None else booleans(4, 9, keys).movedim(0, dims[1])
    assert_same(gradients(then_changed(sdpa)), gradients(reference))


VIEWS: dict[str, Callable[[], Tensor]] = {
    "keys": lambda: booleans(MANY),
    "padding": lambda: booleans(2, 1, 1, MANY).expand(2, 3, 70, MANY),
    "each head": lambda: booleans(2, 3, 70, MANY),
    "heads first": lambda: booleans(3, 2, 70, MANY).transpose(0, 1),
    "cropped": lambda: booleans(71, MANY + 4)[1:, 4:],
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_summary_stands_for_any_view(view: str) -> None:
    check_training(*small(len_q=70, len_k=MANY), VIEWS[view]())


@pytest.mark.parametrize("batches", [(2, 3), (3, 2)])
@pytest.mark.parametrize("broadcast", ["", "a", "b"])
def test_a_summary_stands_for_a_mask_of_several_runs(batches: tuple[int, int], broadcast: str) -> None:
    a, b = batches
    shapes = [(a, b, 2, 9), (a, 1, 2, MANY), (1, b, 2, MANY)]
    tensors = [normal(*shape, 16, dtype=FP32).requires_grad_() for shape in shapes]
    mask = booleans(1 if broadcast == "a" else a, 1 if broadcast == "b" else b, 2, 9, MANY)
    check_training(*tensors, mask, call=then_changed(sdpa))


@pytest.mark.parametrize("shape", [(1, 200), (2, 9, MANY), (2, 1, 70, 601), (131, 64)], ids=str)
def test_the_scan_leaves_the_bits_where_we_look_for_them(shape: tuple[int, ...]) -> None:
    from sdpa_tune.torch import _summary

    mask = booleans(*shape)
    summary = _summary.scan_boolean_mask(mask)
    assert summary.shape == _summary.scan_boolean_mask(mask.to("meta")).shape
    assert torch.equal(_summary.boolean_mask(summary, *shape[-2:]), mask)


def test_backward_is_given_the_summary_alone(launched: list[Any]) -> None:
    out = sdpa(*small(len_q=70, len_k=MANY), mask := booleans(70, MANY))
    saved = [it for it in out.grad_fn.saved_tensors if it is not None and not it.is_floating_point()]  # type: ignore[union-attr]
    assert [it.nbytes < mask.nbytes / 7 for it in saved] == [True]
    out.backward(torch.ones_like(out))
    assert launched[1]["mask"] == launched[1]["mask_summary"] == saved[0].data_ptr()


NOT_SCANNING = f"""format = 1
[[record]]
problem = {{ batch = 2, heads = 3, len_q = 9, len_k = {MANY}, head_dim = 16, dtype = "fp32", mask = "random", backward = true }}
config = {{ family = "portable-backward", block_columns = 32, scan = false, stages = 2, tile_rows = 64, warp_rows = 16 }}
time_us = 1.0
measured_on = {{ gpu = "Made up", arch = "sm_90", sm_count = 132, nvrtc = "13.0", templates = "0123456789abcdef" }}
"""  # noqa: E501


@pytest.mark.skipif(DEVICE == "cuda", reason="the record is for the simulated GPU")
def test_a_config_that_does_not_scan_gets_the_mask_back(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    (database := tmp_path / "edited.toml").write_text(NOT_SCANNING)
    monkeypatch.setenv("SDPA_TUNE_DB", str(database))
    monkeypatch.setattr(_devices, "_runtimes", {})
    monkeypatch.setattr(_summary, "boolean_mask", restore := Mock(wraps=_summary.boolean_mask))
    monkeypatch.setattr(_calls, "_planned", {})
    monkeypatch.setattr(_calls, "_recent", {})
    check_training(*small(len_k=MANY), booleans(9, MANY), call=then_changed(sdpa))
    restore.assert_called_once()


@both_sizes
@pytest.mark.parametrize("way", ["prepared", "compiled"])
def test_layers_share_what_is_saved(way: str, keys: int) -> None:
    def layers(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        shared = prepare_mask(mask) if way == "prepared" else mask
        for _ in range(3):
            q = sdpa(q, k, v, shared)
        return q

    def noting(tensor: Tensor) -> Tensor:
        if tensor.dtype in (torch.bool, torch.uint8):
            saved.add((tensor.dtype, tensor.data_ptr()))
        return tensor

    saved: set[tuple[torch.dtype, int]] = set()
    call = layers if way == "prepared" else torch.compile(layers, backend="aot_eager", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(noting, lambda it: it):
        out = call(*small(len_k=keys), mask := booleans(9, keys))
    assert out.requires_grad
    assert 0 < len(saved) == len(dict(saved))
    assert mask.data_ptr() not in dict(saved).values()


def test_a_hook_may_give_the_summary_back_in_another_layout() -> None:
    def call(*tensors: Tensor) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: it.mT.contiguous().mT if it.dtype == torch.uint8 else it, lambda it: it
        ):
            return sdpa(*tensors)  # type: ignore[arg-type]

    check_training(*small(len_k=MANY), booleans(2, 3, 9, MANY), call=call)


@pytest.mark.parametrize("compiled", [False, True])
def test_key_lengths_may_change(compiled: bool) -> None:
    def call(q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor) -> Any:
        out = inner(q, k, v, key_lengths=(own := key_lengths.clone()))
        own += 1
        return out

    inner = torch.compile(attention, backend="aot_eager", fullgraph=True) if compiled else attention
    for _ in range(2):
        check_training(*small(), call=call, key_lengths=torch.tensor([9, 5], device=DEVICE))


def autocast(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.autocast(DEVICE, BF16)(call)  # type: ignore[no-any-return]


# The shapes of Q, of K and V, and of the bias, and what is done to either function.
BIASES: dict[str, tuple[Any, ...]] = {
    "aligned": ((2, 3, 9), (2, 3, 16), (9, 16), lambda it: it),
    "unaligned": ((2, 3, 9), (2, 3, 14), (9, 14), lambda it: it),
    "five dimensions": ((2, 1, 3, 9), (2, 1, 3, 16), (9, 16), lambda it: it),
    "grouped": ((2, 4, 9), (2, 2, 16), (9, 16), lambda it: partial(it, enable_gqa=True)),
    "autocast": ((2, 3, 9), (2, 3, 16), (9, 16), autocast),
}


@pytest.mark.parametrize("case", BIASES)
def test_a_bias_may_change_wherever_pytorch_lets_it(case: str) -> None:
    q_shape, k_shape, bias_shape, wrap = BIASES[case]
    tensors = [normal(*shape, 16, dtype=FP32).requires_grad_() for shape in (q_shape, k_shape, k_shape)]
    bias = normal(*bias_shape, dtype=FP32)
    theirs, ours = (then_changed(wrap(it))(*tensors, bias) for it in (F.scaled_dot_product_attention, sdpa))
    gradients = partial(torch.autograd.grad, inputs=tensors, grad_outputs=torch.ones_like(ours))
    try:
        gradients(theirs)
    except RuntimeError:
        # No copy was made, of what may be the largest tensor of the call.
        with pytest.raises(RuntimeError, match="inplace operation"):
            gradients(ours)
    else:
        torch.testing.assert_close(
            gradients(ours), gradients(wrap(sdpa)(*tensors, bias)), rtol=0.01, atol=1e-3
        )


def test_a_trained_bias_that_is_copied_gets_its_gradient() -> None:
    bias = normal(9, FEW, dtype=FP32).requires_grad_()
    check_training(*small(), bias, call=then_changed(attention), return_weights="per_head")


@pytest.mark.parametrize(
    ("name", "shape", "need_weights"), [("attn_mask", (9, 9), True), ("key_padding_mask", (2, 9), False)]
)
@pytest.mark.parametrize("dtype", [torch.bool, FP32], ids=str)
def test_a_modules_masks_may_change(name: str, shape: Any, need_weights: bool, dtype: torch.dtype) -> None:
    def gradient() -> Any:
        own = mask.clone()
        out, _ = heads(x, x, x, need_weights=need_weights, **{name: own})
        own.zero_()
        return torch.autograd.grad(out.square().sum(), x)

    heads, x = nn.MultiheadAttention(32, 2, device=DEVICE), normal(9, 2, 32, dtype=FP32).requires_grad_()
    mask = torch.ones(shape, dtype=dtype, device=DEVICE).triu(3)
    expected = gradient()
    with patch():
        assert_same(gradient(), expected)
