"""Tiny mixtures of experts from transformers, and a plain form of ours."""

import torch
import torch.nn.functional as F
import transformers

EXPERTS = {
    "MixtralForCausalLM": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen3MoeForCausalLM": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
    },
    "OlmoeForCausalLM": {"num_experts": 8, "num_experts_per_tok": 2},
}
_SIZES = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def make_mixture(name="MixtralForCausalLM", **changes):
    """Its experts run as a loop."""
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**_SIZES | EXPERTS[name] | changes)).eval()
    model.set_experts_implementation("eager")
    return model


def apply_every_expert(layer, x):
    """What a `bw.nn.MixtureOfExperts` with the default activation computes, in float64."""

    def apply(x, weight, bias):
        return F.linear(x, weight.double(), None if bias is None else bias.double())

    def feed_forward(first, second):
        sums = apply(x.double(), *first)
        gate, values = sums.chunk(2, -1) if layer.experts.gated else (sums, 1)
        return apply(F.silu(gate) * values, *second)

    shares = apply(x.double(), layer.router.weight, None).softmax(-1)
    shares = shares * (shares >= shares.topk(layer.top_k).values[..., -1:])
    if layer.normalize and layer.top_k > 1:
        shares = shares / shares.sum(-1, keepdim=True)
    stacks, y = (layer.experts.up.to_weight(), layer.experts.down.to_weight()), 0
    for expert in range(shares.shape[-1]):
        layers = (
            (weight[expert], bias if bias is None else bias[expert]) for weight, bias in stacks
        )
        y = y + shares[..., expert, None] * feed_forward(*layers)
    if layer.shared_up is not None:
        y = y + feed_forward(
            *((one.weight, one.bias) for one in (layer.shared_up, layer.shared_down))
        )
    return y
