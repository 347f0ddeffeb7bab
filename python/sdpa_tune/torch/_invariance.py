"""`invariant`."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch import _compiled, _environment
from sdpa_tune.torch._internals import outside_graph
from sdpa_tune.torch._options import Options, with_option

is_on = False
# Blocks in different threads may end in any order.
_blocks = 0
_lock = threading.Lock()
# Its graphs are those that hold a call that was left to PyTorch.
setting = _compiled.Setting()


def applied(options: Options) -> Options:
    """A compiled graph that is not invariant by itself becomes so if it runs under `invariant`."""
    return with_option(options, "invariant", True) if is_on else options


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


def _count_block(change: int) -> None:
    # Keeping out of a graph imports the compiler, which would cost an eager program seconds.
    (_count_outside_graph if "torch._dynamo" in sys.modules else _count)(change)


def _count(change: int) -> None:
    global _blocks, is_on
    with _lock:
        _blocks += change
        is_on = _blocks > 0
        setting.change("+invariant" * is_on, outdates_graphs=is_on)


_count_outside_graph = outside_graph(_count)

# It counts as a block that never ends.
if _environment.is_set("SDPA_TUNE_INVARIANT"):
    _count(1)
