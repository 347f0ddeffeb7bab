"""How benches/ races FlashAttention-3 and FlashInfer, on stand-ins for them and for the clock."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

import stand_ins
from sdpa_tune import flash_attn_3
from support import DEVICE, FP32

sys.path.append(str(Path(__file__).parents[2] / "benches"))

import cases  # noqa: E402
import contest  # noqa: E402
import features  # noqa: E402
import packed  # noqa: E402
import paged  # noqa: E402
import peers  # noqa: E402
import timing  # noqa: E402
from results import DEFAULT, FLASH_3, FLASHINFER_BACK_ENDS, LIBRARIES, OURS, WRONG, Line, Results  # noqa: E402
from workloads import Mask, Workload  # noqa: E402

CAUSAL = Workload((2, 4, 9, 64), heads_kv=2, causal=True)


@pytest.fixture(autouse=True)
def installed(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_attn_3)
    monkeypatch.setitem(sys.modules, "flashinfer", stand_ins.flashinfer)
    monkeypatch.setattr(peers, "FLASHINFER_WORKSPACE_BYTES", 16)
    monkeypatch.setattr(peers, "pytorch_varlen", lambda: stand_ins.plain_varlen)

    class Replay:
        def __init__(self, call: timing.Call) -> None:
            self.call = call

        def round(self) -> float:
            return 1.0

        results = property(lambda self: self.call())

    monkeypatch.setattr(timing, "Replay", Replay)
    peers._imported.cache_clear()
    yield
    peers._imported.cache_clear()


def race(workload: Workload) -> Line:
    return contest.measure("group", "name", workload, DEVICE, 1, [DEFAULT, *LIBRARIES])


def assert_all_timed(contenders: cases.Contenders, expected: list[str]) -> None:
    text = ", ".join(f"{who} 1.0 µs (1.000)" for who in expected)
    assert cases.measure(contenders, are_rivals=True) == (text, False)


@pytest.mark.parametrize(
    ("workload", "libraries"),
    [
        (CAUSAL, LIBRARIES),
        (Workload((2, 4, 1, 64), len_k=20, heads_kv=2), LIBRARIES),
        (replace(CAUSAL, train=True), [FLASH_3]),
        (Workload((1, 2, 9, 16)), [FLASH_3]),
    ],
)
def test_libraries_race_on_what_they_serve(workload: Workload, libraries: list[str]) -> None:
    line = race(workload)
    assert (list(line.device_us), line.failures) == ([DEFAULT, OURS, *libraries], {})


@pytest.mark.parametrize(
    "change", [{"len_k": 20}, {"dtype": FP32}, {"dropout": 0.1}, {"mask": Mask("random")}]
)
def test_libraries_sit_out_what_they_lack(change: dict[str, Any]) -> None:
    assert peers.serving(replace(CAUSAL, **change), DEVICE) == {}


@pytest.mark.parametrize(("window", "trains"), [((-1, 0), True), ((-1, -1), False), ((3, 0), False)])
def test_packed_batches(window: tuple[int, int], trains: bool) -> None:
    contenders = packed.contenders(packed.Batch(2, 3, 9, (4, 2), 64, window, outlier=12), DEVICE, 2, trains)
    assert_all_timed(contenders, [OURS, "PyTorch", *([FLASH_3] if trains else LIBRARIES)])


@pytest.mark.parametrize("batch", [paged.Batch(2, 5, 40), paged.Batch(2, 5, 40, queries=2, prompt=16)])
def test_paged_caches(batch: paged.Batch) -> None:
    assert_all_timed(paged.contenders(batch, DEVICE, 2), [OURS, *LIBRARIES])


def test_fp8_products_race_on_the_same_inputs() -> None:
    contenders = features.fp8_products(DEVICE, 2, 128, causal=True)
    assert_all_timed({who: contenders[who] for who in ("fp8", FLASH_3)}, ["fp8", FLASH_3])


def test_a_library_that_is_wrong_or_declines_is_reported(monkeypatch: pytest.MonkeyPatch) -> None:
    def decline(*_: Any, **__: Any) -> None:
        raise ValueError("declined")

    wrong = SimpleNamespace(
        flash_attn_func=lambda q, *_, **__: q, flash_attn_varlen_func=lambda q, *_, **__: q
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", wrong)
    monkeypatch.setattr(stand_ins.Ragged, "plan", decline)
    line = race(CAUSAL)
    assert line.failures == {FLASH_3: WRONG} | dict.fromkeys(FLASHINFER_BACK_ENDS, "ValueError: declined")
    assert f"| `group/name` | {FLASH_3} | {WRONG} |" in Results("", "", [line]).markdown()

    contenders = packed.contenders(packed.Batch(2, 3, 9, (4, 2), 64), DEVICE, 2, trains=False)
    text, has_failed = cases.measure(contenders, are_rivals=True)
    assert has_failed
    assert f"{FLASH_3} not timed ({WRONG})" in text
    del contenders[FLASH_3]
    text, has_failed = cases.measure(contenders, are_rivals=True)
    assert not has_failed
    assert "not timed (ValueError: declined)" in text


def test_an_absent_library_is_named(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    Results("", "", [race(CAUSAL)], peers.absences()).save(saved := tmp_path / "results.json")
    report = Results.load(saved).markdown()
    assert "FlashInfer is absent (ModuleNotFoundError" in report
    assert (report.count("is absent"), report.count("Over ")) == (1, 1)


def test_libraries_have_their_own_means_and_losses() -> None:
    slower, faster = FLASHINFER_BACK_ENDS
    line = Line("group", "name", 1, {DEFAULT: 8, OURS: 2, FLASH_3: 3, slower: 5, faster: 1})
    rows = [
        row for row in Results("", "", [line]).markdown().splitlines() if row.startswith("| ") and "`" in row
    ]
    means = [f"| group | 1 | {it} | {it} | {it} (`name`) |" for it in ("4.00", "1.50", "0.50")]
    assert rows == [*means, f"| `group/name` | {faster} | 1.0 | 2.0 | 0.500 |"]
