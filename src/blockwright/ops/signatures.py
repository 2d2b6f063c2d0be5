"""What each layout remembers of the calls that have passed their checks.

A small product takes less time than checking it would. So a call whose tensors have the shapes,
strides and dtypes of an earlier one runs what that ran, and anything else is checked in full.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

from torch import Tensor

from blockwright.layout import Layout

Prepared = TypeVar("Prepared")

_SIGNATURES_KEPT = 256


def signature(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg()


def find_or_prepare(
    prepare: Callable[..., Prepared],
    state: Hashable,
    layout: Layout,
    first: Tensor,
    second: Tensor,
    gate: Tensor | None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Prepared:
    """`prepare` takes the arguments from `layout` on. `state` is whatever else it depends on."""
    key = None
    try:
        key = (
            prepare,
            activation,
            state,
            signature(first),
            signature(second),
            gate is None or signature(gate),
            bias is None or signature(bias),
        )
        return layout._derived[find_or_prepare][key]  # type: ignore[no-any-return]
    except (KeyError, AttributeError, TypeError, RuntimeError):
        pass  # New, or something that the checks will name.
    prepared = prepare(layout, first, second, gate, bias, activation)
    by_signature = layout._derived.setdefault(find_or_prepare, {})
    if len(by_signature) >= _SIGNATURES_KEPT:
        by_signature.clear()
    by_signature[key] = prepared
    return prepared
