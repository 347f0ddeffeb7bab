"""Trains a small model on documents of any lengths, packed end to end, to repeat each one's first token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdpa_tune.flash_attn import flash_attn_varlen_qkvpacked_func

VOCABULARY, MAX_LENGTH, HEADS, HEAD_DIM = 8, 12, 2, 16
WIDTH = HEADS * HEAD_DIM


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(MAX_LENGTH, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, places: Tensor, offsets: Tensor) -> Tensor:
        qkv = self.qkv(self.tokens(tokens) + self.places(places)).unflatten(-1, (3, HEADS, HEAD_DIM))
        # Every document has a first place, and a token sees only that of its own.
        out = flash_attn_varlen_qkvpacked_func(qkv, offsets, MAX_LENGTH, causal=True)
        logits: Tensor = self.head(out.flatten(1))
        return logits


def main(device: str = "cuda", documents: int = 1024, steps: int = 100) -> list[float]:
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    losses = []
    for step in range(steps):
        lengths = torch.randint(1, MAX_LENGTH + 1, (documents,), device=device)
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        firsts = offsets[:-1].repeat_interleave(lengths)
        tokens = torch.randint(VOCABULARY, firsts.shape, device=device)
        places = torch.arange(len(tokens), device=device) - firsts
        loss = F.cross_entropy(model(tokens, places, offsets.int()), tokens[firsts])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 20 == 0 or step == steps - 1:
            print(f"step {step:3}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
