"""`patch`, and what is handed over to PyTorch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.flop_counter import FlopCounterMode

from sdpa_tune import UnsupportedError, _native
from sdpa_tune.torch import Stats, _calls, _devices, attention, patch, scaled_dot_product_attention, stats
from simulator import real_obstacle
from support import BF16, DEVICE, FP32, assert_same, check_training, inputs, normal, plain, small

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*nested tensors")
reference = partial(plain, FP32)


def served() -> int:
    """Since the last time."""
    return stats(reset=True).served


def test_a_name_that_was_imported_earlier_is_routed_until_undone() -> None:
    before = (F.multi_head_attention_forward, torch.compiler.config.cache_key_tag)
    with patch():
        assert F.scaled_dot_product_attention is imported_early
        check_training(*small(), normal(9, 14, dtype=FP32).requires_grad_(), call=imported_early, scale=0.5)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(imported_early, *small()).result()
        assert served() == 2
    imported_early(*small())
    assert served() == 0
    assert (F.multi_head_attention_forward, torch.compiler.config.cache_key_tag) == before


def test_patches_may_be_undone_in_any_order() -> None:
    first, second = patch(), patch()
    for undone, expected in [(first, 1), (first, 1), (second, 0)]:
        undone.undo()
        imported_early(*small())
        assert served() == expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("counted", [False, True])
def test_every_grad_mode(mode: Callable[[], Any], counted: bool) -> None:
    with patch(), mode(), FlopCounterMode(display=False) if counted else nullcontext():
        tensors = small()
        assert_same(imported_early(*tensors), reference(*tensors))
    assert served() == 1


def test_autocast() -> None:
    q, k, v = inputs("short")
    with patch(), torch.autocast(DEVICE, BF16):
        assert torch.equal(imported_early(q.float(), k, v), scaled_dot_product_attention(q, k, v))
    assert served() == 2


@pytest.mark.parametrize(
    ("bias", "corner"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_a_causal_bias(bias: Callable[..., Tensor], corner: str) -> None:
    tensors = small()
    with patch():
        out = imported_early(*tensors, attn_mask=bias(9, 14), scale=0.5)
    assert_same(out, reference(*tensors, is_causal=True, causal_corner=corner, scale=0.5))
    assert served() == 1


@pytest.mark.parametrize("transform", ["grad", "vmap", "vmap of grad", "grad of vmap"])
def test_func(transform: str) -> None:
    def transformed(call: Callable[..., Tensor]) -> Any:
        def summed(inner: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return torch.func.grad(lambda *given: inner(*given).square().sum())

        return {
            "grad": summed(call),
            "vmap": torch.vmap(call),
            "vmap of grad": torch.vmap(summed(call)),
            "grad of vmap": summed(torch.vmap(call)),
        }[transform](*tensors)

    tensors = small()
    with patch():
        assert_same(transformed(imported_early), transformed(reference))
        assert served() == 1
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(transformed(imported_early), transformed(reference))
    assert served() == 0


@pytest.mark.parametrize("training", [False, True])
def test_modules(training: bool) -> None:
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True, device=DEVICE)
    encoder = nn.TransformerEncoder(layer, 2).train(training)
    x, padding = (
        normal(2, 9, 32, dtype=FP32),
        torch.arange(9, device=DEVICE) >= torch.tensor([[9], [5]], device=DEVICE),
    )

    def run() -> list[Tensor]:
        with torch.set_grad_enabled(training):
            return [
                encoder(x, src_key_padding_mask=padding),
                *layer.train(training).self_attn(x, x, x),
            ]

    expected = run()
    with patch():
        assert_same(run(), expected)
    assert served() == 3


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.MultiheadAttention(16, 1, device=DEVICE)

    def forward(self, x: Tensor) -> Tensor:
        return self.heads(F.scaled_dot_product_attention(x, x, x), x, x, need_weights=False)[0]  # type: ignore[no-any-return]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", ["script", "trace", "fx", "export"])
def test_captured_programs_keep_pytorchs_operator(tool: str) -> None:
    if tool in ("script", "trace") and not hasattr(torch.jit, tool):
        pytest.skip("this PyTorch has no TorchScript")
    model, x = Model(), normal(9, 2, 16, dtype=FP32)
    tools: dict[str, Callable[[], Any]] = {
        "script": lambda: torch.jit.script(model),
        "trace": lambda: torch.jit.trace(model, x, check_trace=False),
        "fx": lambda: torch.fx.symbolic_trace(model),
        "export": lambda: torch.export.export(model, (x,)).module(),
    }
    expected = model(x)
    with patch():
        captured = tools[tool]()
        served()
        assert_same(captured(x), expected)
        assert served() == 2
    assert_same(captured(x), expected)
    assert served() == 0


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_modules(mode: Callable[[], Any]) -> None:
    model, x = Model(), normal(9, 2, 16, dtype=FP32)
    expected = model(x), model.heads(x, x, x)
    with patch(), mode():
        compiled = torch.compile(
            lambda x: (model(x), model.heads(x, x, x)), backend="aot_eager", fullgraph=True, dynamic=True
        )
        assert_same(compiled(x), expected)
    assert served() == 3


@pytest.mark.usefixtures("compiler")
def test_the_compilers_disk_cache_tells_patched_from_plain() -> None:
    tensors = [it.detach() for it in small()]
    counters = torch._dynamo.utils.counters["aot_autograd"]
    counters.clear()
    for patched in (True, False, True):
        torch.compiler.reset()
        with patch() if patched else nullcontext():
            assert_same(
                torch.compile(lambda *it: imported_early(*it), fullgraph=True)(*tensors), reference(*tensors)
            )
        assert served() == patched
    assert counters["autograd_cache_hit"] == 1


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("always", [False, True])
def test_a_program_that_chose_a_back_end_keeps_it(always: bool) -> None:
    model, x, tensors = Model(), normal(9, 2, 16, dtype=FP32), small()
    with patch(always=always):
        with sdpa_kernel(SDPBackend.MATH):
            model(x)
            imported_early(*tensors, causal_lower_right(9, 14))
        counts = stats(reset=True)
        assert (counts.served, list(counts.handed_over.values())) == ((3, []) if always else (0, [3]))
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            model(x)
        assert served() == 2


class Subclass(Tensor):
    pass


UNSERVED: dict[str, Callable[[Tensor], Tensor]] = {
    "on cpu": lambda tensor: tensor.cpu(),
    "float64": lambda tensor: tensor.double(),
    "of the class Subclass": lambda tensor: tensor.as_subclass(Subclass),
    "nested or sparse": lambda tensor: torch.nested.as_nested_tensor(list(tensor)),
    "of a head dim above 1024": lambda tensor: tensor.repeat(1, 1, 1, 65),
}


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("way", ["direct", "patched", "both"])
@pytest.mark.parametrize("reason", UNSERVED)
def test_what_we_do_not_serve_is_pytorchs_and_counts_once(
    reason: str, way: str, request: pytest.FixtureRequest
) -> None:
    if reason == "on cpu":
        request.getfixturevalue("cpu_unserved")
    q, k, v = (UNSERVED[reason](it.detach()) for it in small())
    options: dict[str, Any] = {"dropout_p": 0.5, "scale": 0.1}
    with torch.random.fork_rng():
        expected = imported_early(q, k, v, **options)
    with nullcontext() if way == "direct" else patch():
        out = (imported_early if way == "patched" else scaled_dot_product_attention)(q, k, v, **options)
    assert type(out) is type(expected)
    assert all(torch.equal(*pair) for pair in zip(out.unbind(), expected.unbind(), strict=True))
    assert stats() == Stats(0, {f"a tensor is {reason}": 1})
    assert str(stats()).endswith(f"handed over to PyTorch: 1\n  1: a tensor is {reason}")
    with pytest.raises(UnsupportedError, match=reason):
        attention(q, k, v)


@pytest.mark.usefixtures("lenient", "compiler")
@pytest.mark.parametrize("way", ["direct", "patched", "compiled"])
def test_jagged_tensors_that_reach_no_fused_operator_are_counted(way: str) -> None:
    rows = [torch.randn(length, 2, 16) for length in (3, 5)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    calls: dict[str, Callable[..., Tensor]] = {
        "direct": scaled_dot_product_attention,
        "patched": imported_early,
        "compiled": torch.compile(lambda *it: imported_early(*it), backend="eager"),
    }
    expected = imported_early(x, x, x)
    with patch():
        assert_same(calls[way](x, x, x).values(), expected.values())
    reason = (
        "a tensor is of the class NestedTensor, and PyTorch took none of the fused operators that we serve"
    )
    assert stats() == Stats(0, {reason: 1})


@pytest.mark.usefixtures("lenient")
def test_a_hand_over_keeps_our_meaning_of_the_masks() -> None:
    q, k, v = (it.double() for it in small())
    for mask in (torch.rand(9, 14, device=DEVICE) < 0.7, normal(9, 14, dtype=torch.float64)):
        assert_same(
            scaled_dot_product_attention(q, k, v, mask, is_causal=True),
            reference(q, k, v, mask, is_causal=True),
        )
    expected = reference(q, k, v, is_causal=True, causal_corner="bottom_right")
    assert_same(scaled_dot_product_attention(q, k, v, causal_lower_right(9, 14)), expected)


def test_strictness_makes_a_hand_over_an_error() -> None:
    q, k, v = (it.double() for it in small())
    with patch(), pytest.raises(UnsupportedError, match="float64.*SDPA_TUNE_STRICT"):
        imported_early(q, k, v)
    assert stats() == Stats(0, {})


@pytest.mark.parametrize("reason", [None, "on a GPU that sdpa-tune cannot use (the driver is a stub)"])
def test_the_extension_says_which_gpus_are_served(
    reason: str | None, monkeypatch: pytest.MonkeyPatch
) -> None:
    with monkeypatch.context() as pretended:
        pretended.setattr(torch.cuda, "is_available", lambda: True)
        pretended.setattr(_native, "device_obstacle", {3: reason}.__getitem__)
        assert real_obstacle.__wrapped__(torch.device("cuda", 3)) == reason


@pytest.mark.usefixtures("lenient")
def test_a_gpu_that_we_do_not_serve_is_handed_over(monkeypatch: pytest.MonkeyPatch) -> None:
    model, x = Model(), normal(9, 2, 16, dtype=FP32)
    expected = model(x)
    monkeypatch.setattr(_devices, "obstacle", lambda device: "on a strange GPU")
    _calls.forget()
    with patch(always=True):
        assert_same(model(x), expected)
    assert stats() == Stats(0, {"a tensor is on a strange GPU": 2})


def with_heads(**keywords: Any) -> Any:
    x = normal(9, 2, 16)
    return nn.MultiheadAttention(16, 1, device=DEVICE, dtype=BF16)(x, x, x, need_weights=False, **keywords)


def under_autocast() -> Tensor:
    with torch.autocast(DEVICE, BF16):
        return imported_early(*small())


def hides(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device=DEVICE).triu(1)


# Each call, and whether it stays ours where PyTorch has newer tensor cores.
ON_NEWER_TENSOR_CORES: dict[str, tuple[Callable[[], object], bool]] = {
    "bf16": (lambda: imported_early(*small(BF16)), False),
    "autocast": (under_autocast, False),
    "upper left": (lambda: imported_early(*small(BF16), causal_upper_left(9, 14)), False),
    "lower right": (lambda: imported_early(*small(BF16), causal_lower_right(9, 14)), False),
    "module": (with_heads, False),
    "module with a hint": (lambda: with_heads(attn_mask=hides(9, 9), is_causal=True), False),
    "module with a mask": (lambda: with_heads(attn_mask=hides(9, 9)), True),
    "fp32": (lambda: imported_early(*small()), True),
    "mask": (lambda: imported_early(*small(BF16), normal(9, 14)), True),
    "our function": (lambda: scaled_dot_product_attention(*small(BF16)), True),
}


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("case", ON_NEWER_TENSOR_CORES)
def test_newer_tensor_cores_are_left_to_pytorch(case: str, monkeypatch: pytest.MonkeyPatch) -> None:
    call, stays = ON_NEWER_TENSOR_CORES[case]
    _calls.forget()
    for capability, always in [((10, 0), False), ((10, 0), True), ((10, 3), False), ((12, 0), False)]:
        monkeypatch.setattr(_devices, "capability", lambda device, found=capability: found)
        with patch(always=always):
            call()
        counts, is_ours = stats(reset=True), stays or always or capability == (12, 0)
        assert (counts.served, list(counts.handed_over.values())) == ((1, []) if is_ours else (0, [1]))
        assert all("tensor cores" in reason for reason in counts.handed_over)


@pytest.mark.usefixtures("lenient")
def test_our_function_in_the_place_of_pytorchs_can_hand_over(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_dot_product_attention)
    q, k, v = (it.double() for it in small())
    assert_same(F.scaled_dot_product_attention(q, k, v), reference(q, k, v))
