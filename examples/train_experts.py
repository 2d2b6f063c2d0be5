"""Train a small mixture of experts on a text file, and then a dense model of equal arithmetic.

    python examples/train_experts.py FILE

The dense model's feed-forward networks are as wide as a token's chosen experts together. Both see
the same batches. The last tenth of the file is held out.
"""

import argparse
import math
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import blockwright as bw

HEAD_SIZE = 32
BALANCING = 0.01


class GatedNetwork(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)

    def forward(self, x):
        gate, values = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * values)


class Layer(nn.Module):
    def __init__(self, width, mask, feed_forward):
        super().__init__()
        attention = bw.nn.Attention(width, width // HEAD_SIZE, mask, alibi=True)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), branch) for branch in (attention, feed_forward)
        )

    def forward(self, x):
        for branch in self.branches:
            x = x + branch(x)
        return x


def make_model(make_feed_forward, args):
    torch.manual_seed(0)
    mask, width = bw.masks.causal(args.length), args.width
    layers = (Layer(width, mask, make_feed_forward()) for _ in range(args.layers))
    return nn.Sequential(
        nn.Embedding(256, width), *layers, nn.LayerNorm(width), nn.Linear(width, 256)
    )


def bits_per_byte(model, rows):
    return F.cross_entropy(model(rows[:, :-1].long()).mT, rows[:, 1:].long()) / math.log(2)


def train(model, windows, args):
    """It returns the bytes per second."""
    mixtures = [one for one in model.modules() if isinstance(one, bw.nn.MixtureOfExperts)]
    optimizer = bw.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    bits_per_byte(model, windows[: args.batch]).backward()  # compiles the kernels

    began, draws = time.perf_counter(), torch.Generator().manual_seed(0)
    for step in range(args.steps):
        optimizer.param_groups[0]["lr"] = args.lr * min((step + 1) / 20, 1 - step / args.steps)
        optimizer.zero_grad()
        rows = windows[torch.randint(len(windows), (args.batch,), generator=draws)]
        loss = bits_per_byte(model, rows)
        (loss + BALANCING * sum(mixture.balancing_loss() for mixture in mixtures)).backward()
        optimizer.step()
    return args.steps * args.batch * args.length / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="bytes of context")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=6e-3)
    args = parser.parse_args()
    sizes = args.width, args.layers, args.length, args.batch, args.steps, args.lr
    if min(sizes) <= 0 or args.width % HEAD_SIZE:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_SIZE}")
    width, top_k = args.width, args.top_k
    feed_forwards = {
        "mixture": lambda: bw.nn.MixtureOfExperts(width, width, args.experts, top_k=top_k),
        "dense": lambda: GatedNetwork(width, top_k * width),
    }
    try:
        data = args.file.read_bytes()
        models = {name: make_model(make, args) for name, make in feed_forwards.items()}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(data) // 10 <= args.length:
        parser.error(f"{args.file} has {len(data)} bytes; it needs over ten times --length")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    text, held_out = text.tensor_split([len(text) - len(text) // 10])

    for name, model in models.items():
        speed = train(model, text.unfold(0, args.length + 1, 1), args)
        with torch.no_grad():
            bits = bits_per_byte(model, held_out.unfold(0, args.length + 1, args.length)[:512])
        size = f"{sum(p.numel() for p in model.parameters())} parameters"
        print(
            f"{name:<8}{bits:.3f} bits per byte, {speed:.0f} bytes per second, {size}", flush=True
        )


if __name__ == "__main__":
    main()
