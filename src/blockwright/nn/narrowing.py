"""Dense layers that have lost heads or neurons, in a model that was built with all of them."""

from collections.abc import Mapping

from torch import Tensor, nn

from blockwright.nn.dense import dense_linear

_SIZES, _FULL_WEIGHTS = "_blockwright_sizes", "_blockwright_full_weights"


class ConstantOutput(nn.Module):
    """What is left of a linear layer that has lost all its inputs. Export drops what feeds it."""

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.bias = nn.Parameter(bias.detach(), bias.requires_grad)

    def forward(self, x: Tensor) -> Tensor:
        return self.bias.expand(*x.shape[:-1], -1)


def narrow_linear(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> nn.Module:
    """The layer with these numbers, to take the place of `layer`. It may have no inputs."""
    outputs, inputs = weight.shape
    narrowed: nn.Module
    if inputs:
        narrowed = dense_linear(weight.contiguous(), bias)
    else:
        narrowed = ConstantOutput(weight.new_zeros(outputs) if bias is None else bias)
    set_sizes(narrowed, {"in_features": inputs, "out_features": outputs})
    before = vars(layer)["in_features"] * vars(layer)["out_features"]
    vars(narrowed)[_FULL_WEIGHTS] = full_weights(layer) or before
    is_trained = any(parameter.requires_grad for parameter in layer.parameters())
    return narrowed.requires_grad_(is_trained).train(layer.training)


def set_sizes(module: nn.Module, sizes: Mapping[str, int]) -> None:
    """Change attributes such as a number of heads, so that `save` stores them."""
    vars(module).update(sizes)
    vars(module)[_SIZES] = changed_sizes(module) | dict(sizes)


def changed_sizes(module: nn.Module) -> dict[str, int]:
    return dict(vars(module).get(_SIZES, {}))


def full_weights(layer: nn.Module) -> int | None:
    """How many weights a narrowed layer began with."""
    return vars(layer).get(_FULL_WEIGHTS)


def inherit_sizes(old: nn.Module, new: nn.Module) -> None:
    """For a layer that takes the place of a narrowed one, as a sparse one does."""
    for key in vars(old).keys() & {_SIZES, _FULL_WEIGHTS}:
        vars(new).setdefault(key, vars(old)[key])
