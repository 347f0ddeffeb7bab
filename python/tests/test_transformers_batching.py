"""Continuous batching in `transformers`, as examples/serve.py does it."""

import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
from sdpa_tune.torch import stats  # noqa: E402
from sdpa_tune.transformers import register  # noqa: E402
from tiny_models import pair  # noqa: E402

serve = runpy.run_path(str(Path(__file__).parents[2] / "examples/serve.py"))["serve"]
NEW_TOKENS = 5
# So few tokens a batch that prompts are cut into chunks, which share their batches with single steps.
SETTINGS = {"num_blocks": 64, "max_batch_tokens": 16, "block_size": 4}
if "page_size" in transformers.ContinuousBatchingConfig.__dataclass_fields__:
    SETTINGS["page_size"] = SETTINGS.pop("block_size")


def one_by_one(model, prompts):
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    tokens = [model.generate(torch.tensor([it], device=model.device), **settings) for it in prompts]
    return [it[0, -NEW_TOKENS:].tolist() for it in tokens]


@pytest.mark.parametrize(
    ("kind", "name", "tables"),
    [
        ("qwen3", "Qwen3ForCausalLM", {1, 4}),
        ("gemma2", "Gemma2ForCausalLM", {1}),
        ("gpt_oss", "GptOssForCausalLM", {1}),
    ],
)
def test_requests_get_eagers_tokens_from_the_pages_where_they_lie(kind, name, tables, planned):
    """With full layers alone, and beside windows with a softcap and with sinks."""
    ours, eager = pair(kind, name)
    prompts = [torch.randint(8, 64, (length,)).tolist() for length in (3, 27, 9, 1)]
    # Its eager experts wait for the GPU, which no graph can.
    settings = SETTINGS | ({"use_cuda_graph": False} if kind == "gpt_oss" else {})
    assert serve(ours, register(), prompts, NEW_TOKENS, **settings) == one_by_one(eager, prompts)
    assert {call["page"] for call, _ in planned if "page" in call} == tables
    # Only a window's ring is gathered. Other calls with no cache are of whole prompts.
    gathered = [call for call, _ in planned if "page" not in call and "len_k" in call]
    assert all("window" in call for call in gathered)
    assert not stats().handed_over
    assert one_by_one(ours, prompts[:1]) == one_by_one(eager, prompts[:1])


def test_a_manager_that_cannot_start_leaves_the_model_usable():
    ours, eager = pair("qwen3", "Qwen3ForCausalLM")
    with pytest.raises((MemoryError, RuntimeError)):
        serve(ours, register(), [[9]], NEW_TOKENS, **SETTINGS | {"num_blocks": 10**13})
    assert one_by_one(ours, [[9, 10]]) == one_by_one(eager, [[9, 10]])


def test_other_back_ends_are_left_alone():
    _, eager = pair("qwen3", "Qwen3ForCausalLM")
    prompts = [[9, 10, 11], [12]]
    expected = one_by_one(eager, prompts)
    assert serve(eager, "sdpa", prompts, NEW_TOKENS, **SETTINGS) == expected
    assert stats().served == 0
