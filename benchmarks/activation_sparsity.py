"""What skipping a language model's small activations would cost in perplexity.

    python benchmarks/activation_sparsity.py MODEL TEXT

Each token drops a share of every layer's inputs but the last layer's: those that are smallest,
singly or in the words of four that the integer kernels read. The share is the most time that it
could save in those layers. The method is that of `blockwright bench llm`, on eight windows.
"""

import sys
from pathlib import Path

import torch
import transformers

WINDOW, WINDOWS = 512, 8


def drop_smallest(x, share, together):
    groups = x.unflatten(-1, (-1, together))
    sizes = groups.square().sum(-1, keepdim=True)
    return (groups * (sizes >= sizes.quantile(share, -2, keepdim=True))).flatten(-2)


@torch.no_grad()
def measure_perplexity(model, windows, share, together):
    hooks = [
        layer.register_forward_pre_hook(lambda _, given: drop_smallest(given[0], share, together))
        for layer in model.base_model.modules()
        if isinstance(layer, torch.nn.Linear)
    ]
    half, loss = WINDOW // 2, torch.nn.functional.cross_entropy
    losses = [loss(model(ids[None]).logits[0, half:-1], ids[half + 1 :]) for ids in windows]
    for hook in hooks:
        hook.remove()
    return torch.stack(losses).mean().exp().item()


def main(name, text):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(Path(text).read_text()).input_ids
    windows = torch.tensor(ids[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW)
    whole = measure_perplexity(model, windows, 0, 1)
    for together in 1, 4:
        for share in 0.1, 0.25, 0.4:
            rise = measure_perplexity(model, windows, share, together) / whole - 1
            print(f"{share:.0%} of the inputs, {together} at a time: {rise:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
