"""The training baseline: a plain PyTorch GPT.

When run as a script, it trains with the hyperparameters of nanoGPT's CPU quick start.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocab_size: int, context: int, layers: int, heads: int, width: int):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers if "out" in name or "mlp.3" in name else 1))
            elif "bias" in name:
                nn.init.zeros_(weight)

    def forward(self, rows: Tensor) -> Tensor:
        """Return the mean next-token cross-entropy loss."""
        x = self.blocks(self.tokens(rows[:, :-1]) + self.positions.weight)
        return functional.cross_entropy(functional.linear(x, self.tokens.weight).flatten(0, 1), rows[:, 1:].flatten())


def stepper(model: GPT) -> Callable[[Tensor, float], Tensor]:
    """Return a function that runs one training step, with gradient clipping and fused AdamW.

    On a GPU, the model is compiled and runs in bfloat16.
    """
    gpu = model.tokens.weight.is_cuda
    groups = [
        {"params": [x for x in model.parameters() if x.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    forward = torch.compile(model) if gpu else model

    def step(rows: Tensor, rate: float) -> Tensor:
        for group in optimizer.param_groups:
            group["lr"] = rate
        with torch.autocast("cuda", torch.bfloat16, enabled=gpu):
            loss = forward(rows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "train", "val":
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--json", action="store_true", required=True)
    args = parser.parse_args()
    torch.manual_seed(0)
    head, tail = args.train.read_bytes(), args.val.read_bytes()
    alphabet, ids = torch.tensor(list(head + tail)).unique(return_inverse=True)
    model = GPT(len(alphabet), context=64, layers=4, heads=4, width=128)
    step, windows = stepper(model), ids[: len(head)].unfold(0, 65, 1)
    for done in range(args.steps):
        rate = min(1e-5 * (done + 1), 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * done / args.steps)))
        step(windows[torch.randint(len(windows), (12,))], rate)
    with torch.no_grad():
        batches = ids[len(head) :].unfold(0, 65, 64).split(64)
        loss = sum(model(rows).item() * len(rows) for rows in batches) / sum(map(len, batches))
    print(json.dumps({"bits_per_byte": loss / math.log(2)}))


if __name__ == "__main__":
    main()
