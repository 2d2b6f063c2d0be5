"""Train a byte-level transformer on a text file, once with sparse attention and once with dense.

    python examples/train_bytes.py FILE

Both start from the same weights and see the same batches. The last tenth of the file is held out.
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


def apply_rotary(x):
    """Rotary positions, for [batch, heads, length, head size]."""
    angles = torch.arange(x.shape[2])[:, None] * torch.logspace(0, -3, HEAD_SIZE // 2)
    pairs = torch.view_as_complex(x.unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3)


class Layer(nn.Module):
    def __init__(self, width, attend):
        super().__init__()
        self.attend = attend
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.out(
            self.attend(apply_rotary(q), apply_rotary(k), v).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


def bits_per_byte(model, text):
    return F.cross_entropy(model(text[None, :-1].long())[0], text[1:].long()) / math.log(2)


def train(attend, text, held_out, args):
    torch.manual_seed(0)
    layers = (Layer(args.width, attend) for _ in range(args.layers))
    model = nn.Sequential(
        nn.Embedding(256, args.width), *layers, nn.LayerNorm(args.width), nn.Linear(args.width, 256)
    )
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    bits_per_byte(model, text[: args.length + 1]).backward()  # compiles the kernels

    began = time.perf_counter()
    for step, start in enumerate(torch.randint(len(text) - args.length, (args.steps,))):
        optimizer.param_groups[0]["lr"] = 6e-3 * min((step + 1) / 20, 1 - step / args.steps)
        optimizer.zero_grad()
        bits_per_byte(model, text[start : start + args.length + 1]).backward()
        optimizer.step()
    tokens_per_second = args.steps * args.length / (time.perf_counter() - began)

    with torch.no_grad():
        pieces = held_out.unfold(0, args.length + 1, args.length)[:64]
        return sum(bits_per_byte(model, piece) for piece in pieces) / len(pieces), tokens_per_second


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--length", type=int, default=4096, help="bytes of context")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--stride", type=int, default=512, help="bytes between summary blocks")
    args = parser.parse_args()
    if min(args.length, args.steps, args.layers, args.width) < 1 or args.width % HEAD_SIZE:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_SIZE}")
    try:
        data = args.file.read_bytes()
        # The Sparse Transformer's fixed pattern, and a window across its segments' edges.
        mask = bw.masks.fixed(args.length, args.stride, summary=min(32, args.stride))
        mask |= bw.masks.sliding_window(args.length, 128)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(data) // 10 <= args.length:
        parser.error(f"{args.file} has {len(data)} bytes; it needs over ten times --length")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    text, held_out = text.tensor_split([len(text) - len(text) // 10])

    print(f"The sparse mask keeps {mask.density:.0%} of all blocks.")
    for name, attend in {
        "sparse": lambda q, k, v: bw.attention(q, k, v, mask),
        "dense": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    }.items():
        bits, speed = train(attend, text, held_out, args)
        print(f"{name:<7}{bits:.3f} bits per byte, {speed:.0f} tokens per second", flush=True)


if __name__ == "__main__":
    main()
