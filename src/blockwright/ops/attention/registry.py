"""Making an operator from its rules, so that `torch.func` can differentiate it too."""

from collections.abc import Callable
from typing import Any

import torch

from blockwright.ops import library, transforms


def operator_from(rules: Any, *, casts: int) -> Callable[..., Any]:
    """Autocast applies to the first `casts` arguments."""
    operator = library.define(rules.name + rules.signature)
    library.register(rules, batches_first_operand=False, casts=casts)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        setup_context = staticmethod(rules.setup_context)
        backward = staticmethod(rules.backward)

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return operator(*arguments)

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            raise NotImplementedError("attention has no forward-mode derivative")

    def call(*arguments: Any) -> Any:
        if not transforms.are_active():
            return operator(*arguments)
        arguments = (*map(library.autocast, arguments[:casts]), *arguments[casts:])
        return Transformable.apply(*arguments)  # type: ignore[no-untyped-call]

    return call
