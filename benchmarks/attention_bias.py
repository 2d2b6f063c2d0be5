"""What a learned bias adds to the time of attention's two passes.

python benchmarks/attention_bias.py
"""

import statistics
from collections import defaultdict
from functools import partial

import torch

import blockwright as bw
from blockwright.core.timing import medians
from blockwright.core.units import format_seconds

HEADS, HEAD_SIZE, REACH = 8, 64, 128
CASES = {
    "8 x 512, full": (8, bw.masks.full(512)),
    "2 x 2,048, causal": (2, bw.masks.causal(2048)),
    "1 x 4,096, a window of 512": (1, bw.masks.sliding_window(4096, 512)),
}


def run_both_passes(operands, mask, learned):
    out = bw.attention(*operands, mask, **learned)
    return torch.autograd.grad(out, [*operands, *learned.values()], out)


def main():
    ratios = defaultdict(list)
    for title, (batch, mask) in CASES.items():
        operands = torch.randn(3, batch, HEADS, mask.shape[2], HEAD_SIZE).unbind()
        blocks = bw.attention_scores(*(x[:1] for x in operands[:2]), mask)
        forms = {
            "none": {},
            "table": {"bias": torch.randn(HEADS, 2 * REACH + 1)},
            "blocks": {"bias": blocks},
            "slopes": {"alibi_slopes": torch.logspace(-1, -8, HEADS, 2)},
        }
        for tensor in (*operands, *(one for form in forms.values() for one in form.values())):
            tensor.requires_grad_()
        times = medians({n: partial(run_both_passes, operands, mask, f) for n, f in forms.items()})
        plain = times.pop("none")
        for name, seconds in times.items():
            ratios[name].append(seconds / plain)
        added = ", ".join(f"{name} {found[-1] - 1:+.0%}" for name, found in ratios.items())
        print(f"{title}: {format_seconds(plain)}, {added}", flush=True)
    means = (
        f"{name} {statistics.geometric_mean(found) - 1:+.0%}" for name, found in ratios.items()
    )
    print("On average:", ", ".join(means))


if __name__ == "__main__":
    main()
