"""The programs in examples/. Without a GPU they run smaller, on the simulator."""

import runpy
from pathlib import Path
from typing import Any

import pytest

from support import DEVICE, needs_gpu, skip_unless_free

ON_GPU = DEVICE == "cuda"


def example(name: str) -> Any:
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]


def test_windowed_training() -> None:
    losses = example("windowed_training")(DEVICE, **({} if ON_GPU else {"batch": 4, "steps": 20}))
    assert losses[0] > 2.5
    assert losses[-1] < 0.5


def test_packed_training() -> None:
    losses = example("packed_training")(DEVICE, **({} if ON_GPU else {"documents": 12, "steps": 25}))
    assert losses[0] > 1.8
    assert losses[-1] < 0.3


def test_cross_attention() -> None:
    flops = example("cross_attention")(DEVICE)
    projections, attention = 2 * 32 * (20 + 10 + 10 + 20) * 512 * 512, 2 * 2 * 32 * 20 * 10 * 512
    assert set(flops.values()) == {projections + attention}
    assert "portable" in flops
    assert "hopper" not in flops


def test_masked_rows() -> None:
    rows = example("masked_rows")(DEVICE)
    for out, lse, weights, q_grad in (rows["False"], rows["-inf"]):
        assert lse.isneginf()
        assert not any(it.any() for it in (out, weights, q_grad))
    assert rows["finfo.min"][2].tolist() == pytest.approx([1 / 8] * 8, abs=1e-5)
    assert rows["0 beside 1"][2].sum().item() == pytest.approx(1, abs=1e-5)


@needs_gpu
def test_long_mask() -> None:
    skip_unless_free(24)
    outs = example("long_mask")()
    assert (outs["sdpa-tune"] - outs["no mask"]).float().norm() < 0.01 * outs["no mask"].float().norm()


def test_llama() -> None:
    pytest.importorskip("transformers")
    steps = 50 if ON_GPU else 3
    sizes = {"heads": 8, "length": 1024} if ON_GPU else {"heads": 1, "batch": 2, "length": 24}
    runs = example("llama")(DEVICE, steps=steps, **sizes)
    for way, run in runs.items():
        prefill, decode, losses = run.distances(runs["efficient"])
        assert prefill < 0.03, way
        assert decode < 0.03, way
        assert losses < 0.02 * run.losses[0], way
        assert run.losses[-1] < run.losses[0] - (1 if ON_GPU else 0.03), way
        served = 4 * (5 + steps) if way in ("patched", "back end") else 0
        assert (run.calls.served, run.calls.handed_over) == (served, {}), way
