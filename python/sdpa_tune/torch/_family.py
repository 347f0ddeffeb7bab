"""`kernel_family`."""

from collections.abc import Iterator
from contextlib import contextmanager

forced: str | None = None


@contextmanager
def kernel_family(name: str | None) -> Iterator[None]:
    """Forces the kernels of one family: `"hopper"`, `"portable"`, `"decode"` or `"latent"`.

    `None` lifts that. Like `torch.nn.attention.sdpa_kernel`, it holds for all threads. A call that the
    family cannot serve raises `UnsupportedError` with the reason. That call's backward pass, whenever it
    runs, takes the family's counterpart if that serves the gradient's layout.
    """
    global forced
    before, forced = forced, name
    try:
        yield
    finally:
        forced = before
