"""Walking an exported graph, and what the rule for each of PyTorch's operators is given."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import fx

from blockwright.exporter.lines import line_of
from blockwright.exporter.symbols import Symbols
from blockwright.interop import compat
from blockwright.program.build.builder import GraphBuilder, UnsupportedError
from blockwright.program.build.custom import apply_custom
from blockwright.program.graph import VALUE_TYPES, Graph, Type, Value
from blockwright.program.operators.custom import find_registration
from blockwright.program.sizes import Shape

RuleT = TypeVar("RuleT", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""Each takes a `Translation` and then the operator's arguments. One serves all its overloads."""

_NUMBER_TYPES = {
    "bool": (bool, torch.SymBool),
    "int64": (int, torch.SymInt),
    "float32": (float, torch.SymFloat),
}
_UNTRANSLATED = object()  # the result of an unsupported operator, if no value can stand in for it


def translates(*names: str) -> Callable[[RuleT], RuleT]:
    """Register the rule for these operators. A name without a namespace is one of ATen's."""

    def register(rule: RuleT) -> RuleT:
        RULES.update({name if "." in name else f"aten.{name}": rule for name in names})
        return rule

    return register


def operator_name(target: Any) -> str:
    """Its key in `RULES`."""
    if hasattr(target, "overloadpacket"):
        return f"{target.namespace}.{target.overloadpacket.__name__}"
    is_control = getattr(target, "namespace", None) == "higher_order"
    return f"{'control' if is_control else 'python'}.{getattr(target, '__name__', target)}"


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in VALUE_TYPES:
        raise UnsupportedError(f"it computes in {name}")
    return name


def is_computed(argument: Any) -> bool:
    return isinstance(argument, Value) and argument.array is None


def require_size(argument: Any) -> Any:
    """A size, which may follow from the inputs' shapes but not from their data."""
    if isinstance(argument, Value):
        raise UnsupportedError("a size depends on the data")
    return argument


def _layer_of(node: fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1]).partition(".")[2] if paths else ""


class Translation(GraphBuilder):
    """A graph builder that knows which of PyTorch's nodes is being translated.

    A rule's error goes into `problems` with its source line, and the walk goes on, so that all
    are reported at once.
    """

    def __init__(self, symbols: Symbols, problems: dict[str, None], outer_layer: str = "") -> None:
        super().__init__()
        self.symbols, self.problems, self._outer_layer = symbols, problems, outer_layer
        self.node: fx.Node

    def type_of(self, example: Any) -> Type:
        """Of a tensor or number that the tracer made."""
        if isinstance(example, torch.Tensor):
            return Type(dtype_name(example.dtype), tuple(map(self.symbols.size, example.shape)))
        dtypes = (name for name, classes in _NUMBER_TYPES.items() if isinstance(example, classes))
        return Type(next(dtypes), ())

    @property
    def result(self) -> Type:
        """What PyTorch says that this node gives, or its first result."""
        example = self.node.meta["val"]
        return self.type_of(example[0] if isinstance(example, list | tuple) else example)

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def dtype(self) -> str:
        return self.result.dtype

    @property
    def name(self) -> str:
        """The operator's, without its namespace."""
        return operator_name(self.node.target).partition(".")[2]

    def as_result(self, x: Value) -> Value:
        """`x` with the dtype and shape that PyTorch gives this node."""
        return self.reshape(self.cast(x, self.dtype), self.shape)

    def refuse_later_results(self, what: str) -> None:
        """For a rule that computes only the operator's first result."""
        if any(user.args[1] for user in self.node.users if user.users):
            raise UnsupportedError(f"its {what} are used")

    def translate_body(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Graph:
        """A graph with an input for each argument that is computed. It holds the others itself."""
        inputs = [Value(value.type) if is_computed(value) else value for value in arguments]
        outputs = Translation(self.symbols, self.problems, self.layer).translate_graph(
            module, inputs
        )
        return Graph(tuple(filter(is_computed, inputs)), outputs)

    def translate_graph(
        self, module: fx.GraphModule, arguments: Sequence[Any]
    ) -> tuple[Value, ...]:
        """Translate each node of a module that is called on `arguments`, and give its outputs."""
        results: dict[fx.Node, Any] = {}
        inputs = iter(arguments)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                results[node] = next(inputs)
            elif node.op == "get_attr":
                results[node] = getattr(module, node.target)
            elif node.op == "call_function":
                results[node] = self._translate_node(node, results)
        outputs: Any = fx.node.map_arg(module.graph.output_node().args[0], results.__getitem__)
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        if any(output is _UNTRANSLATED for output in outputs):
            raise UnsupportedError("its body cannot be translated")
        return tuple(map(self.as_value, outputs))

    def _translate_node(self, node: fx.Node, results: dict[fx.Node, Any]) -> Any:
        name, example = operator_name(node.target), node.meta.get("val")
        self.node, self.layer = node, _layer_of(node) or self._outer_layer
        try:
            if isinstance(example, torch.SymInt) and self.symbols.is_known(example):
                return self.symbols.size(example)
            has_inputs = all(results[each] is not _UNTRANSLATED for each in node.all_input_nodes)
            rule = RULES.get(name) or (find_registration(name) and Translation._translate_custom)
            if not rule:
                is_cause = has_inputs and not self.symbols.has_known_shape(example)
                raise UnsupportedError("a size depends on the data" if is_cause else "")
            if not has_inputs:
                return self._make_placeholder(example)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            return rule(self, *args, **kwargs)
        except (UnsupportedError, ValueError) as error:
            cause = f" ({error})" if str(error) else ""
            self.problems[f"{name}{cause}, at {line_of(node)}"] = None
            return self._make_placeholder(example)

    def _translate_custom(self, *args: Any, **kwargs: Any) -> Any:
        target: Any = self.node.target
        named = compat.bind_operator_arguments(target, args, kwargs)
        results = apply_custom(self, operator_name(target), named)
        return results if isinstance(self.node.meta["val"], list | tuple) else results[0]

    def _make_placeholder(self, example: Any) -> Any:
        """A value of the right type for a node that failed, so that its users are still tried."""
        if isinstance(example, list | tuple):
            parts = list(map(self._make_placeholder, example))
            return parts if self.symbols.has_known_shape(example) else _UNTRANSLATED
        if isinstance(example, torch.Tensor):
            with suppress(UnsupportedError, ValueError):
                return Value(self.type_of(example))
        return _UNTRANSLATED
