"""Users' own operators. A file holds only their names and attributes, and never their code."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from blockwright.cpu.fused.custom import CALL_PYTHON, PythonCall, UserKernel
from blockwright.jit.call import Call, CallHeader
from blockwright.jit.streams import STEP
from blockwright.program.graph import NUMBERS, VALUE_TYPES, Operator, Type, require
from blockwright.program.lower.lowering import Lowering
from blockwright.program.lower.regions import SCALARS, Region
from blockwright.program.sizes import Expression

ENTRY_POINTS = "blockwright.operators"


class Registration(NamedTuple):
    shape_rule: Callable[..., Any]
    function: Callable[..., Any] | None
    kernel: Callable[..., Any] | None


_REGISTERED: dict[str, Registration] = {}


def register_operator(
    name: str,
    shape_rule: Callable[..., Any],
    function: Callable[..., Any] | None = None,
    *,
    kernel: Callable[..., Any] | None = None,
) -> None:
    """Teach programs an operator of your own, for both exporting and running them.

    Each of the three functions gets the operator's tensors in order, and its other arguments by
    name. Registering a name again replaces it for what is loaded afterwards.

    Args:
        name: "NAMESPACE.NAME", which stands for `torch.ops.NAMESPACE.NAME`, and for the ONNX
            operator NAME in the domain NAMESPACE.
        shape_rule: From the inputs' types, each with a `dtype` and a `shape`, it gives the result's
            as one of those, or a pair of a dtype and a shape. For several, it gives a list. A
            size may be symbolic, and then takes `+`, `-`, `*` and `//`. It raises `ValueError` to
            refuse the inputs.
        function: From read-only NumPy arrays, it computes the result, or a tuple of them. It must
            not keep the arrays. It holds the GIL while it runs.
        kernel: It writes native code, which takes the function's place in requests. It gets a
            builder, and then a `KernelTensor` for each input and each result. Those must be
            float32, int32 or int64.

    Raises:
        TypeError: If the shape rule, or both `function` and `kernel`, are not functions.
        ValueError: If the name has no namespace.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+\.\w+", name):
        raise ValueError(f"an operator's name must be like 'acme.swirl', got {name!r}")
    given = [code for code in (function, kernel) if code is not None]
    if not (given and all(map(callable, [shape_rule, *given]))):
        raise TypeError("give a shape rule, and a function or a kernel, each as a callable")
    _REGISTERED[name] = Registration(shape_rule, function, kernel)


def find_registration(name: str) -> Registration | None:
    """An installed package can register it, through an entry point of that name."""
    if name not in _REGISTERED:
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINTS, name=name):
            entry.load()
    return _REGISTERED.get(name)


def _as_type(given: Any) -> Type:
    dtype, shape = (given.dtype, given.shape) if isinstance(given, Type) else given
    sizes = tuple(size if isinstance(size, Expression) else int(size) for size in shape)
    require(np.dtype(dtype).name in VALUE_TYPES, f"a program cannot hold {dtype}")
    return Type(np.dtype(dtype).name, sizes)


@functools.lru_cache(256)
def _make_kernel(write: Callable[..., Any], options: str, tensors: tuple[Any, ...]) -> UserKernel:
    return UserKernel(functools.partial(write, **json.loads(options)), tensors).with_digest()


@dataclass(frozen=True)
class Custom(Operator):
    name = "custom"
    operator: str | None
    options: str | None = "{}"
    """A JSON object of its arguments that are not tensors."""

    @property
    def _code(self) -> Registration:
        if (found := find_registration(str(self.operator))) is None:
            raise ValueError(
                f"it needs the operator {self.operator!r:.80}; register that first, with "
                "bw.runtime.register_operator"
            )
        return found

    def infer(self, *operands: Type) -> tuple[Type, ...]:
        code = self._code
        require(all(x.dtype in VALUE_TYPES for x in operands), "it cannot take a weight")
        try:
            given = code.shape_rule(*operands, **json.loads(str(self.options)))
            results = tuple(map(_as_type, given if isinstance(given, list) else [given]))
        except (TypeError, RecursionError) as error:
            raise ValueError(f"the shape rule of {self.operator} failed: {error}") from None
        require(results, "its shape rule gives no result")
        has_numbers = all(x.dtype in NUMBERS for x in (*operands, *results))
        require(has_numbers or not code.kernel, f"a kernel takes only {', '.join(NUMBERS)}")
        return results

    def _kernel(self, write: Callable[..., Any], tensors: Sequence[Any]) -> UserKernel:
        layout = tuple((SCALARS[str(x.dtype)], len(x.shape)) for x in tensors)
        return _make_kernel(write, str(self.options), layout)

    def _call_function(self, function: Any, count: int, *arrays: np.ndarray) -> None:
        """The first `count` arrays are the operands, and it fills the others."""
        operands = [array.view() for array in arrays[:count]]
        for operand in operands:
            operand.flags.writeable = False
        try:
            given = function(*operands, **json.loads(str(self.options)))
        except Exception as error:
            raise ValueError(f"{self.operator} raised {error!r}") from error
        results = list(map(np.asarray, given if isinstance(given, tuple | list) else [given]))
        shapes = [[list(array.shape) for array in side] for side in (results, arrays[count:])]
        require(shapes[0] == shapes[1], f"{self.operator} gave {shapes[0]}, and not {shapes[1]}")
        for result, out in zip(results, arrays[count:], strict=True):
            is_alike = np.can_cast(result.dtype, out.dtype, "same_kind")
            require(is_alike, f"{self.operator} gave {result.dtype}, and not {out.dtype}")
            out[...] = result

    def reference(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        types, code = self.infer(*(Type(x.dtype.name, x.shape) for x in operands)), self._code
        results = tuple(np.zeros(result.dims, result.dtype) for result in types)
        arrays = [*(np.require(operand, requirements="C") for operand in operands), *results]
        if code.function:
            self._call_function(code.function, len(operands), *arrays)
        elif code.kernel:
            self._kernel(code.kernel, arrays).run(arrays)
        return results

    def lower(
        self, lowering: Lowering, result: tuple[Type, ...], *operands: Region
    ) -> tuple[Region, ...]:
        results, code = tuple(map(lowering.empty, result)), self._code
        tensors = [*map(lowering.contiguous, operands), *results]
        cost = 16 * sum(tensor.size for tensor in tensors)
        if code.kernel:
            words: list[Any] = [word for tensor in tensors for word in (tensor, *tensor.shape)]
            header = lowering.machine.load_kernel(self._kernel(code.kernel, tensors))
            lowering.add_step(Call(header, [STEP, *words]), results, cost)
            return results
        run = functools.partial(self._call_function, code.function, len(operands))
        python = PythonCall(run, [(tensor.dtype, tensor.shape) for tensor in tensors])
        call = Call(CallHeader(CALL_PYTHON, 1, 1, 0), [STEP, python.key, *tensors])
        lowering.add_step(call, results, cost, explain=python.explain).runs_python = True
        return results
