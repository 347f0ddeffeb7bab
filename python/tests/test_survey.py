"""benches/survey.py. Without a GPU, all but its clocks."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import tomllib
import torch

from sdpa_tune.torch import _calls, _planning
from support import DEVICE, FP32, needs_gpu

BENCHES = Path(__file__).parents[2] / "benches"
sys.path.append(str(BENCHES))

import command  # noqa: E402
import contest  # noqa: E402
import draws  # noqa: E402
import survey  # noqa: E402
import timing  # noqa: E402
from results import EVERYONE, OURS, Line, Results, cause_of  # noqa: E402
from worker import Worker, WorkerError  # noqa: E402
from workloads import CHANNELS_FIRST, Mask, Workload  # noqa: E402

TINY = Workload((2, 3, 9, 16), len_k=14, dtype=FP32, train=True)


def chosen(*arguments: str) -> survey.Lines:
    return survey.choose(survey.arguments().parse_args(arguments))


def test_a_seed_names_its_lines() -> None:
    lines = list(chosen("--seed=5").items())
    assert len(lines) == 100
    assert list(chosen("--seed=5", "--count=30").items()) == lines[:30]
    assert list(chosen("--seed=5", "--only=^decoding/").items()) == [
        it for it in lines if it[0][0] == "decoding"
    ]
    assert list(chosen("--seed=6").items()) != lines


def test_lines_keep_their_limits_and_are_of_every_kind() -> None:
    lines = list(islice(draws.draw(0), 500))
    for group, name, it in lines:
        (batch, heads, len_q, dim), (_, heads_kv, len_k, _), *_ = it.shapes()
        scores = batch * heads * len_q * len_k
        assert scores <= (draws.MOST_STORED_SCORES if it.layout == CHANNELS_FIRST else draws.MOST_SCORES)
        assert draws.LEAST_WORK <= scores * dim <= draws.MOST_WORK, name
        assert batch * (heads * len_q + heads_kv * len_k) * dim <= draws.MOST_ELEMENTS, name
        assert heads % heads_kv == 0, name
        assert it.train == (group == "training"), name
        assert it.train or not (it.dropout or it.summed), name
        assert not it.causal or (len_q == len_k and it.mask is None), name
    names = "\n".join(f"{group}: {name}" for group, name, _ in lines)
    kinds = [*draws.GROUPS, "fp16", "fp32", "/", "causal", "bias", "dropout", "summed", CHANNELS_FIRST]
    assert [it for it in kinds if it not in names] == []
    assert any(it.query[3] % 2 for _, _, it in lines)


def test_portable_gets_what_flash_takes() -> None:
    lines = chosen("--family=portable", "--count=60")
    assert len(lines) == 60
    assert {group for group, _ in lines} == {"forward", "training", "long-cache"}
    for it in lines.values():
        assert (it.mask, it.dtype.itemsize, it.layout == CHANNELS_FIRST) == (None, 2, False)


def test_a_name_is_in_the_notation_of_the_tuner() -> None:
    workload = Workload((2, 32, 64, 33), 4096, 8, mask=Mask("window", 8, -1e9), layout=CHANNELS_FIRST)
    assert draws.name_of(workload) == "bf16 b2 h32/8 s64x4096 d33 window-tensor:8:min channels-first"


def test_lines_are_listed_with_no_gpu(monkeypatch: pytest.MonkeyPatch, capsys: Any) -> None:
    monkeypatch.setattr(sys, "argv", ["survey.py", "--count=3", "--list"])
    # A GPU is asked for faults after each test, which needs the real answer.
    with monkeypatch.context() as pretended:
        pretended.setattr(torch.cuda, "is_available", lambda: False)
        assert survey.main() == 0
    assert capsys.readouterr().out.splitlines() == list(map("/".join, chosen("--count=3")))


@pytest.mark.parametrize(
    ("function", "seconds", "words"),
    [
        (partial(int, "x"), 60, "ValueError: invalid literal"),
        (partial(os._exit, 3), 60, "ended with status 3"),
        (partial(time.sleep, 60), 0.01, "did not end within"),
    ],
)
def test_a_worker_is_replaced_after_a_failure(function: Any, seconds: float, words: str) -> None:
    with closing(Worker(int)) as worker:
        first = worker.call(os.getpid, 60)
        assert worker.call(os.getpid, 60) == first != os.getpid()
        with pytest.raises(WorkerError, match=words):
            worker.call(function, seconds)
        assert worker.call(os.getpid, 60) != first


class Here:
    """A worker in this process, which has the simulated GPU and the stand-in for the clock."""

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        try:
            return function()
        except RuntimeError as cause:
            raise WorkerError(cause_of(cause)) from cause

    def close(self) -> None:
        _calls.forget()


@pytest.fixture
def here(monkeypatch: pytest.MonkeyPatch) -> Any:
    def replay(call: timing.Call) -> object:
        graph = SimpleNamespace(round=lambda: vars(graph).update(results=call()) or 1.0)
        return graph

    monkeypatch.setattr(timing, "Replay", replay)
    monkeypatch.setattr(survey, "DEVICE", DEVICE)
    monkeypatch.setattr(command, "begin", lambda lines: Results("no GPU", "no command"))
    monkeypatch.setattr(_planning, "observers", [])
    return Here()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_run_outlives_a_line_with_no_memory(here: Any, planned: Any, tmp_path: Path) -> None:
    lines = {("training", "huge"): Workload((1 << 20, 64, 1 << 24, 64)), ("training", "tiny"): TINY}
    flags = ["--family=portable", "--rounds=1", f"--json={tmp_path / 'saved.json'}"]
    results = survey.survey(lines, survey.arguments().parse_args(flags), here)
    huge, tiny = results.lines
    assert "memory" in huge.failures[EVERYONE]
    assert results.has_failed()
    assert huge.failures[EVERYONE] in results.markdown()
    assert tiny.speedup == 1, tiny
    assert {*tiny.device_us, *tiny.failures} == {OURS, "flash", "efficient"}
    assert {family for _, family in planned} == {"portable"}
    assert Results.load(tmp_path / "saved.json") == results


def test_only_the_losing_lines_make_the_suite(here: Any, tmp_path: Path) -> None:
    lines = {("training", "wins"): replace(TINY, len_k=13), ("training", "loses"): TINY}
    timed = [Line(*key, 1, {"flash": 2, OURS: us}) for key, us in zip(lines, (1, 3), strict=True)]
    # As after a run, its calls are planned already.
    contest.run_ours(TINY, DEVICE)
    assert survey.write_suite(path := tmp_path / "losses.toml", lines, Results("", "", timed), here)
    sizes = {"dtype": "fp32", "batch": 2, "heads": 3, "len_q": 9, "len_k": 14, "head_dim": 16}
    assert tomllib.loads(path.read_text())["problem"] == [sizes, sizes | {"backward": True}]


def test_awkward_layouts_reach_the_call(monkeypatch: pytest.MonkeyPatch) -> None:
    strides = []

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
        out = q + k.sum() + v.sum()
        out.register_hook(lambda grad: strides.extend([q.stride(), grad.stride()]))
        return out

    monkeypatch.setattr(contest, "scaled_dot_product_attention", attend)
    contest.run_ours(replace(TINY, layout=CHANNELS_FIRST, summed=True), "cpu")
    assert strides == [(432, 144, 1, 9), (0, 0, 0, 0)]


@needs_gpu
def test_a_whole_run(tmp_path: Path) -> None:
    flags = ["--count=2", "--rounds=2", "--json=saved.json", "--suite=losses.toml"]
    line = [sys.executable, str(BENCHES / "survey.py"), *flags]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = json.loads((tmp_path / "saved.json").read_text())["lines"]
    assert [OURS in it["device_us"] for it in lines] == [True, True]
