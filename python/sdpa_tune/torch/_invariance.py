"""`invariant`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch._internals import outside_graph
from sdpa_tune.torch._options import Options, with_invariance

is_on = os.environ.get("SDPA_TUNE_INVARIANT", "").strip().lower() not in ("", "0", "false", "no", "off")
# Blocks in different threads may end in any order. The environment counts as one that never does.
_blocks = int(is_on)
_lock = threading.Lock()
# Whether some compiled graph may hold a call that was left to PyTorch.
has_compiled_hand_over = False
_CACHE_TAG = "+invariant"
if is_on:
    torch.compiler.config.cache_key_tag += _CACHE_TAG


def applied(options: Options) -> Options:
    """A compiled graph that is not invariant by itself becomes so if it runs under `invariant`."""
    return with_invariance(options) if is_on else options


def refuse(reason: str) -> NoReturn:
    raise UnsupportedError(
        f"this call cannot be invariant, as {reason}; change the call, or make it outside invariant() and "
        "without SDPA_TUNE_INVARIANT"
    )


@contextmanager
def invariant() -> Iterator[None]:
    """Gives each token's attention the same bits in training, prefill and decoding, in any batch.

    A row's output and log-sum-exp then depend only on its query, the keys and values that it sees with their
    positions, the options of the scores, the GPU's architecture and this release. Backward repeats its bits.
    It holds for all threads, and `SDPA_TUNE_INVARIANT=1` turns it on for a whole process.

    It covers float16 and bfloat16 calls of this package, and under `patch` PyTorch's. One with a mask tensor,
    dropout, a function, float8 keys or latent attention raises `UnsupportedError`, and so does any that would
    go to PyTorch. Capture CUDA graphs and call `backward` inside it too.
    """
    _count_block(1)
    try:
        yield
    finally:
        _count_block(-1)


@outside_graph
def _count_block(change: int) -> None:
    global _blocks, is_on, has_compiled_hand_over
    with _lock:
        _blocks += change
        is_on = _blocks > 0
        # Compiled code would not ask again, whether it is in memory or on disk.
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "") + _CACHE_TAG * is_on
        if is_on and has_compiled_hand_over:
            has_compiled_hand_over = False
            torch.compiler.reset()
