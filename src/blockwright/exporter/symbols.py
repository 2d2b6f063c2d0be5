"""PyTorch's symbolic sizes, and what it assumed of them, in a program's terms."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from blockwright.program import sizes
from blockwright.program.definition import LARGEST_SIZE, Condition
from blockwright.program.sizes import Size


class UnsupportedError(Exception):
    """Says what it is about an operator's use that cannot be translated."""


def _given_name(entry: Any, axis: int) -> str | None:
    dims = entry if isinstance(entry, Mapping) else dict(enumerate(entry or ()))
    dim = dims.get(axis)
    name = getattr(getattr(dim, "root", dim), "__name__", "")
    return name if name.isidentifier() and name.isascii() else None


class Symbols:
    def __init__(self, inputs: Sequence[torch.Tensor], axes: Sequence[Any]) -> None:
        """`inputs` are the tracer's fake tensors."""
        self._names: dict[sympy.Symbol, str] = {}
        self._environment: Any = None
        for tensor, entry in zip(inputs, axes, strict=True):
            for axis, size in enumerate(tensor.shape):
                if not isinstance(size, torch.SymInt):
                    continue
                self._environment = size.node.shape_env
                for symbol in size.node.expr.free_symbols - self._names.keys():
                    usual = "batch" if axis == 0 else "length" if axis == 1 else f"size{axis}"
                    name = stem = _given_name(entry, axis) or usual
                    while name in self._names.values():
                        name = f"{stem}_{len(self._names) + name.count('_')}"
                    self._names[symbol] = name

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        found = {}
        for symbol, name in self._names.items():
            bounds = self._environment.var_to_range[symbol]
            low, high = int(max(bounds.lower, 1)), int(min(bounds.upper, LARGEST_SIZE))
            found[name] = 1 if low == 2 else low, high
        return found

    def is_known(self, number: Any) -> bool:
        """Whether it follows from the inputs' shapes."""
        return (
            not isinstance(number, torch.SymInt)
            or number.node.expr.free_symbols <= self._names.keys()
        )

    def size(self, number: Any) -> Size:
        return self._size(number.node.expr) if isinstance(number, torch.SymInt) else int(number)

    def _size(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            if expression not in self._names:
                raise UnsupportedError("a size depends on the data")
            return sizes.size_named(self._names[expression])
        kind = type(expression).__name__
        if (
            kind in ("CeilToInt", "FloorToInt", "TruncToInt")
            and type(expression.args[0]).__name__ == "IntTrueDiv"
        ):
            a, b = map(self._size, expression.args[0].args)
            return -(-a // b) if kind == "CeilToInt" else a // b
        parts = [self._size(own) for own in expression.args]
        if kind in ("Add", "Identity"):
            return sum(parts)
        if kind == "Mul":
            return sizes.product(parts)
        if kind in ("Pow", "PowByNatural") and isinstance(parts[1], int) and 0 <= parts[1] <= 8:
            return sizes.product([parts[0]] * parts[1])
        if kind in ("Min", "Max"):
            return functools.reduce(functools.partial(sizes.call, kind.lower()), parts)
        if kind in ("FloorDiv", "CleanDiv"):
            return parts[0] // parts[1]
        if kind in ("Mod", "PythonMod"):
            return parts[0] - parts[0] // parts[1] * parts[1]
        raise UnsupportedError(f"the size {expression} is not plain arithmetic")

    def _margin(self, claim: Any) -> Size:
        """A size that is not negative just when the claim holds."""
        if isinstance(claim, sympy.Not):
            return -1 - self._margin(claim.args[0])
        if isinstance(claim, sympy.And | sympy.Or):
            pick = functools.partial(sizes.call, "min" if isinstance(claim, sympy.And) else "max")
            return functools.reduce(pick, map(self._margin, claim.args))
        if not claim.is_Relational:
            raise UnsupportedError(f"the condition {claim} is not a comparison")
        excess = self._size(claim.lhs) - self._size(claim.rhs)
        if claim.rel_op in ("==", "!="):
            distance = sizes.call("max", excess, -excess)
            return -distance if claim.rel_op == "==" else distance - 1
        return (excess if claim.rel_op[0] == ">" else -excess) - (len(claim.rel_op) == 1)

    def conditions(self) -> tuple[Condition, ...]:
        """The branches that the model took on its sizes, beyond their ranges."""
        environment, found = self._environment, {}
        if environment is None:
            return ()
        asserted = (own for group in environment.deferred_runtime_asserts.values() for own in group)
        ranges = {symbol: environment.var_to_range[symbol] for symbol in self._names}
        for guard in (*environment.guards, *asserted):
            for claim in sympy.And.make_args(environment.replace(guard.expr)):
                if not claim.free_symbols or not claim.free_symbols <= self._names.keys():
                    continue
                if _follows_from(claim, ranges):
                    continue
                named = claim.xreplace(
                    {own: sympy.Symbol(name) for own, name in self._names.items()}
                )
                words = (
                    f"{named.lhs} {named.rel_op} {named.rhs}" if named.is_Relational else str(named)
                )
                try:
                    margin = self._margin(claim)
                except UnsupportedError:
                    raise ValueError(
                        f"the model depends on {words}, which a program cannot check; "
                        "fix those sizes with dynamic_shapes"
                    ) from None
                if not sizes.is_never_negative(margin):
                    found[margin] = Condition(margin, words)
        return tuple(found.values())


def _follows_from(claim: Any, ranges: Mapping[sympy.Symbol, Any]) -> bool:
    from torch.utils._sympy.value_ranges import bound_sympy

    try:
        return bound_sympy(claim, dict(ranges)).lower is sympy.true
    except Exception:  # an expression that it cannot bound; the condition is then kept
        return False
