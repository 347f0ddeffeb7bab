"""benches/models.py, with every line at a tiny size. Without a GPU, all but its memory gauge."""

import json
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch

from sdpa_tune.torch import attention, stats
from stand_ins import plain_varlen
from support import DEVICE, small

transformers = pytest.importorskip("transformers")
sys.path.append(str(Path(__file__).parents[2] / "benches"))

import command  # noqa: E402
import jobs  # noqa: E402
import models  # noqa: E402
import peers  # noqa: E402
from results import OURS  # noqa: E402

# The weights are large enough for attention to show.
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.1}
TINY_WHERE_GIVEN = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4, "num_local_experts": 4}
BASELINES = {"packed/qwen3-varlen": "varlen", "windowed/gpt-oss": "eager"}


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    if DEVICE == "cpu":
        for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated"):
            monkeypatch.setattr(torch.cuda, name, lambda: 1 << 30)
        monkeypatch.setattr(peers, "pytorch_varlen", lambda: plain_varlen)
        monkeypatch.setattr(command, "setting", lambda: "no GPU")
    # It takes longer than a tiny model's steps.
    monkeypatch.setattr(models.gc, "collect", lambda: 0)


def tiny(job: Any) -> jobs.Job:
    if isinstance(job, jobs.Denoising):
        return replace(
            job, blocks=1, width=32, heads=2, inner_width=32, tokens=12, text_tokens=min(job.text_tokens, 5)
        )
    config = {name: TINY_WHERE_GIVEN.get(name, value) for name, value in job.model.config.items()}
    layers = job.model.layers if "sliding_window" in config else 1
    job = replace(job, model=job.model._replace(config=config | TINY | {"vocab_size": 128}, layers=layers))
    if isinstance(job, jobs.Generation):
        return replace(job, prompts=tiny_batch(job.prompts), room=min(job.room, 20), steps=2)
    return replace(job, batch=tiny_batch(job.batch))


def tiny_batch(batch: Any) -> Any:
    if isinstance(batch, jobs.Documents):
        return jobs.Documents(12, 2, 6)
    return jobs.Tokens(min(batch.rows, 2), 12, min(batch.shortest, 5))


@pytest.mark.parametrize("name", jobs.JOBS)
def test_both_sides_of_a_line_agree(name: str) -> None:
    outcome = models.measure(name, tiny(jobs.JOBS[name]), DEVICE, rounds=1)
    assert outcome.failure is None
    baseline = "PyTorch" if name.startswith("diffusion") else BASELINES.get(name, "sdpa")
    assert list(outcome.step_ms) == list(outcome.peak_gib) == [baseline, OURS]


@pytest.mark.parametrize("name", ["generation/static", "generation/dynamic", "diffusion/image"])
def test_only_our_side_is_served_and_no_prompt_is_timed(name: str) -> None:
    theirs, ours = tiny(jobs.JOBS[name]).sides(DEVICE).values()
    served = []
    for side in (ours, theirs):
        with side() as step:
            stats(reset=True)
            results = step()
            served.append(stats().served)
    assert served == [len(results), 0]


def test_a_back_end_that_ignores_documents_fails(monkeypatch: pytest.MonkeyPatch) -> None:
    def as_one_document(q: Any, k: Any, v: Any, offsets: Any, *_: Any, **options: Any) -> Any:
        return plain_varlen(q, k, v, offsets[[0, -1]], offsets[[0, -1]], **options)

    monkeypatch.setattr(peers, "pytorch_varlen", lambda: as_one_document)
    outcome = models.measure("", tiny(jobs.JOBS["packed/qwen3-varlen"]), DEVICE, rounds=1)
    assert outcome.failure.startswith("the results differ")


@dataclass
class Faulty(jobs.Job):
    fault: str

    def sides(self, device: str) -> dict[str, jobs.Side]:
        inputs = [it.detach() for it in small()]
        right = attention(*inputs)
        ours = {
            "memory": lambda: [torch.empty(1 << 60, dtype=torch.uint8, device=device)],
            "nan": lambda: [attention(*inputs) * torch.nan],
            "idle": lambda: [right],
            "none": lambda: [attention(*inputs)],
        }
        return {"theirs": partial(nullcontext, lambda: [right]), OURS: partial(nullcontext, ours[self.fault])}


def test_a_run_reports_each_failure_and_goes_on(tmp_path: Path, capsys: Any) -> None:
    faults = {"memory": "memory", "nan": "differ by nan", "idle": "no call reached", "none": "| 0.0% |"}
    models.run({it: Faulty(it) for it in faults}, DEVICE, 1, saved := tmp_path / "models.json")
    heading, _, *table = capsys.readouterr().out.splitlines()
    assert f"transformers {transformers.__version__}" in heading
    assert {row.count("|") for row in table} == {len(models.HEADER) + 1}
    for row, words in zip(table[2:], faults.values(), strict=True):
        assert words in row.split("')")[1]
    assert [bool(it["failure"]) for it in json.loads(saved.read_text())["lines"]] == [True, True, True, False]


def test_lines_are_listed_with_no_gpu(monkeypatch: pytest.MonkeyPatch, capsys: Any) -> None:
    monkeypatch.setattr(sys, "argv", ["models.py", "--list", "--only=^windowed/"])
    assert models.main() == 0
    names = [row.split(":")[0] for row in capsys.readouterr().out.splitlines()]
    assert names == ["windowed/gpt-oss", "windowed/gemma3"]
