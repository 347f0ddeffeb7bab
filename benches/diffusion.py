"""The blocks of a diffusion transformer in plain PyTorch. They attend as `diffusers` does by default."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# With a gain of 1, random heads would spread so evenly that a wrong result would hardly show.
QUERY_GAIN = 3.0


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.query_norm, self.key_norm = (nn.RMSNorm(width // heads, eps=1e-6) for _ in range(2))
        nn.init.constant_(self.query_norm.weight, QUERY_GAIN)

    def forward(self, tokens: Tensor, context: Tensor, turns: Tensor | None = None) -> Tensor:
        projected = (self.query(tokens), self.key(context), self.value(context))
        q, k, v = (it.unflatten(-1, (self.heads, -1)) for it in projected)
        q, k = self.query_norm(q), self.key_norm(k)
        if turns is not None:
            q, k = _rotated(q, turns), _rotated(k, turns)
        mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        out: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out


class Block(nn.Module):
    """Self-attention and a feed-forward layer, which the timestep modulates, and perhaps cross-attention."""

    def __init__(self, width: int, heads: int, inner_width: int, reads_text: bool) -> None:
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.attention = Attention(width, heads)
        self.cross_attention = Attention(width, heads) if reads_text else None
        self.feed_forward = nn.Sequential(
            nn.Linear(width, inner_width), nn.GELU("tanh"), nn.Linear(inner_width, width)
        )

    def forward(self, tokens: Tensor, timestep: Tensor, text: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate, later_shift, later_scale, later_gate = self.modulation(timestep).chunk(6, -1)
        normed = self.norm(tokens) * (1 + scale) + shift
        tokens = tokens + (1 + gate) * self.attention(normed, normed, turns)
        if self.cross_attention is not None:
            tokens = tokens + self.cross_attention(self.norm(tokens), text)
        normed = self.norm(tokens) * (1 + later_scale) + later_shift
        out: Tensor = tokens + (1 + later_gate) * self.feed_forward(normed)
        return out


def rotary_turns(tokens: int, head_dim: int) -> Tensor:
    """Complex, for each token and each pair of a head's dims."""
    angles = torch.arange(tokens).view(-1, 1, 1) * 1e4 ** (torch.arange(0, head_dim, 2) / -head_dim)
    return torch.complex(angles.cos(), angles.sin())


def _rotated(heads: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(heads.dtype)
