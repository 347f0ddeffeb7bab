import gc
import os
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pytest
import tomllib
import torch

pytest.register_assert_rewrite("support")

import simulator  # noqa: E402
from sdpa_tune._native import Runs  # noqa: E402
from sdpa_tune.torch import _calls, _devices, stats  # noqa: E402

# The tensors on the CPU are small, and the thread pools of several workers would fight for the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

if not torch.cuda.is_available():
    simulator.install()
    # Searching all of PyTorch and transformers for cycles would take a sixth of the time. On a GPU, cycles
    # hold memory that other workers need.
    gc.set_threshold(200_000)

# These compile most of the kernels, which the Rust tests check too.
KERNEL_MODULES = ("test_scores", "test_masks", "test_layout")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A run that is cut short has then covered what only these tests can."""
    items.sort(key=lambda item: item.path.stem in KERNEL_MODULES)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Tells of a failure at once, as a hang or a time limit would lose the summary."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        lines = [line for line in report.longreprtext.splitlines() if re.match(r"E |\S+\.py:\d+", line)]
        print(f"\nFAILED {report.nodeid}", *lines[-16:] or [report.longreprtext], sep="\n", flush=True)


@pytest.fixture(autouse=True)
def isolated(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """The same values in any order of tests, no silent hand-over, and no memory kept from other workers."""
    torch.manual_seed(0)
    stats(reset=True)
    monkeypatch.setenv("SDPA_TUNE_STRICT", "1")
    yield
    if torch.cuda.is_initialized():
        _leave_after_a_fault()
        torch.cuda.empty_cache()


def _leave_after_a_fault() -> None:
    """A kernel's fault would fail every later test of this process. xdist replaces a worker that dies."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as fault:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit(f"the GPU faulted in {os.environ['PYTEST_CURRENT_TEST']}: {fault}", 1)


@pytest.fixture
def lenient(isolated: None, monkeypatch: pytest.MonkeyPatch) -> None:
    """Calls may go to PyTorch."""
    monkeypatch.delenv("SDPA_TUNE_STRICT")


@pytest.fixture
def cpu_unserved(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_devices, "obstacle", simulator.real_obstacle)
    _calls.forget()


@pytest.fixture
def planned(monkeypatch: pytest.MonkeyPatch) -> list[tuple[dict[str, Any], str | None]]:
    """The keys of each call that is planned from here on, and the family that it is held to."""
    seen, plan = [], _devices.plan

    def noting(device: int, runs: Runs, family: str | None) -> object:
        seen.append((tomllib.loads(f"call = {runs}")["call"], family))
        return plan(device, runs, family)

    monkeypatch.setattr(_devices, "plan", noting)
    monkeypatch.setattr(_calls, "_planned", {})
    monkeypatch.setattr(_calls, "_recent", {})
    return seen


@pytest.fixture
def launched(monkeypatch: pytest.MonkeyPatch) -> list[dict[str, int]]:
    """The addresses of each call from here on, by their tensors' names."""
    seen, load = [], _devices.plan

    def noting(device: int, runs: Runs, family: str | None) -> object:
        plan = load(device, runs, family)

        def run(stream: int, addresses: tuple[int, ...], workspace: int) -> None:
            seen.append(dict(zip(runs.operands, addresses, strict=True)))
            plan.run(stream, addresses, workspace)

        return SimpleNamespace(workspace_bytes=plan.workspace_bytes, reads_mask=plan.reads_mask, run=run)

    monkeypatch.setattr(_devices, "plan", noting)
    monkeypatch.setattr(_calls, "_planned", {})
    monkeypatch.setattr(_calls, "_recent", {})
    return seen


@pytest.fixture
def compiler(monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory) -> None:
    """No graph is left from another test, or on disk from other code."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.compiler.reset()
    # Or each process spends half a minute on probing the CPU's vector units and on precompiling headers.
    from torch._inductor import config

    config.cpp.vec_isa_ok = config.cpp_cache_precompile_headers = False
