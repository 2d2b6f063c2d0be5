"""A layer of experts beside transformers' forms of it, and against the machine's limits.

    python benchmarks/mixture_of_experts.py [--experts 64] [--top-k 8] [--tokens 512]

All take the same gated experts and the same choices. An exported token chooses other experts each
time, so that their weights come from memory.
"""

import argparse
import itertools
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import blockwright as bw
from blockwright.core.timing import medians
from blockwright.core.units import format_seconds
from blockwright.cpu.probes.peaks import PeakProbe, ReadProbe
from blockwright.jit.target import cpu_model
from blockwright.ops import machine

# Its "batched_mm" copies an expert's weights for each choice: 26 GB here.
FORMS = "eager", "grouped_mm"
STORAGES = {"float32": {}, "int8": {"activations": "int8"}}


def make_contenders(ours):
    sizes = {"hidden_size": ours.up.in_features, "intermediate_size": ours.down.in_features}
    weights = [torch.nn.Parameter(one.to_weight()[0].contiguous()) for one in (ours.up, ours.down)]
    contenders = {"ours": ours}
    for form in (*FORMS, "set_experts"):
        config = MixtralConfig(**sizes, num_local_experts=ours.up.experts)
        config._experts_implementation = form if form in FORMS else None
        contenders[form] = experts = MixtralExperts(config)
        experts.gate_up_proj, experts.down_proj = weights
    bw.set_experts(contenders["set_experts"])
    return contenders


def run_both_passes(experts, x, choices, weights):
    y = experts(x, choices, weights)
    return torch.autograd.grad(y, [x, weights, *experts.parameters()], y)[0]


def compare_in_torch(layer, tokens):
    x = torch.randn(tokens, layer.router.in_features)
    weights, choices = layer.router(x).detach().softmax(-1).topk(layer.top_k)
    inputs = x.requires_grad_(), choices, weights.requires_grad_()
    contenders, peak = make_contenders(layer.experts), PeakProbe(machine.current())
    flops = 2 * choices.numel() * sum(map(torch.numel, layer.experts.parameters()))
    flops /= layer.router.out_features
    passes = {"Forward": torch.no_grad()(lambda f, *given: f(*given)), "Both": run_both_passes}
    for (title, run), products in zip(passes.items(), (1, 3), strict=True):
        calls = {name: partial(run, experts, *inputs) for name, experts in contenders.items()}
        for name in ("ours", "set_experts"):
            torch.testing.assert_close(calls[name](), calls["grouped_mm"]())
        times = medians(calls | {"peak": peak}, rounds=3, pause=0.01)
        best = min(FORMS, key=times.get)
        for name in ("ours", "set_experts"):
            share = products * flops / times[name] / (peak.flops / times["peak"])
            gain = f"{times[best] / times[name]:.2f}x {best}"
            print(
                f"{title}, {name}: {format_seconds(times[name])}, {gain}, {share:.0%} of the peak"
            )


def measure_one_token(layer, name):
    x = torch.randn(256, 1, layer.router.in_features)
    with tempfile.TemporaryDirectory() as folder:
        bw.export(layer, (x[:2, 0],), path := Path(folder, "layer.bwx"), **STORAGES[name])
        program, size, tokens = (
            bw.runtime.load(path),
            path.stat().st_size,
            itertools.cycle(x.numpy()),
        )
        read = ReadProbe(machine.current(), size)
        times = medians({"ours": lambda: program(next(tokens)), "read": read}, rounds=9, pause=0.01)
    rate = size * layer.top_k / layer.router.out_features / times["ours"]
    share = f"{rate / 1e9:.1f} GB/s, {rate / (read.bytes / times['read']):.0%} of the bandwidth"
    print(f"One token in {name}: {format_seconds(times['ours'])}, {share}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"features": 512, "hidden": 1024, "experts": 64, "top-k": 8, "tokens": 512}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    print(f"On {cpu_model()}, with {torch.get_num_threads()} threads.")
    torch.manual_seed(0)
    layer = bw.nn.MixtureOfExperts(args.features, args.hidden, args.experts, top_k=args.top_k)
    compare_in_torch(layer, args.tokens)
    for name in STORAGES:
        measure_one_token(layer, name)


if __name__ == "__main__":
    main()
