"""A vision tower of `transformers` makes one call for all its images."""

import copy
from importlib import import_module

import pytest
import torch

from sdpa_tune.torch import stats
from support import DEVICE, assert_same

transformers = pytest.importorskip("transformers")
from sdpa_tune.transformers import register  # noqa: E402
from tiny_models import NothingQuadratic, build, inputs_of, tiny_config  # noqa: E402

TOWERS = {
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "glm4v": "Glm4vVisionModel",
    "video_llama_3": "VideoLlama3VisionModel",
}


def towers(kind):
    """Ours, the eager one, and two images of 40 patches in all."""
    config = tiny_config(kind).vision_config
    file = import_module(f"transformers.models.{kind}.modeling_{kind}")
    ours, eager = (build(getattr(file, TOWERS[kind]), config, it).to(DEVICE) for it in (register(), "eager"))
    given, _ = inputs_of(ours, padded=False)
    if kind == "video_llama_3":
        given["merge_sizes"] = torch.tensor([2, 2], device=DEVICE)
    return ours, eager, given


@pytest.mark.parametrize("kind", TOWERS)
def test_one_call_a_layer(kind):
    ours, eager, given = towers(kind)
    # A multimodal model may hand on the offsets of its text.
    text = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 3, 9], device=DEVICE))
    with NothingQuadratic(40):
        found = ours(**given, **text).last_hidden_state
    assert stats().served == 2
    assert_same(found, eager(**given).last_hidden_state)


def test_weights_are_still_for_each_image():
    ours, eager, given = towers("video_llama_3")
    assert_same(*(it(**given, output_attentions=True).attentions for it in (ours, eager)))


@pytest.mark.usefixtures("lenient")
def test_pytorch_is_still_given_each_image_alone():
    ours, eager, given = towers("glm4v")
    with NothingQuadratic(40):
        found = ours.double()(**given).last_hidden_state
    assert_same(found, eager.double()(**given).last_hidden_state)


def test_a_copy_of_a_tower_follows_its_own_back_end():
    ours, eager, given = towers("qwen3_vl")
    expected, other = ours(**given).last_hidden_state, copy.deepcopy(ours)
    for tower, name, calls in ((other, "eager", 0), (ours, register(), 2), (eager, register(), 2)):
        tower.set_attn_implementation(name)
        stats(reset=True)
        assert_same(tower(**given).last_hidden_state, expected)
        assert stats().served == calls
