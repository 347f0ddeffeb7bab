"""`multi_head_attention_forward`, beside PyTorch's."""

import inspect
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_tune import InvalidInputError
from sdpa_tune.torch import multi_head_attention_forward, stats
from support import BF16, DEVICE, FP32, assert_same, normal

LEN_Q, LEN_K, BATCH, HEADS, WIDTH = 9, 14, 2, 3, 48
Arguments = dict[str, Any]


def leaf(*shape: int, spread: float = 1) -> Tensor:
    return (spread * normal(*shape, dtype=FP32)).requires_grad_()


def hidden(*shape: int) -> Tensor:
    """Never the first key, as PyTorch gives NaN for a row with none."""
    mask = torch.rand(shape, device=DEVICE) < 0.3
    mask[..., 0] = False
    return mask


def above_diagonal() -> Tensor:
    return torch.ones(LEN_Q, LEN_K, dtype=torch.bool, device=DEVICE).triu(1)


def usual() -> Arguments:
    return {
        "query": leaf(LEN_Q, BATCH, WIDTH),
        "key": leaf(LEN_K, BATCH, WIDTH),
        "value": leaf(LEN_K, BATCH, WIDTH),
        "embed_dim_to_check": WIDTH,
        "num_heads": HEADS,
        "in_proj_weight": leaf(3 * WIDTH, WIDTH, spread=0.15),
        "in_proj_bias": leaf(3 * WIDTH),
        "bias_k": None,
        "bias_v": None,
        "add_zero_attn": False,
        "dropout_p": 0.0,
        "out_proj_weight": leaf(WIDTH, WIDTH, spread=0.15),
        "out_proj_bias": leaf(WIDTH),
    }


def separate() -> Arguments:
    weights = {
        f"{name}_proj_weight": leaf(WIDTH, width, spread=0.2)
        for name, width in zip("qkv", (WIDTH, 10, 20), strict=True)
    }
    inputs = {"key": leaf(LEN_K, BATCH, 10), "value": leaf(LEN_K, BATCH, 20)}
    return weights | inputs | {"use_separate_proj_weight": True, "in_proj_weight": None}


def extra_keys() -> Arguments:
    return {"bias_k": leaf(1, 1, WIDTH), "bias_v": leaf(1, 1, WIDTH), "add_zero_attn": True}


CASES: dict[str, Callable[[], Arguments]] = {
    "three inputs": dict,
    "one input": lambda: dict.fromkeys(("query", "key", "value"), leaf(LEN_Q, BATCH, WIDTH)),
    "key is value": lambda: dict.fromkeys(("key", "value"), leaf(LEN_K, BATCH, WIDTH)),
    "no biases": lambda: {"in_proj_bias": None, "out_proj_bias": None},
    "separate weights": separate,
    "unbatched": lambda: {
        "query": leaf(LEN_Q, WIDTH),
        **dict.fromkeys(("key", "value"), leaf(LEN_K, WIDTH)),
        "key_padding_mask": hidden(LEN_K),
        "attn_mask": hidden(HEADS, LEN_Q, LEN_K),
    },
    "padding": lambda: {"key_padding_mask": hidden(BATCH, LEN_K)},
    "a mask for each head": lambda: {
        "attn_mask": hidden(BATCH * HEADS, LEN_Q, LEN_K),
        "average_attn_weights": False,
    },
    "two biases": lambda: {"attn_mask": leaf(LEN_Q, LEN_K), "key_padding_mask": leaf(BATCH, LEN_K)},
    "a bias and padding": lambda: {"attn_mask": leaf(LEN_Q, LEN_K), "key_padding_mask": hidden(BATCH, LEN_K)},
    "a mask and a key bias": lambda: {
        "attn_mask": hidden(LEN_Q, LEN_K),
        "key_padding_mask": leaf(BATCH, LEN_K),
    },
    "the causal hint": lambda: {"attn_mask": above_diagonal(), "is_causal": True},
    "the hint and padding": lambda: CASES["the causal hint"]() | CASES["padding"](),
    "extra keys": lambda: extra_keys() | CASES["padding"](),
    "extra keys and biases": lambda: extra_keys() | CASES["two biases"](),
    "static": lambda: {name: leaf(BATCH * HEADS, 5, WIDTH // HEADS) for name in ("static_k", "static_v")},
    "dropout in eval": lambda: {"dropout_p": 0.5, "training": False},
}


def test_the_signature_is_pytorchs() -> None:
    ours, theirs = (
        [(it.name, it.kind, it.default) for it in inspect.signature(function).parameters.values()]
        for function in (multi_head_attention_forward, F.multi_head_attention_forward)
    )
    assert ours == theirs


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_pytorchs(case: str, need_weights: bool) -> None:
    arguments: Arguments = usual() | CASES[case]() | {"need_weights": need_weights}
    leaves = [it for it in arguments.values() if isinstance(it, Tensor) and it.requires_grad]
    found = []
    for function in (multi_head_attention_forward, F.multi_head_attention_forward):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            results = function(**arguments)
        loss = torch.stack([it.square().mean() for it in results if it is not None]).sum()
        found.append((results, torch.autograd.grad(10 * loss, leaves, materialize_grads=True)))
    assert_same(*found)
    assert stats().served == 1


def test_a_query_that_sees_no_key_gives_zeros() -> None:
    arguments, padding = usual(), hidden(BATCH, LEN_K)
    padding[1] = True
    out, weights = multi_head_attention_forward(**arguments, key_padding_mask=padding)
    assert weights is not None
    assert not weights[1].any()
    assert_same(out[:, 1], arguments["out_proj_bias"].expand(LEN_Q, -1))
    assert torch.autograd.grad(out.sum(), arguments["in_proj_weight"])[0].isfinite().all()


def test_the_weights_show_dropout() -> None:
    arguments: Arguments = usual() | {"average_attn_weights": False}
    whole = multi_head_attention_forward(**arguments)[1]
    arguments["dropout_p"] = 0.5
    dropped = multi_head_attention_forward(**arguments)[1]
    assert whole is not None and dropped is not None  # noqa: PT018
    assert_same(dropped, 2 * whole * (dropped != 0))
    assert 0.4 < (dropped != 0).float().mean() < 0.6


def test_autocast() -> None:
    arguments: Arguments = usual() | extra_keys() | {"attn_mask": leaf(LEN_Q, LEN_K)}
    with torch.autocast(DEVICE, BF16):
        ours, theirs = multi_head_attention_forward(**arguments), F.multi_head_attention_forward(**arguments)
    torch.testing.assert_close(ours, theirs, atol=0.15, rtol=0.05)


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    "case", ["separate weights", "extra keys", "static", "the causal hint", "a mask for each head"]
)
def test_a_hand_over_passes_every_argument_on(case: str) -> None:
    given = (usual() | CASES[case]()).items()
    arguments: Arguments = {
        name: it.double() if isinstance(it, Tensor) and it.requires_grad else it for name, it in given
    }
    assert_same(multi_head_attention_forward(**arguments), F.multi_head_attention_forward(**arguments))
    assert stats().handed_over == {"a tensor is float64": 1}


INVALID: dict[str, Callable[[], Arguments]] = {
    "make all three": lambda: {"query": leaf(LEN_Q, WIDTH)},
    "the same batch": lambda: {"query": leaf(LEN_Q, 1, WIDTH)},
    "embed_dim_to_check, 47": lambda: {"embed_dim_to_check": 47},
    "num_heads is 5": lambda: {"num_heads": 5},
    "num_heads is 0": lambda: {"num_heads": 0},
    "in_proj_weight is None": lambda: {"in_proj_weight": None},
    "k_proj_weight is None": lambda: separate() | {"k_proj_weight": None},
    "pass that mask too": lambda: {"is_causal": True},
    r"attn_mask is torch.bool of shape \(3, 9, 14\)": lambda: {"attn_mask": hidden(HEADS, LEN_Q, LEN_K)},
    "key_padding_mask is torch.int32": lambda: {"key_padding_mask": hidden(BATCH, LEN_K).int()},
    "both bias_k and bias_v": lambda: extra_keys() | {"bias_v": None},
    "neither with static_k": lambda: extra_keys() | CASES["static"](),
    r"static_v is \(5, 5, 16\)": lambda: {"static_v": leaf(5, 5, 16)},
    "dropout_p is 2": lambda: {"dropout_p": 2},
}


@pytest.mark.parametrize("words", INVALID)
def test_invalid(words: str) -> None:
    with pytest.raises(InvalidInputError, match=words):
        multi_head_attention_forward(**usual() | INVALID[words]())
