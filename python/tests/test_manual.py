"""The manual's examples, run as its pages have them. tests/runtime/manual.rs runs the one in Rust."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import torch

import sdpa_tune
import simulator
from sdpa_tune.torch import stats
from support import BF16, DEVICE, assert_near, assert_right, plain

ROOT = Path(__file__).parents[2]
# Where there is no GPU, this goes before the program of a page.
SIMULATE = f"import sys; sys.path.append({str(simulator.HERE)!r}); import simulator; simulator.install()\n"


def blocks(page: str, language: str) -> list[str]:
    found = re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [it.replace('"cuda"', repr(DEVICE)) for it in found]


def run_python(*sources: str, names: dict[str, Any] | None = None) -> dict[str, Any]:
    names = {} if names is None else names
    for source in sources:
        exec(source, names)
    return names


def run_shell(script: str, folder: Path) -> subprocess.CompletedProcess[str]:
    """In a folder that has the first page's `train.py`, and its own database."""
    (folder / "train.py").write_text(SIMULATE * (DEVICE == "cpu") + blocks("docs/speed-up.md", "python")[0])
    (folder / "tuning.toml").touch()
    python = shlex.quote(sys.executable)
    commands = f'python() {{ {python} "$@"; }}; sdpa-tune() {{ python -m sdpa_tune "$@"; }}\n'
    # The package may have been found by a relative path.
    paths = os.pathsep.join([str(Path(sdpa_tune.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths.strip(os.pathsep), "SDPA_TUNE_DB": "tuning.toml"}
    command = ["bash", "-ec", commands + script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def losses(printed: str) -> list[float]:
    return [float(it) for it in re.findall(r"^loss (\S+)$", printed, re.MULTILINE)]


def heads_first(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [it.transpose(0, 1) for it in tensors]


def assert_right_on_pages(out, q, k_cache, v_cache, pages, length, **options) -> None:
    """For one sequence."""
    k, v = (it[pages.long()].flatten(0, 1)[:length] for it in (k_cache, v_cache))
    assert_right(*heads_first(out, q, k, v), enable_gqa=True, **options)


def test_the_readme() -> None:
    names = run_python(*blocks("README.md", "python"))
    assert_right(*(names[it] for it in ("out", "q", "k", "v")), is_causal=True)


def test_speeding_up_a_program(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    page = "docs/speed-up.md"
    done = run_shell(blocks(page, "sh")[0], tmp_path)
    assert blocks(page, "text")[0] in done.stderr
    # In this process PyTorch trains the same program, and only the patched call after it is ours.
    names = run_python(*blocks(page, "python"))
    expected = losses(capsys.readouterr().out)
    assert expected[-1] < expected[0] - 0.02
    assert losses(done.stdout) == pytest.approx(expected, abs=0.005)
    assert stats().served == 1
    assert_right(*(names[it] for it in ("out", "q", "k", "v")), is_causal=True)


def test_replacing_flash_attn() -> None:
    names = run_python(*blocks("docs/flash-attn.md", "python"))
    sequences = (names[it].split(names["cu_seqlens"].diff().tolist()) for it in ("out", "q", "k", "v"))
    for tensors in zip(*sequences, strict=True):
        assert_right(*heads_first(*tensors), is_causal=True)
    # Each query's weights sum to 1, and so it adds 1 to the gradients of the values.
    assert torch.allclose(names["v"].grad.float().mean(0), torch.ones((), device=DEVICE), atol=0.01)


def test_serving() -> None:
    first, *others = blocks("docs/serving.md", "python")
    names = run_python(first)
    cache, table, offsets = (names["k_cache"], names["v_cache"]), names["page_table"], names["offsets"]

    def check_mixed_batch(out: torch.Tensor) -> None:
        for sequence, length in enumerate(names["lengths"]):
            rows = slice(*offsets[sequence : sequence + 2])
            causal = {"is_causal": True, "causal_corner": "bottom_right"}
            assert_right_on_pages(out[rows], names["q"][rows], *cache, table[sequence], length, **causal)

    check_mixed_batch(names["out"])
    run_python(*others, names=names)
    check_mixed_batch(names["scheduled"])
    for sequence, length in enumerate(names["lengths"].tolist()):
        pages = table[sequence]
        assert torch.equal(cache[0][pages].flatten(0, 1)[length - 1], names["new_k"][sequence, 0])
        for name in ("decoded", "merged"):
            assert_right_on_pages(names[name][sequence], names["step"][sequence], *cache, pages, length)
        latent = (names["q_mla"][sequence], names["kv"], names["latent"])
        for name in ("joined", "apart"):
            assert_right_on_pages(names[name][sequence], *latent, pages, length)


def test_tuning_and_deploying(tmp_path: Path) -> None:
    if DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the page tunes for sm_90")
    done = run_shell(blocks("docs/deploy.md", "sh")[0], tmp_path)
    assert done.stderr.count(blocks("docs/speed-up.md", "text")[0]) == 2
    assert "fell back" not in done.stderr
    recorded, deployed = losses(done.stdout)[:3], losses(done.stdout)[3:]
    assert deployed == pytest.approx(recorded, abs=0.005)


def test_writing_your_own_attention(tmp_path: Path) -> None:
    page = "docs/functions.md"
    names = run_python(*blocks(page, "python"))
    assert stats().served == 1
    bias, positions = names["bias"], torch.arange(200, device=DEVICE)
    places = (0, torch.arange(2, device=DEVICE)[:, None, None], positions[:, None], positions)
    mask = names["relative"](0.0, *places).masked_fill(~names["nearby"](*places), -torch.inf)
    inputs = (names["q"], names["k"], names["v"], mask)
    outs = [plain(dtype, *inputs) for dtype in (torch.float64, BF16)]
    assert_near(names["out"], *outs)
    exact, rounded = (torch.autograd.grad(it.sum(), bias, retain_graph=True)[0] for it in outs)
    assert_near(bias.grad, exact, rounded, exact.abs().max().item())
    assert "__global__" in run_shell(blocks(page, "sh")[0], tmp_path).stdout


def test_links_between_pages_lead_somewhere() -> None:
    pages = {it: it.read_text() for it in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
    broken = []
    for page, text in pages.items():
        for name, anchor in re.findall(r"\]\(([\w./-]+\.md)?(?:#([\w-]+))?\)", text):
            target = pages.get(Path(os.path.normpath(page.parent / name)) if name else page)
            headings = re.findall(r"^#+ (.*)", target or "", re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}
            if target is None or anchor not in {"", *anchors}:
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken
