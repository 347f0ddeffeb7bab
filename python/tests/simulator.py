"""Has the package run its real kernels on CPU tensors, on the simulated GPU of tests/simulator."""

import ctypes
import os
from pathlib import Path

import torch
from torch._C._dynamo import guards

from sdpa_tune import _native
from sdpa_tune.torch import _devices

# `scripts/pack` puts it beside this file.
HERE = Path(__file__).resolve().parent
LIBRARIES = [folder / "libsimulated_gpu.so" for folder in (HERE, HERE.parents[1] / "target/debug/deps")]

real_obstacle = _devices.obstacle


def install() -> None:
    """Call it before anything has asked the extension for a GPU."""
    library = next(filter(Path.exists, LIBRARIES), None)
    if library is None:
        raise RuntimeError(f"there is no {LIBRARIES[-1]}; run `cargo build -p simulated-gpu`")
    # Its soname is the one that the extension asks for, and not the one that PyTorch does.
    ctypes.CDLL(str(library))
    os.environ["SDPA_TUNE_NVRTC"] = str(library)
    # Rendering the rest of each kind would only take time.
    os.environ.setdefault("SDPA_TUNE_COMPILE_THREADS", "0")
    replacements = {
        "obstacle": lambda device: None if device.type == "cpu" else real_obstacle(device),
        "current_stream": lambda device: 0,
        "access": lambda device: _devices.Access(
            device, lambda: device, lambda device: 0, poisoned, poisoned
        ),
        "_open": lambda device: _native.Runtime(0),
    }
    for name, replacement in replacements.items():
        assert hasattr(_devices, name), name
        setattr(_devices, name, replacement)


def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Results and workspaces start as NaN."""
    tensor: torch.Tensor = guards._empty_strided_cpu(shape, strides, dtype)  # type: ignore[attr-defined]
    storage = tensor.untyped_storage()
    ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
    return tensor
