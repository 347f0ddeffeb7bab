"""Multi-head cross-attention in float32 that returns its weights, and its FLOP count under each family."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sdpa_tune
from sdpa_tune.torch import kernel_family, patch


def main(device: str = "cuda") -> dict[str, int]:
    module = nn.MultiheadAttention(embed_dim=512, num_heads=8, device=device).eval()
    queries, memory = torch.randn(20, 32, 512, device=device), torch.randn(10, 32, 512, device=device)
    cropped = nn.Transformer.generate_square_subsequent_mask(20, device=torch.device(device))[:, :10]

    with FlopCounterMode(display=False) as counter:
        expected = module(queries, memory, memory, attn_mask=cropped)
    flops = {"PyTorch": counter.get_total_flops()}
    print(f"PyTorch   {flops['PyTorch']:,} FLOPs")

    for family in ("portable", "decode", "hopper"):
        try:
            with patch(), kernel_family(family), FlopCounterMode(display=False) as counter:
                out, weights = module(queries, memory, memory, attn_mask=cropped)
        except sdpa_tune.UnsupportedError as refusal:
            print(f"{family:9} {refusal}")
            continue
        torch.testing.assert_close((out, weights), expected, atol=1e-4, rtol=1e-3)
        flops[family] = counter.get_total_flops()
        print(f"{family:9} {flops[family]:,} FLOPs, weights of shape {tuple(weights.shape)}")
    return flops


if __name__ == "__main__":
    main()
