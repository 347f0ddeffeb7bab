"""Eval-mode layers under `patch`, on the fast path of `torch.backends.mha`."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_tune.torch import Stats, _devices, _planning, patch, stats
from support import BF16, DEVICE, FP32, assert_same, normal, stored_as

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:Converting mask")
BATCH, LENGTH, HEADS, WIDTH = 3, 9, 2, 32


def layer(dtype: torch.dtype = FP32, **keywords: Any) -> nn.TransformerEncoderLayer:
    made = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, batch_first=True, **keywords)
    nn.init.normal_(made.self_attn.in_proj_bias)
    nn.init.normal_(made.self_attn.out_proj.bias)
    return made.to(DEVICE, dtype).eval().requires_grad_(False)


def tokens(dtype: torch.dtype = FP32) -> Tensor:
    return normal(BATCH, LENGTH, WIDTH, dtype=dtype)


def padding(*lengths: int) -> Tensor:
    return torch.arange(LENGTH, device=DEVICE) >= torch.tensor(lengths, device=DEVICE)[:, None]


def hidden(*outer: int) -> Tensor:
    return (torch.rand(*outer, LENGTH, LENGTH, device=DEVICE) < 0.5).triu(1)


def nested() -> Tensor:
    return torch.nested.nested_tensor([normal(length, WIDTH, dtype=FP32) for length in (3, 5)])


def check(call: Callable[[], Any], served: int = 1) -> Any:
    expected = call()
    with patch():
        got = call()
    assert_same(got, expected)
    assert stats() == Stats(served, {})
    return got


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_encoder_skips_its_padding(mode: Callable[[], Any], launched: list[dict[str, int]]) -> None:
    encoder, x, mask = nn.TransformerEncoder(layer(), 2).eval(), tokens(), padding(7, 1, 4)
    with mode():
        out = check(lambda: encoder(x, src_key_padding_mask=mask), served=2)
    assert not out[mask].any()
    assert ["query_offsets" in it for it in launched] == [True, True]


def test_a_sequence_may_be_all_padding() -> None:
    encoder, x, mask = nn.TransformerEncoder(layer(), 1).eval(), tokens(), padding(9, 0, 4)
    expected = encoder(x[::2], src_key_padding_mask=mask[::2])
    with patch():
        out = encoder(x, src_key_padding_mask=mask)
    assert_same(out[::2], expected)
    assert not out[1].any()


MASKS: dict[str, Callable[[], tuple[Tensor | None, Tensor | None]]] = {
    "none": lambda: (None, None),
    "padding on the left": lambda: (None, padding(9, 1, 4).flip(1)),
    "one for all": lambda: (hidden(), None),
    "one for each head": lambda: (hidden(BATCH * HEADS), None),
    "both": lambda: (hidden(), padding(9, 1, 4)),
    "float64": lambda: (nn.Transformer.generate_square_subsequent_mask(LENGTH, DEVICE, torch.float64), None),  # type: ignore[arg-type]
}


@pytest.mark.parametrize("masks", MASKS)
def test_a_layer_stays_fused(masks: str, monkeypatch: pytest.MonkeyPatch) -> None:
    module, x, given = layer(norm_first=True), tokens(), MASKS[masks]()
    monkeypatch.setattr(module.linear1, "forward", None)
    check(lambda: module(x, *given))


@pytest.mark.parametrize(("masks", "elements"), [("both", BATCH * LENGTH**2), ("float64", LENGTH**2)])
@pytest.mark.usefixtures("launched")
def test_a_mask_is_not_stored_for_each_head(
    masks: str, elements: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    seen = []
    monkeypatch.setattr(_planning, "observers", [lambda runs, inputs, _: seen.append(inputs.mask)])
    with patch():
        layer()(tokens(), *MASKS[masks]())
    assert [it.untyped_storage().nbytes() for it in seen] == [4 * elements]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_layer_that_merges_its_masks_can_be_scripted() -> None:
    module, arguments = layer(), (tokens(), *MASKS["both"]())
    expected = module(*arguments)
    with patch():
        assert_same(torch.jit.script(module)(*arguments), expected)


@pytest.mark.parametrize(("need_weights", "averaged"), [(False, True), (True, True), (True, False)])
def test_multi_head_attention(need_weights: bool, averaged: bool) -> None:
    heads, x, mask = layer().self_attn, stored_as(tokens(), (1, 0, 2)), padding(9, 1, 4)
    out, _ = check(lambda: heads(x, x, x, mask, need_weights, average_attn_weights=averaged))
    assert out.is_contiguous()


def test_the_operator_takes_three_inputs_and_a_boolean_mask() -> None:
    heads, inputs, mask = layer().self_attn, (tokens(), tokens(), tokens()), hidden()
    weights = (heads.in_proj_weight, heads.in_proj_bias, heads.out_proj.weight, heads.out_proj.bias)
    check(lambda: torch._native_multi_head_attention(*inputs, WIDTH, HEADS, *weights, mask, mask_type=0))


def test_a_bias_and_an_empty_row_are_as_in_training() -> None:
    module, x, bias = layer(), tokens(), normal(LENGTH, LENGTH, dtype=FP32)
    bias[2] = -torch.inf
    expected = module.train()(x, bias)
    with patch():
        assert_same(module.eval()(x, bias), expected)


def test_nested_tensors_are_served() -> None:
    module, x = layer(), nested()
    check(lambda: [module(x).unbind(), module.self_attn(x, x, x, need_weights=False)[0].unbind()], served=2)


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("reason", ["nested", "float64", "on cpu", "one back end", "tensor cores"])
def test_what_is_left_to_pytorch_counts_once(
    reason: str, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> None:
    dtype = {"float64": torch.float64, "tensor cores": BF16}.get(reason, FP32)
    heads, x = layer(dtype).self_attn, nested() if reason == "nested" else tokens(dtype)
    if reason == "on cpu":
        request.getfixturevalue("cpu_unserved")
        heads, x = heads.cpu(), x.cpu()
    monkeypatch.setattr(_devices, "capability", lambda device: (10, 0))
    back_ends = [SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (reason != "one back end")
    with sdpa_kernel(back_ends):
        expected = heads(x, x, x, need_weights=reason == "nested")
        with patch():
            got = heads(x, x, x, need_weights=reason == "nested")
    torch.testing.assert_close((got[0].unbind(), got[1]), (expected[0].unbind(), expected[1]), rtol=0, atol=0)
    assert stats().served == 0
    assert [(reason in words, count) for words, count in stats().handed_over.items()] == [(True, 1)]


@pytest.mark.usefixtures("compiler")
def test_compiled_layers() -> None:
    module, x, mask = layer(), tokens(), padding(9, 1, 4)

    def run() -> list[Tensor]:
        return [module(x, src_key_padding_mask=mask), *module.self_attn(x, x, x)]

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    expected = run()
    with patch():
        compiled()
        stats(reset=True)
        assert_same(compiled(), expected)
    assert stats() == Stats(2, {})
