"""Tiny random models of transformers' architectures, and padded batches for them."""

import numpy as np
import torch
import transformers

import blockwright as bw

SIZES = {
    "vocab_size": 150,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "max_position_embeddings": 80,
    "initializer_range": 0.2,
}
SPECIAL = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}


def tiny(name, sparsity=0, **options):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**SIZES | SPECIAL | options)).eval()
    return bw.sparsify(model, sparsity) if sparsity else model


def tokens(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {
        "input_ids": torch.randint(4, 150, mask.shape).where(mask > 0, 1),
        "attention_mask": mask,
    }


def alone(inputs):
    for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
        yield {name: tensor[row, :length].numpy() for name, tensor in inputs.items()}


def assert_rows_repeat(program, inputs, *, in_a_call=True):
    """Alone on one thread, in a batch on three, and through `map`: all to the same bits."""
    single, several = (bw.runtime.Program(program._definition, threads) for threads in (1, 3))
    items, together = list(alone(inputs)), several(**inputs)
    for row, (item, mapped) in enumerate(zip(items, several.map(items), strict=True)):
        for name, (wanted,) in single(**{key: x[None] for key, x in item.items()}).items():
            np.testing.assert_array_equal(mapped[name], wanted, strict=True)
            if in_a_call:
                np.testing.assert_array_equal(together[name][row][: len(wanted)], wanted)
