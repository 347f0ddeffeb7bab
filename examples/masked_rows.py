"""What a query gets when it sees no key, and how booleans, `-inf` and large fills differ."""

import torch
from torch import Tensor

from sdpa_tune.torch import attention


def main(device: str = "cuda") -> dict[str, tuple[Tensor, ...]]:
    q, k, v = (torch.randn(1, 1, 8, 16, device=device, requires_grad=True) for _ in range(3))
    corner = torch.zeros(8, 8, dtype=torch.bool, device=device)
    corner[:4, :4] = True
    masks = {
        "False": corner,
        "-inf": corner.float().log(),
        # These two are numbers like any other, and hide no row.
        "finfo.min": ~corner * torch.finfo(torch.float32).min,
        "0 beside 1": corner.float(),
    }
    last_rows = {}
    for name, mask in masks.items():
        out, lse, weights = attention(q, k, v, mask, return_lse=True, return_weights="per_head")
        (q_grad,) = torch.autograd.grad(out, q, torch.ones_like(out))
        out, lse, weights, q_grad = last_rows[name] = tuple(
            it[0, 0, -1] for it in (out, lse, weights, q_grad)
        )
        print(
            f"a row of {name:10}: |out| {out.norm():.3f}, |dq| {q_grad.norm():.3f}, "
            f"weights that sum to {weights.sum():.3f}, lse {lse:.3g}"
        )
    return last_rows


if __name__ == "__main__":
    main()
