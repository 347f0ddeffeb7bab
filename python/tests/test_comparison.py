"""The programs in benches/. Without a GPU, all but their clocks."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import flex
from support import DEVICE, needs_gpu

BENCHES = Path(__file__).parents[2] / "benches"
sys.path.append(str(BENCHES))

import caches  # noqa: E402
import cases  # noqa: E402
import contest  # noqa: E402
import features  # noqa: E402
import functions  # noqa: E402
import peers  # noqa: E402
import timing  # noqa: E402
from results import DEFAULT, FLEX, OURS, WRONG, Line, Results  # noqa: E402
from workloads import GROUPS, Mask, Workload  # noqa: E402


def compare(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, BENCHES / "compare.py", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


@pytest.mark.parametrize(
    ("mask", "rows"),
    [
        (Mask("window", 2), ["1000", "1100", "0110", "0011"]),
        (Mask("causal", fill=-torch.inf), ["1000", "1100", "1110", "1111"]),
        (Mask("padding"), ["1000", "1111"]),
        (Mask("documents", 2), ["1000", "1100", "0010", "0011"]),
        (Mask("all-true"), ["1111"] * 4),
    ],
)
def test_masks(mask: Mask, rows: list[str]) -> None:
    tensor = Workload((2, 3, 4, 8), mask=mask).mask_tensor("cpu")
    assert tensor is not None
    seen = tensor if mask.fill is None else tensor == 0
    assert ["".join(map(str, row)) for row in seen.int().flatten(0, 2).tolist()] == rows


def test_a_wrong_result_is_outvoted() -> None:
    right = [torch.ones(4), torch.ones(4)]
    results = {
        "first": [right[0], 2 * right[1]],
        "a": right,
        "b": right,
        "nan": [it * torch.nan for it in right],
    }
    assert contest.outliers(results) == ["first", "nan"]


def test_a_race_is_shuffled_and_leaves_out_its_first_pass() -> None:
    order: list[str] = []

    def round(name: str) -> float:
        order.append(name)
        return order.count(name)

    assert timing.race({name: partial(round, name) for name in "abc"}, 9) == dict.fromkeys("abc", 6)
    assert set(order[::3]) == set("abc")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fault", [None, "wrong", "stale"])
def test_only_right_results_are_timed(fault: str | None, monkeypatch: pytest.MonkeyPatch) -> None:
    class Replay:
        def __init__(self, call: timing.Call) -> None:
            self.call, self.results = call, call()

        def round(self) -> float:
            self.results = self.results if fault == "stale" else self.call()
            return 1.0

    ours: Callable[..., torch.Tensor] = vars(contest)["scaled_dot_product_attention"]
    monkeypatch.setattr(timing, "Replay", Replay)
    if fault == "wrong":
        monkeypatch.setattr(contest, "scaled_dot_product_attention", partial(ours, scale=1.0))
    workload = replace(GROUPS["small"]["window-d16-train"], query=(2, 8, 64, 16))
    contest.compile_kernels([workload], DEVICE)
    line = contest.measure("group", "name", workload, DEVICE, rounds=1)
    assert (line.speedup, OURS in line.failures) == ((None, True) if fault else (1.0, False)), line


def test_a_report_has_the_means_and_every_loss(tmp_path: Path) -> None:
    lines = [
        Line("one", "loses", 1, {DEFAULT: 1, OURS: 2}),
        Line("one", "wins", 1, {DEFAULT: 9, "cuDNN": 8, OURS: 1}, eager_us={DEFAULT: 20, OURS: 25}),
        Line("two", "flex", 1, {DEFAULT: 6, FLEX: 1, OURS: 2}),
        Line("two", "fails", 1, {DEFAULT: 6}, failures={OURS: WRONG}),
    ]
    Results("no GPU", "no command", lines).save(saved := tmp_path / "results.json")
    done = compare("--report", saved, "--svg", tmp_path / "plot.svg")
    assert done.returncode == 1
    assert [row for row in done.stdout.splitlines() if row.startswith("| ") and "`" in row] == [
        "| one | 2 | 2.00 | 8.00 | 0.50 (`loses`) |",
        "| two | 1 | 3.00 | 3.00 | 3.00 (`flex`) |",
        f"| `two/fails` | {WRONG} |",
        "| `one/wins` | default, called eagerly | 20.0 | 25.0 | 0.800 |",
        "| `one/loses` | default | 1.0 | 2.0 | 0.500 |",
        "| `two/flex` | FlexAttention | 1.0 | 2.0 | 0.500 |",
    ], done.stderr
    assert "one  2.00×" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--report", __file__], "give a file that --json wrote"),
        (["--only", "("], "not a regular expression"),
        (["--rounds", "0"], "give 1 or more"),
        (["--json", "/"], "cannot write /"),
    ],
)
def test_bad_arguments(arguments: list[str], words: str) -> None:
    done = compare(*arguments)
    assert done.returncode == 2
    assert words in done.stderr


# One of those that differ only in their length.
@pytest.mark.parametrize("case", {repr(make): name for name, (make, _) in features.CASES.items()}.values())
def test_a_feature_is_timed_beside_its_like(case: str) -> None:
    make, _ = features.CASES[case]
    measure, *others = (call() for call in make(DEVICE, 50).values())
    for results in others:
        errors = [(a - b).float().norm() / b.float().norm() for a, b in zip(results, measure, strict=True)]
        # Only the static cache's contenders see different keys.
        assert (max(errors) < 0.1) != case.startswith("static-cache")


@pytest.mark.parametrize("case", caches.CASES)
def test_a_loose_bound_is_timed_on_the_same_keys(case: str) -> None:
    make, _ = caches.CASES[case]
    (even,), (loose,), (uneven,) = (call() for call in make(DEVICE, 2).values())
    torch.testing.assert_close(loose, even, atol=2e-3, rtol=0)
    assert not torch.allclose(uneven, even, atol=2e-2)


@pytest.mark.parametrize("make", functions.SHAPES)
def test_both_sides_get_the_same_functions(
    make: Callable[..., functions.Variant], monkeypatch: pytest.MonkeyPatch
) -> None:
    def plain(*arguments: object, **_: object) -> torch.Tensor:
        return flex.plain(torch.float32, *arguments)[0]

    monkeypatch.setattr(peers, "pytorch_flex", lambda: plain)
    contenders = functions.contenders(make, (2, 2, 0, 16), DEVICE, 256, trains=make is functions.alibi)
    results = {who: call() for who, call in contenders.items()}
    assert (list(results), contest.outliers(results)) == ([OURS, FLEX], [])


@pytest.mark.parametrize(
    ("make", "query", "keys"),
    [
        (functions.softcap_in_window, 100, range(37, 101)),
        (functions.prefix, 2, range(6)),
        (functions.neighbourhoods, 0, [16 * row + column for row in range(13) for column in range(13)]),
        (functions.every_fourth_key, 100, range(68, 133, 4)),
        (functions.block_diffusion, 40, [*range(32, 64), *range(128, 160)]),
        (functions.block_diffusion, 168, range(128, 192)),
    ],
)
def test_the_keys_of_a_mask_function(
    make: Callable[..., functions.Variant], query: int, keys: list[int]
) -> None:
    seen = make((2, 2, 256, 16), "cpu").mask_mod(0, 0, torch.tensor(query), torch.arange(256))
    assert seen.nonzero().flatten().tolist() == list(keys)


@needs_gpu
def test_functions_race_compiled_flex_attention() -> None:
    contenders = functions.contenders(functions.alibi, (2, 2, 0, 64), DEVICE, 256, trains=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        text, has_failed = cases.measure(contenders, are_rivals=True)
    assert not has_failed, text
    assert "not timed" not in text


@needs_gpu
def test_a_whole_run(tmp_path: Path) -> None:
    done = compare("--only", "small/window", "--rounds", "2", "--json", saved := tmp_path / "results.json")
    assert done.returncode == 0, done.stdout + done.stderr
    for line in json.loads(saved.read_text())["lines"]:
        assert {OURS, DEFAULT} <= line["device_us"].keys() & line["eager_us"].keys()
    assert "| small | 2 |" in done.stdout
