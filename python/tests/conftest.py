from collections.abc import Iterator

import pytest
import torch

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def isolated() -> Iterator[None]:
    """The same values in any order of tests, and no memory kept from other workers."""
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()
