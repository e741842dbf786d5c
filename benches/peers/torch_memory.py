"""PyTorch's peak memory on the model of the `memory` benchmark.

With --checkpoint, each block is recomputed in the backward pass.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

LAYERS, WIDTH, HEADS, TOKENS, BATCH, VOCABULARY, STEPS = 24, 128, 4, 128, 8, 256, 3


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.proj = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU("tanh"), down)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(heads.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def print_peak(when: str) -> None:
    kibibytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(f"peak memory {when}: {int(kibibytes) // 1024} MiB")


def train_model(recompute: bool) -> None:
    embed, position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
    blocks = nn.ModuleList(Block() for _ in range(LAYERS))
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    model = nn.ModuleList([embed, position, blocks, head])
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    tokens, labels = torch.randint(VOCABULARY, (2, BATCH, TOKENS))
    for _ in range(STEPS):
        optimizer.zero_grad()
        x = embed(tokens) + position.weight
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        F.cross_entropy(head(x).flatten(0, 1), labels.flatten()).backward()
        optimizer.step()


if __name__ == "__main__":
    print_peak(f"after importing PyTorch {torch.__version__}")
    train_model(recompute="--checkpoint" in sys.argv)
    print_peak("after training")
