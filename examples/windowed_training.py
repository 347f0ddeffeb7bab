"""Trains a small model whose tokens each see the last 8, to repeat the token from 3 places back."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdpa_tune.torch import scaled_dot_product_attention

VOCABULARY, LENGTH, HEADS, HEAD_DIM, WINDOW, LAG = 16, 64, 8, 16, 8, 3
WIDTH = HEADS * HEAD_DIM


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        # 0 inside the band and -inf outside. The kernels skip the tiles that it hides.
        self.band = nn.Buffer(torch.ones(LENGTH, LENGTH).tril().triu(1 - WINDOW).log())

    def forward(self, tokens: Tensor) -> Tensor:
        fused = self.qkv(self.tokens(tokens) + self.places)
        q, k, v = fused.unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        out = scaled_dot_product_attention(q, k, v, self.band, dropout_p=0.1 if self.training else 0.0)
        # The output lies in memory as the query does, so this is a view.
        logits: Tensor = self.head(out.transpose(1, 2).view(-1, LENGTH, WIDTH))
        return logits


def main(device: str = "cuda", batch: int = 256, steps: int = 100) -> list[float]:
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    losses = []
    for step in range(steps):
        tokens = torch.randint(VOCABULARY, (batch, LENGTH), device=device)
        with torch.autocast(device, torch.bfloat16):
            loss = F.cross_entropy(model(tokens)[:, LAG:].flatten(0, 1), tokens[:, :-LAG].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 20 == 0 or step == steps - 1:
            print(f"step {step:3}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
