"""`python -m sdpa_tune` and the `sdpa-tune` command."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

import sdpa_tune
from support import DEVICE

PACKAGE = [sys.executable, "-m", "sdpa_tune"]
# An ordinary program, but for the simulator.
PROGRAM = f"""
import os, sys, torch, neighbour
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
assert not torch.cuda.is_initialized()
if {DEVICE == "cpu"}:
    sys.path.append({str(Path(__file__).parent)!r})
    import simulator
    simulator.install()

def work(length):
    q = torch.ones(2, 3, length, 16, device={DEVICE!r})
    F.scaled_dot_product_attention(q, q, q)
    with sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(q, q, q)

if __name__ == "__main__":
"""


def program(folder: Path, body: str) -> Path:
    (folder / "neighbour.py").touch()
    (path := folder / "train.py").write_text(f"{PROGRAM}    {body}\n")
    return path


def run(*command: object, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    # The package may have been found by a relative path.
    paths = os.pathsep.join([str(Path(sdpa_tune.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths.strip(os.pathsep), "SDPA_TUNE_STRICT": "0"}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment)


def recorded_lengths(path: Path) -> list[int]:
    return sorted(problem["len_q"] for problem in tomllib.loads(path.read_text())["problem"])


def test_run_passes_on_the_arguments_and_the_exit_status(tmp_path: Path) -> None:
    script = program(tmp_path, "work(9); print(sys.argv); sys.exit(3)")
    done = run(*PACKAGE, "run", script, "--always", "--", "-m")
    assert (done.returncode, done.stdout) == (3, f"{[str(script), '--always', '--', '-m']}\n"), done.stderr
    assert "served: 1; handed over to PyTorch: 1\n  1: the program narrowed" in done.stderr
    assert "Warning" not in done.stderr


def test_a_script_finds_itself_as_under_python(tmp_path: Path) -> None:
    report = "lambda: print(__file__, sys.argv, sys.path[0], sys.modules['__main__'].work is work)"
    script = program(tmp_path, f"import atexit; atexit.register({report})")
    done = run(*PACKAGE, "run", script.name, cwd=tmp_path)
    assert done.stdout == f"{script} {[script.name]} {tmp_path} True\n", done.stderr


def test_run_follows_a_module_into_the_workers_that_it_spawns(tmp_path: Path) -> None:
    worker = "torch.multiprocessing.get_context('spawn').Process(target=work, args=[11])"
    program(tmp_path, f"os.chdir('/'); worker = {worker}; worker.start(); worker.join()")
    done = run(*PACKAGE, "run", "--always", "--record", "shapes.toml", "-m", "train", cwd=tmp_path)
    assert "served: 2; handed over to PyTorch: 0" in done.stderr, done.stderr
    assert recorded_lengths(tmp_path / "shapes.toml") == [11]


def test_the_workers_of_torchrun_share_a_suite(tmp_path: Path) -> None:
    script, suite = program(tmp_path, "work(9); work(10 + int(os.environ['RANK']))"), tmp_path / "shapes.toml"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = run(*torchrun, "--nproc-per-node=2", "-m", "sdpa_tune", "run", "--record", suite, script)
    assert all(f"[rank {rank}] sdpa-tune: attention calls served: 2" in done.stderr for rank in (0, 1)), (
        done.stderr
    )
    assert recorded_lengths(suite) == [9, 10, 11]


def test_a_missing_script_is_a_usage_error(tmp_path: Path) -> None:
    done = run(*PACKAGE, "run", tmp_path / "none.py")
    assert done.returncode == 2
    assert "there is no script" in done.stderr


def test_the_command_is_the_rust_one() -> None:
    assert json.loads(run(*PACKAGE, "explain", "--gpu", "sm_90", "--json").stdout)
    assert run(*PACKAGE, "explain", "--dtype", "int4").returncode == 2
    assert "sdpa-tune run --help" in run(*PACKAGE, "--help").stdout


def test_a_stub_driver_fails_tuning_and_is_an_obstacle(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    (tmp_path / "stub.c").write_text("int cuDriverGetVersion(int* version) { return 34; }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so", "stub.c"], cwd=tmp_path, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    complaint = f"{tmp_path / 'libcuda.so'} is a toolkit's stub"
    tuned = run(*PACKAGE, "--gpu", "sm_90", "--len-q", "16", "--head-dim", "16", cwd=tmp_path)
    assert (tuned.returncode, complaint in tuned.stderr) == (1, True), tuned.stderr
    asked = run(sys.executable, "-c", "from sdpa_tune import _native; print(_native.device_obstacle(0))")
    assert complaint in asked.stdout, asked.stderr


def test_the_wheel_installs_the_command() -> None:
    command = shutil.which("sdpa-tune", path=Path(sys.executable).parent)
    if "site-packages" not in sdpa_tune.__file__:
        pytest.skip("needs the wheel installed")
    assert run(command, "--version").stdout == f"sdpa-tune {sdpa_tune.__version__}\n"


def test_ctrl_c_stops_the_command() -> None:
    # Its output overflows the pipe, so it waits inside Rust for as long as nobody reads.
    with subprocess.Popen(
        [*PACKAGE, "emit", "--gpu", "sm_90"],
        stdout=subprocess.PIPE,
        pipesize=4096,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=10) == -signal.SIGINT
