"""What the kernel benchmarks share to check a result, and to time a backward pass."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

MAX_ELEMENTS = 2**28
"""In any one tensor of a CPU benchmark."""


def check_case(case: str, cases: Collection[str]) -> None:
    if case not in cases:
        raise ValueError(f"a case must be one of {', '.join(cases)}, got {case!r}")


def rows_to_check(rows: int) -> Tensor:
    """The indices of a few rows, since a float64 reference for all of them would be slow."""
    return torch.linspace(0, rows - 1, 16).long()


def max_relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of the largest expected value."""
    return float((actual - expected).abs().max() / expected.abs().max())


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())


def with_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], output_grad: Tensor
) -> Callable[[], Sequence[Tensor]]:
    """A call that runs `function` forward and backward, and returns the inputs' gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, output_grad)
