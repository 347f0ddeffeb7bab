"""Every mask and score function that the attn-gym package ships, against what PyTorch makes of it."""

import pytest
import torch

from flex import BATCH, HEADS, blocks, check, pytorch, tensors
from sdpa_tune.torch import flex_attention, stats
from support import DEVICE, FP32, assert_same, normal

masks, mods = (pytest.importorskip(f"attn_gym.{it}") for it in ("masks", "mods"))
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
LENGTH = 64


def on_device(values):
    return torch.tensor(values, device=DEVICE)


def drawn(limit, *shape):
    return torch.randint(limit, shape, device=DEVICE)


def chosen_tiles():
    return torch.rand(BATCH, HEADS, 4, 4, device=DEVICE).argsort()[..., :2]


OFFSETS = [0, 20, 27, LENGTH]
MASKS = {
    "batchify_mask_mod": lambda it: it(masks.causal_mask, 24),
    "causal_mask": lambda it: it,
    "generate_block_diffusion_mask": lambda it: it(32, 4),
    "generate_dilated_sliding_window": lambda it: it(20, 3),
    "generate_doc_mask_mod": lambda it: it(masks.causal_mask, on_device(OFFSETS)),
    "generate_packed_causal_doc_mask_mod": lambda it: it(on_device(OFFSETS)),
    "generate_vision_cross_attention_mask_mod": lambda it: it(on_device([[0, 30], [25, 60]]), 32),
    "generate_global_sliding_window": lambda it: it(5, drawn(9, LENGTH) == 0),
    "generate_jetspec_training_mask_mod": lambda it: it(10, 8),
    "generate_jetspec_tree_causal_mask_mod": lambda it: it(
        7, masks.build_tree_ancestor_matrix([-1, *(node // 3 for node in range(LENGTH - 1))], DEVICE)
    ),
    "generate_natten": lambda it: it(8, 8, 3, 5),
    "generate_tiled_natten": lambda it: it(8, 8, 3, 3, 4, 2),
    "generate_morton_natten": lambda it: it(8, 8, 3, 3),
    "generate_prefix_lm_mask": lambda it: it(21),
    "generate_shared_prefix_mask_mod": lambda it: it(on_device(OFFSETS), on_device([0, 0, 0])),
    "generate_sliding_window": lambda it: it(19),
    "generate_sta_mask_mod_2d": lambda it: it((6, 8), (4, 6), (2, 2), 9),
    "generate_sta_mask_mod_3d": lambda it: it((3, 4, 4), (1, 2, 4), (1, 2, 2), 9),
    "generate_spatial_head_mask_mod": lambda it: it(4, 5, 12, 2, True, 8),
    "generate_temporal_head_mask_mod": lambda it: it(4, 5, 12, 2),
    "generate_vsa_mask_mod": lambda it: it(chosen_tiles(), 16, on_device([16, 9, 16, 3])),
}
# Each is given a maker of tensors that get gradients.
SCORES = {
    "generate_activation_score_mod": lambda it, trained: it(),
    "generate_alibi_bias": lambda it, trained: it(HEADS),
    "generate_graphormer_spatial_bias": lambda it, trained: it(
        trained(HEADS, 6), drawn(6, BATCH, LENGTH, LENGTH)
    ),
    "generate_graphormer_edge_bias": lambda it, trained: it(
        trained(HEADS, 3, 5), drawn(5, BATCH, LENGTH, LENGTH, 3), drawn(4, BATCH, LENGTH, LENGTH)
    ),
    "generate_mla_rope_score_mod": lambda it, trained: it(
        trained(BATCH, HEADS, LENGTH, 8), trained(BATCH, 1, LENGTH, 8), HEADS, 0.3
    ),
    "generate_sandwich_bias": lambda it, trained: it(HEADS, LENGTH, 8, DEVICE),
    "generate_tanh_softcap": lambda it, trained: it(3),
}


def assert_served_as_by_pytorch(*functions, trained=()):
    inputs = tensors(LENGTH)
    check(*inputs, *functions, trained=trained)
    # On a CPU, PyTorch's has no backward.
    with torch.no_grad():
        inputs = [it.detach() for it in inputs]
        torch.compiler.reset()
        assert_same(flex_attention(*inputs, *functions), pytorch.flex_attention(*inputs, *functions))
    assert stats().served == 2


def test_none_is_left_out():
    shipped = {it for module in (masks, mods) for it in dir(module) if it.startswith("generate_")}
    assert shipped <= {*MASKS, *SCORES}


@pytest.mark.parametrize("name", MASKS)
def test_mask(name):
    assert_served_as_by_pytorch(None, blocks(MASKS[name](getattr(masks, name)), LENGTH))


@pytest.mark.parametrize("name", SCORES)
def test_score_function(name):
    trained = []

    def make(*shape):
        trained.append(normal(*shape, dtype=FP32).requires_grad_())
        return trained[-1]

    assert_served_as_by_pytorch(SCORES[name](getattr(mods, name), make), trained=trained)


def test_a_block_mask_that_is_built_from_lists():
    chosen, sizes, inputs = chosen_tiles(), on_device([16, 9, 16, 3]), tensors(LENGTH)
    listed = masks.create_vsa_block_mask(chosen, 16, 4, sizes)
    check(
        *inputs,
        None,
        blocks(masks.generate_vsa_mask_mod(chosen, 16, sizes), LENGTH),
        call=lambda *given, **options: flex_attention(*given[:4], listed, **options),
    )


def test_the_approximate_softcap_is_an_operator_of_its_own_and_goes_to_pytorch(lenient):
    arguments = (*(it.detach() for it in tensors()), mods.generate_tanh_softcap(3, approx=True))
    assert_same(flex_attention(*arguments), flex_attention(*arguments[:3], mods.generate_tanh_softcap(3)))
    assert list(stats().handed_over) == ["score_mod uses `approx.tanh`"]
