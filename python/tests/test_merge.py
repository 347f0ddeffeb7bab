"""`merge_attention`."""

import pytest
import torch
from torch import Tensor

from sdpa_tune import InvalidInputError
from sdpa_tune.flash_attn_3 import flash_attn_combine
from sdpa_tune.torch import attention, merge_attention
from support import BF16, FP16, FP32, assert_near, assert_same, check_training, normal, small


def exactly(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return (lses.double().softmax(0)[..., None] * outs).sum(0), lses.double().logsumexp(0)


def in_parts(q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor]:
    parts = [
        attention(q, k[:, :, it], v[:, :, it], return_lse=return_lse)
        for it in (slice(5), slice(0), slice(5, None))
    ]
    return merge_attention(*zip(*parts, strict=True))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_parts_of_the_keys_merge_into_attention_on_all_with_its_gradients(compiled: bool) -> None:
    call = torch.compile(in_parts, backend="aot_eager", fullgraph=True) if compiled else in_parts
    check_training(*small(), call=call, return_lse=True)


@pytest.mark.parametrize("shape", [(3, 8), (2, 5, 7), (1, 2, 3, 64), (4, 2, 3, 5, 12), (2, 2, 3, 2, 2, 4)])
@pytest.mark.parametrize(("of_parts", "dtype"), [(BF16, None), (FP32, BF16)])
def test_any_rank_strides_and_width(
    shape: tuple[int, ...], of_parts: torch.dtype, dtype: torch.dtype | None
) -> None:
    outs = normal(*shape[1:-1], shape[0], shape[-1], dtype=of_parts).movedim(-2, 0)
    lses = 30 * normal(*shape[-2::-1], dtype=FP32).permute(*reversed(range(len(shape) - 1)))
    (out, lse), (exact_out, exact_lse) = merge_attention(outs, lses, dtype), exactly(outs, lses)
    assert out.dtype == BF16
    assert_near(out, exact_out)
    assert_same(lse, exact_lse)


def test_a_part_with_no_keys_is_not_read_and_nan_is_not_lost() -> None:
    outs, lses = normal(2, 4, 8, dtype=FP32), normal(2, 4, dtype=FP32)
    outs[0] = torch.nan
    lses[0] = torch.tensor([-torch.inf, torch.inf, -torch.inf, torch.nan])
    lses[1, 2] = -torch.inf
    out, lse = merge_attention(outs, lses)
    assert_same((out[:2], lse[:2]), (outs[1, :2], lses[1, :2]))
    assert (out[2].tolist(), lse[2].item()) == ([0] * 8, -torch.inf)
    assert out[3].isnan().all()
    assert lse[3].isnan()


def test_version_3s_interface_writes_where_it_is_told() -> None:
    outs, lses, given = normal(3, 2, 5, 4, 8, dtype=FP32), normal(3, 2, 5, 4, dtype=FP32), normal(2, 5, 4, 8)
    out, lse = flash_attn_combine(outs, lses, given)
    assert out is given
    assert_near(given, exactly(outs, lses)[0])
    assert lse.shape == (2, 5, 4)


def test_refusals() -> None:
    outs, lses = normal(2, 4, 8), normal(2, 4, dtype=FP32)
    for words, arguments in {
        r"lses is torch.float32 of \(4, 2\)": (outs, lses.T),
        "lses is torch.bfloat16": (outs, lses.to(BF16)),
        "the parts are bf16 and the result fp16": (outs, lses, FP16),
    }.items():
        with pytest.raises(InvalidInputError, match=words):
            merge_attention(*arguments)
