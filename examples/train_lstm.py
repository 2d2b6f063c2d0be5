"""Train a small-world LSTM on a text file, and then a dense LSTM with as many parameters.

    python examples/train_lstm.py FILE

Both see the same batches, with their state carried on. The last tenth of the file is held out.
"""

import argparse
import math
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import blockwright as bw

EMBEDDING = 64
BLOCK = 32


class Model(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(256, EMBEDDING), lstm
        self.head = nn.Linear(lstm.hidden_size, 256)

    def forward(self, text, state):
        """The bits per byte of [time, batch] bytes, and the state after them."""
        hidden, state = self.lstm(self.embedding(text[:-1].long()), state)
        loss = F.cross_entropy(self.head(hidden).flatten(0, 1), text[1:].flatten().long())
        return loss / math.log(2), tuple(part.detach() for part in state)


def count_parameters(model):
    return sum(p.numel() for p in model.parameters())


def dense_width(count):
    """The width of the dense model with this many parameters: the root of a quadratic."""
    linear = 4 * EMBEDDING + 8 + 256
    return round((math.sqrt(linear**2 + 16 * (count - 256 * (EMBEDDING + 1))) - linear) / 8)


def split_batches(text, args):
    """Runs of time steps, from as many places in the text as the batch has rows."""
    columns = text[: len(text) // args.batch * args.batch].view(args.batch, -1).T
    return columns.unfold(0, args.length + 1, args.length).mT


def train(model, text, held_out, args):
    optimizer = bw.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    batches, state = split_batches(text, args), None
    model(batches[0], None)[0].backward()  # compiles the kernels

    began = time.perf_counter()
    for step in range(args.steps):
        optimizer.param_groups[0]["lr"] = args.lr * min((step + 1) / 20, 1 - step / args.steps)
        optimizer.zero_grad()
        bits, state = model(batches[step % len(batches)], state)
        bits.backward()
        bw.optim.clipped_step(optimizer, 1.0)
    speed = args.steps * args.batch * args.length / (time.perf_counter() - began)

    losses, state = [], None
    with torch.no_grad():
        for batch in split_batches(held_out, args)[:64]:
            bits, state = model(batch, state)
            losses.append(bits)
    return sum(losses) / len(losses), speed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--width", type=int, default=1024, help=f"a multiple of {BLOCK}")
    parser.add_argument("--links", type=int, default=2, help="of each new node in the layout")
    parser.add_argument("--depth", type=int, default=3, help="sparse layers in each time step")
    parser.add_argument("--length", type=int, default=32, help="time steps in a batch")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--lr", type=float, default=4e-3)
    args = parser.parse_args()
    if min(args.length, args.batch, args.steps, args.lr) <= 0:
        parser.error("--length, --batch, --steps and --lr must be positive")
    torch.manual_seed(0)
    try:
        data = args.file.read_bytes()
        layout = bw.patterns.barabasi_albert((args.width, args.width), BLOCK, args.links, seed=0)
        sparse = Model(bw.nn.SmallWorldLSTM(EMBEDDING, args.width, layout, depth=args.depth))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(data) // 10 < args.batch * (args.length + 1):
        parser.error(f"{args.file} has {len(data)} bytes; it needs over ten batches")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    text, held_out = text.tensor_split([len(text) - len(text) // 10])

    dense = Model(nn.LSTM(EMBEDDING, dense_width(count_parameters(sparse))))
    for name, model in {"sparse": sparse, "dense": dense}.items():
        bits, speed = train(model, text, held_out, args)
        size = f"{model.lstm.hidden_size} units, {count_parameters(model)} parameters"
        print(
            f"{name:<7}{bits:.3f} bits per byte, {speed:.0f} bytes per second, {size}", flush=True
        )


if __name__ == "__main__":
    main()
