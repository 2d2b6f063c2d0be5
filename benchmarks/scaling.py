"""Two one-thread ranks against one, and from that a model of step time on many.

    python benchmarks/scaling.py [--links 1 10 100] [--latency 50]

The contenders take turns in the same two processes. While one rank works alone, the other sleeps.
"""

import argparse
import math
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import blockwright as bw
from blockwright import distributed
from blockwright.bench import sampling
from blockwright.core.units import format_quantity

WIDTH, HIDDEN, DEPTH, DENSITY, ROWS = 1024, 4096, 4, 0.1, 1024


def network() -> nn.Sequential:
    torch.manual_seed(0)

    def layer(ins: int, outs: int, activation: str | None) -> nn.Module:
        layout = bw.patterns.random((outs, ins), (16, 1), DENSITY, seed=0)
        return bw.nn.Linear(ins, outs, layout, activation=activation)

    pairs = ((layer(WIDTH, HIDDEN, "relu"), layer(HIDDEN, WIDTH, None)) for _ in range(DEPTH))
    return nn.Sequential(*(module for pair in pairs for module in pair))


def split(model: nn.Sequential) -> nn.Module:
    mesh, layers = init_device_mesh("cpu", (2,)), list(model)
    pairs = (
        distributed.split_pair(*layers[n : n + 2], mesh=mesh) for n in range(0, len(layers), 2)
    )
    return nn.Sequential(*(module for pair in pairs for module in pair))


def stepper(model: nn.Module):
    optimizer, x = bw.optim.AdamW(model.parameters(), lr=1e-5), torch.randn(ROWS, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def turn(step, seconds: float) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(3):
        step()
    slowest = torch.tensor((time.perf_counter() - start) / 3)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def print_model(compute: float, arguments: argparse.Namespace) -> None:
    sparse = sum(parameter.nbytes for parameter in network().parameters())
    dense = 4 * DEPTH * (2 * WIDTH * HIDDEN + WIDTH + HIDDEN)
    sizes = (format_quantity(size, "B") for size in (sparse, dense))
    print(
        "\nA model, not a measurement. Gradients are {}, and would be {} if dense.".format(*sizes)
    )
    print("Milliseconds a step, and in brackets with dense gradients:")
    print("| Ranks |", " | ".join(f"{link:g} Gbit/s" for link in arguments.links), "|")
    for ranks in (8, 32, 128, 1024):
        waits = 2 * math.ceil(math.log2(ranks)) * arguments.latency * 1e-6
        cells = (
            "{:.0f} ({:.0f})".format(
                *(
                    1e3 * (compute + waits + 2 * (ranks - 1) / ranks * size * 8 / (link * 1e9))
                    for size in (sparse, dense)
                )
            )
            for link in arguments.links
        )
        print(f"| {ranks:,} |", " | ".join(cells), "|")


def main(rank: int, store: str, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    setups = {
        "one rank": (1, stepper(network()) if rank == 0 else lambda: None),
        "two that send nothing": (2, stepper(network())),
        "DataParallel": (2, stepper(distributed.DataParallel(network()))),
        "ShardedDataParallel": (2, stepper(distributed.ShardedDataParallel(network()))),
        "split_pair": (1, stepper(split(network()))),
    }
    steps = {name: step for name, (_, step) in setups.items()}
    times = sampling.measure(steps, rounds=arguments.rounds, timer=turn)
    if rank == 0:
        for name, (batches, _) in setups.items():
            gain = batches * times["one rank"] / times[name]
            print(f"{name:22} {format_quantity(times[name], 's')} a step, {gain:.2f}x the rate")
        print_model(times["one rank"], arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--links", type=float, nargs="+", default=[1, 10, 100], help="in Gbit/s")
    parser.add_argument("--latency", type=float, default=50, help="of a hop, in microseconds")
    parser.add_argument("--rounds", type=int, default=9)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (f"{folder}/store", parser.parse_args()), 2)
