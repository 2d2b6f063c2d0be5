"""Walking an exported graph, and what the rule for each of PyTorch's operators is given."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import fx

from blockwright.exporter.lines import line_of
from blockwright.exporter.symbols import Symbols, UnsupportedError
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import VALUE_TYPES, Graph, Type, Value, constant
from blockwright.program.operators import SizeOf
from blockwright.program.sizes import Expression, Shape

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""Each takes a `Translation` and then the operator's arguments. One serves all its overloads."""

_NUMBER_TYPES = {
    "bool": (bool, torch.SymBool),
    "int64": (int, torch.SymInt),
    "float32": (float, torch.SymFloat),
}


def translates(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys((own if "." in own else f"aten.{own}" for own in names), rule))
        return rule

    return register


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in VALUE_TYPES:
        raise UnsupportedError(f"it computes in {name}")
    return name


def _name_of(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return f"{target.namespace}.{target._opname}"
    is_control = isinstance(target, torch._ops.HigherOrderOperator)
    return f"{'control' if is_control else 'python'}.{getattr(target, '__name__', target)}"


def _layer(node: fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1]).partition(".")[2] if paths else ""


class _Lost:
    """The result of an unsupported operator, if nothing can stand in for it."""


class Translation(GraphBuilder):
    """Problems are collected, and the walk goes on, so that all are reported at once."""

    def __init__(self, symbols: Symbols, problems: dict[str, None], outer_layer: str = "") -> None:
        super().__init__()
        self.symbols, self.problems, self._outer_layer = symbols, problems, outer_layer
        self.node: fx.Node
        self.shared: dict[object, Value] = {}
        """Repacked weights, so that a layer that is called twice is stored once."""

    def type_of(self, example: Any) -> Type:
        if isinstance(example, torch.Tensor):
            return Type(dtype_name(example.dtype), tuple(map(self.symbols.size, example.shape)))
        return Type(
            next(name for name, own in _NUMBER_TYPES.items() if isinstance(example, own)), ()
        )

    @property
    def result(self) -> Type:
        """What PyTorch says that this node gives, or its first result."""
        example = self.node.meta["val"]
        return self.type_of(example[0] if isinstance(example, list | tuple) else example)

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def name(self) -> str:
        return _name_of(self.node.target).partition(".")[2]

    @property
    def uses_later_results(self) -> bool:
        return any(user.args[1] for user in self.node.users if user.users)

    def value(self, given: Any, dtype: str | None = None) -> Value:
        """A tensor, size or Python number as a value, converted to `dtype`."""
        if isinstance(given, Expression):
            given = self.add(SizeOf(given))
        elif not isinstance(given, Value):
            dtype = dtype or self.type_of(given).dtype
            given = constant(
                torch.tensor(given, dtype=torch.float64 if isinstance(given, float) else None)
                .to(getattr(torch, dtype))
                .numpy()
            )
        return self.cast(given, dtype or given.dtype)

    def body(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Graph:
        """A graph with an input for each argument that is computed. It holds the others itself."""
        given = [Value(own.type) if is_computed(own) else own for own in arguments]
        inner = Translation(self.symbols, self.problems, self.layer)
        outputs = inner.walk(module, given)
        return Graph(tuple(filter(is_computed, given)), outputs)

    def walk(self, module: fx.GraphModule, arguments: Sequence[Any]) -> tuple[Value, ...]:
        found: dict[fx.Node, Any] = {}
        given = iter(arguments)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                found[node] = next(given)
            elif node.op == "get_attr":
                found[node] = getattr(module, node.target)
            elif node.op == "call_function":
                found[node] = self._translated(node, found)
        results = fx.node.map_arg(module.graph.output_node().args[0], found.__getitem__)
        results = results if isinstance(results, list | tuple) else [results]
        if any(own is _Lost for own in results):
            raise UnsupportedError("its body cannot be translated")
        return tuple(self.value(own) for own in results)

    def _translated(self, node: fx.Node, found: dict[fx.Node, Any]) -> Any:
        name, example = _name_of(node.target), node.meta.get("val")
        self.node, self.layer = node, _layer(node) or self._outer_layer
        try:
            if isinstance(example, torch.SymInt) and self.symbols.is_known(example):
                return self.symbols.size(example)
            if name not in RULES:
                raise UnsupportedError
            if any(found[own] is _Lost for own in node.all_input_nodes):
                return self._stand_in(example)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), found.__getitem__)
            return RULES[name](self, *args, **kwargs)
        except (UnsupportedError, ValueError) as error:
            cause = f" ({error})" if str(error) else ""
            self.problems[f"{name}{cause}, at {line_of(node)}"] = None
            return self._stand_in(example)

    def _stand_in(self, example: Any) -> Any:
        try:
            if isinstance(example, list | tuple):
                return [self._stand_in(own) for own in example]
            return Value(self.type_of(example)) if isinstance(example, torch.Tensor) else _Lost
        except (UnsupportedError, ValueError):
            return _Lost


def is_computed(given: Any) -> bool:
    return isinstance(given, Value) and given.array is None


def stored(given: Any, what: str) -> Any:
    """The array of a constant."""
    if given.array is None:
        raise UnsupportedError(f"its {what} is computed, and must be stored")
    return given.array


def known(given: Any) -> Any:
    """A size, which may not depend on the data."""
    if isinstance(given, Value):
        raise UnsupportedError("a size depends on the data")
    return given
