"""`invariant`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from sdpa_tune._errors import UnsupportedError
from sdpa_tune.torch._options import Options, with_invariance

is_on = os.environ.get("SDPA_TUNE_INVARIANT", "").strip().lower() not in ("", "0", "false", "no", "off")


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
    go to PyTorch.
    """
    global is_on
    before, is_on = is_on, True
    try:
        yield
    finally:
        is_on = before
