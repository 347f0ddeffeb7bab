"""`kernel_family`."""

from collections.abc import Iterator
from contextlib import contextmanager

from sdpa_tune.torch._options import Options

forced: str | None = None


def applied(options: Options) -> Options:
    """A compiled graph that names no family takes the one that is forced while it runs."""
    return options if options.family or not forced else options._replace(family=forced)


@contextmanager
def kernel_family(name: str | None) -> Iterator[None]:
    """Forces the kernels of one family: `"hopper"`, `"hopper-fp32"`, `"portable"`, `"decode"` or `"latent"`.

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
