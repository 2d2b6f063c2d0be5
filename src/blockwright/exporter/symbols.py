"""PyTorch's symbolic sizes, and what it assumed of them, in a program's terms."""

import functools
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import sympy
import torch

from blockwright.interop import compat
from blockwright.program import sizes
from blockwright.program.build.builder import UnsupportedError
from blockwright.program.definition import LARGEST_SIZE, Condition
from blockwright.program.sizes import Size

_FINEST_FACTOR = 1 << 16


def _name_from_user(dims: Any, axis: int) -> str | None:
    """The name of an axis's `Dim`, in one tensor's part of `dynamic_shapes`."""
    dims = dims if isinstance(dims, Mapping) else dict(enumerate(dims or ()))
    dim = dims.get(axis)
    name = getattr(getattr(dim, "root", dim), "__name__", "")
    return name if name.isidentifier() and name.isascii() else None


class Symbols:
    """Names the sizes of the inputs that may vary, and converts expressions in them."""

    def __init__(self, inputs: Sequence[torch.Tensor], axes: Sequence[Any]) -> None:
        """`inputs` are the tracer's fake tensors, and `axes` has the `Dim`s of each."""
        self._names: dict[sympy.Symbol, str] = {}
        self._shape_env: Any = None
        for tensor, dims in zip(inputs, axes, strict=True):
            for axis, size in enumerate(tensor.shape):
                if not isinstance(size, torch.SymInt):
                    continue
                self._shape_env = size.node.shape_env
                for symbol in size.node.expr.free_symbols - self._names.keys():
                    usual = "batch" if axis == 0 else "length" if axis == 1 else f"size{axis}"
                    name = stem = _name_from_user(dims, axis) or usual
                    while name in self._names.values():
                        name = f"{stem}_{len(self._names) + name.count('_')}"
                    self._names[symbol] = name

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """The least and greatest value of each named size."""
        ranges = {}
        for symbol, name in self._names.items():
            bounds = self._shape_env.var_to_range[symbol]
            low, high = int(max(bounds.lower, 1)), int(min(bounds.upper, LARGEST_SIZE))
            ranges[name] = 1 if low == 2 else low, high  # the tracer assumes 2 for any size
        return ranges

    def is_known(self, number: Any) -> bool:
        """Whether it follows from the inputs' shapes."""
        return (
            not isinstance(number, torch.SymInt)
            or number.node.expr.free_symbols <= self._names.keys()
        )

    def has_known_shape(self, example: Any) -> bool:
        """Of a tensor, or of each in a list."""
        if isinstance(example, list | tuple):
            return all(map(self.has_known_shape, example))
        return all(map(self.is_known, getattr(example, "shape", ())))

    def size(self, number: Any) -> Size:
        return self._convert(number.node.expr) if isinstance(number, torch.SymInt) else int(number)

    def _convert(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            if expression not in self._names:
                raise UnsupportedError("a size depends on the data")
            return sizes.size_named(self._names[expression])
        function = type(expression).__name__
        if function in ("CeilToInt", "FloorToInt", "TruncToInt"):
            a, b = self._as_fraction(expression.args[0])
            return -(-a // b) if function == "CeilToInt" else a // b
        parts = list(map(self._convert, expression.args))
        if function in ("Add", "Identity"):
            return sum(parts)
        if function == "Mul":
            return sizes.product(parts)
        if function in ("Pow", "PowByNatural") and isinstance(parts[1], int) and 0 <= parts[1] <= 8:
            return sizes.product([parts[0]] * parts[1])
        if function in ("Min", "Max"):
            return functools.reduce(functools.partial(sizes.call, function.lower()), parts)
        if function in ("FloorDiv", "CleanDiv"):
            return parts[0] // parts[1]
        if function in ("Mod", "PythonMod"):
            return parts[0] - parts[0] // parts[1] * parts[1]
        raise UnsupportedError(f"the size {expression} is not plain arithmetic")

    def _as_fraction(self, real: Any) -> tuple[Size, Size]:
        """A quotient of sizes, or a size times a factor that floats multiply exactly."""
        function = type(real).__name__
        if function == "IntTrueDiv":
            return self._convert(real.args[0]), self._convert(real.args[1])
        if function == "ToFloat":
            return self._convert(real.args[0]), 1
        if function == "Mul":
            above, below = zip(*map(self._as_fraction, real.args), strict=True)
            return sizes.product(above), sizes.product(below)
        if real.is_Number and (ratio := float(real).as_integer_ratio())[1] <= _FINEST_FACTOR:
            return ratio
        raise UnsupportedError(f"the size {real} is not plain arithmetic")

    def _margin(self, claim: Any) -> Size:
        """A size that is not negative just when the claim holds."""
        if isinstance(claim, sympy.Not):
            return -1 - self._margin(claim.args[0])
        if isinstance(claim, sympy.And | sympy.Or):
            pick = functools.partial(sizes.call, "min" if isinstance(claim, sympy.And) else "max")
            return functools.reduce(pick, map(self._margin, claim.args))
        if not claim.is_Relational:
            raise UnsupportedError(f"the condition {claim} is not a comparison")
        if operands := _remainder_beside_zero(claim):
            a, b = map(self._convert, operands)
            divides = a // b - (a - 1) // b  # 1 or 0, and far shorter than the remainder
            return divides - 1 if claim.rel_op == "==" else -divides
        excess = self._convert(claim.lhs) - self._convert(claim.rhs)
        if claim.rel_op in ("==", "!="):
            distance = sizes.call("max", excess, -excess)
            return -distance if claim.rel_op == "==" else distance - 1
        return (excess if claim.rel_op[0] == ">" else -excess) - (len(claim.rel_op) == 1)

    def conditions(self) -> tuple[Condition, ...]:
        """The branches that the model took on its sizes, beyond their ranges."""
        shape_env, conditions = self._shape_env, {}
        if shape_env is None:
            return ()
        ranges = {symbol: shape_env.var_to_range[symbol] for symbol in self._names}
        renaming = {symbol: sympy.Symbol(name) for symbol, name in self._names.items()}
        for guard in chain(shape_env.guards, *shape_env.deferred_runtime_asserts.values()):
            for claim in sympy.And.make_args(shape_env.replace(guard.expr)):
                if not claim.free_symbols or not claim.free_symbols <= self._names.keys():
                    continue
                if _follows_from(claim, ranges):
                    continue
                named = claim.xreplace(renaming)
                text = f"{named.lhs} {named.rel_op} {named.rhs}" if named.is_Relational else named
                try:
                    margin = self._margin(claim)
                except UnsupportedError:
                    raise ValueError(
                        f"the model depends on {text}, which a program cannot check; "
                        "fix those sizes with dynamic_shapes"
                    ) from None
                if not sizes.is_never_negative(margin):
                    conditions[margin] = Condition(margin, str(text))
        return tuple(conditions.values())


def _remainder_beside_zero(claim: Any) -> tuple[Any, Any] | None:
    """The operands, if the claim is that a remainder is zero, or that it is not."""
    is_test = isinstance(claim, sympy.Eq | sympy.Ne) and claim.rhs == 0
    return claim.lhs.args if is_test and type(claim.lhs).__name__ == "Mod" else None


def _follows_from(claim: Any, ranges: Mapping[sympy.Symbol, Any]) -> bool:
    """The tracer's reasoning on strides leaves many claims that only factorising proves."""
    try:
        if compat.bound_sympy(claim, dict(ranges)).lower is sympy.true:
            return True
        if isinstance(claim, sympy.Ne) and (operands := _remainder_beside_zero(claim)):
            a, b = operands
            return _follows_from(a > 0, ranges) and _follows_from(a < b, ranges)
        factorised = claim.func(sympy.factor_terms(claim.lhs - claim.rhs), 0)
        return compat.bound_sympy(factorised, dict(ranges)).lower is sympy.true
    except Exception:  # an expression that it cannot bound; the condition is then kept
        return False
