"""Tracing a model with `torch.export`, behind a module that takes and gives plain tensors."""

import inspect
import io
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from blockwright.exporter.lines import line_of_error
from blockwright.exporter.recurrent import WholeRecurrence
from blockwright.exporter.translation import RULES, operator_name
from blockwright.interop import compat
from blockwright.nn.hf.experts import on_grouped_products
from blockwright.runtime.text import TOKENIZER_INPUTS

_MOST_LINES_OF_CAUSE = 6


def _leaves(tree: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """What nested containers hold, None aside, each with the keys that lead to it."""
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if not isinstance(tree, Mapping | list | tuple):
        return [] if tree is None else [(path, tree)]
    children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return [leaf for key, child in children for leaf in _leaves(child, (*path, key))]


def _replace_tensors(tree: Any, tensors: Any) -> Any:
    """`tree` with the next of `tensors` in place of each tensor in it."""
    if isinstance(tree, Tensor):
        return next(tensors)
    if isinstance(tree, Mapping):
        return {key: _replace_tensors(child, tensors) for key, child in tree.items()}
    if not isinstance(tree, list | tuple):
        return tree
    parts = [_replace_tensors(child, tensors) for child in tree]
    return type(tree)(*parts) if hasattr(tree, "_asdict") else type(tree)(parts)


def _argument_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{number}" for number in range(len(names), count))][:count]


class FlatModel(nn.Module):
    """A model as a function from a tuple of tensors to another, with a name for each tensor.

    Arguments that are not tensors keep the values that they were given here.
    """

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self._positional = model, len(args)
        self._arguments = dict(zip(_argument_names(model, len(args)), args, strict=True))
        if twice := self._arguments.keys() & kwargs.keys():
            raise TypeError(f"{min(twice)} is in both args and kwargs")
        self._arguments |= kwargs
        self._names = list(self._arguments)
        # A program keeps nothing between requests, so a KV cache would be wasted.
        if getattr(getattr(model, "config", None), "use_cache", False) and (
            "use_cache" in inspect.signature(model.forward).parameters
        ):
            self._arguments.setdefault("use_cache", False)
        inputs = {path: leaf for path, leaf in _leaves(self._arguments) if isinstance(leaf, Tensor)}
        self._paths, self.examples = list(inputs), list(inputs.values())
        self.input_names = tuple("_".join(map(str, path)) for path in self._paths)
        self._outputs: list[str] = []
        self._has_recurrence = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
        self.call_context: Callable[[], Any] = nullcontext
        """Makes the context in which the model is called."""
        tokens = [
            number for number, name in enumerate(self.input_names) if name in TOKENIZER_INPUTS
        ]
        are_alike = len({self.examples[number].shape for number in tokens}) == 1
        self._token_inputs = tokens if are_alike else []

    @property
    def output_names(self) -> tuple[str, ...]:
        """As of the last call."""
        return tuple(self._outputs)

    @property
    def _is_traced_whole(self) -> bool:
        return self._has_recurrence and torch.compiler.is_exporting()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A model only indexes its mask, so nothing else tells the tracer that these are alike.
        shapes = [tensors[number].shape for number in self._token_inputs]
        for shape in shapes[1:]:
            for size, first in zip(shape, shapes[0], strict=True):
                compat.check_size(size == first)
        arguments = list(_replace_tensors(self._arguments, iter(tensors)).items())
        args = (argument for _, argument in arguments[: self._positional])
        with self.call_context(), WholeRecurrence() if self._is_traced_whole else nullcontext():
            result = self.model(*args, **dict(arguments[self._positional :]))
        if is_dataclass(result) and not isinstance(result, Mapping):
            result = vars(result)
        outputs = {path: leaf for path, leaf in _leaves(result) if path[:1] != ("past_key_values",)}
        wrong = {type(leaf).__name__ for leaf in outputs.values() if not isinstance(leaf, Tensor)}
        if wrong or not outputs:
            raise TypeError(f"the model must return tensors, but gave {', '.join(wrong) or 'none'}")
        self._outputs[:] = (
            "_".join(map(str, path)) if path and isinstance(path[0], str) else f"output_{number}"
            for number, path in enumerate(outputs)
        )
        # Of an output that is a view, PyTorch 2.16 would assume that its sizes differ.
        return tuple(y.clone() if torch.compiler.is_exporting() else y for y in outputs.values())

    def axes(self, dynamic_shapes: Any) -> list[Any]:
        """`torch.export`'s `dynamic_shapes`, as one entry for each tensor."""
        if dynamic_shapes is None:
            counts = (2 if x.dim() in (2, 3) else min(x.dim(), 1) for x in self.examples)
            return [dict.fromkeys(range(count), Dim.AUTO) for count in counts]
        if not isinstance(dynamic_shapes, Mapping):
            is_sequence = isinstance(dynamic_shapes, list | tuple)
            if not is_sequence or len(dynamic_shapes) != len(self._names):
                raise ValueError(
                    f"dynamic_shapes must be a dict, or have an entry for each of {self._names}"
                )
            dynamic_shapes = dict(zip(self._names, dynamic_shapes, strict=True))
        if unknown := dynamic_shapes.keys() - self._names:
            raise ValueError(
                f"dynamic_shapes names {min(unknown)!r}, but the inputs are {self._names}"
            )
        axes = []
        for path in self._paths:
            dims: Any = dynamic_shapes
            for key in path:
                dims = dims and (dims.get(key) if isinstance(dims, Mapping) else dims[key])
            axes.append(dims)
        return axes


def _decompositions() -> Any:
    """PyTorch's, but for the operators that have a rule of ours."""
    table: Any = torch.export.default_decompositions()
    for op in list(table):
        if operator_name(op) in RULES:
            del table[op]
    return table


def _has_rule(target: Any) -> bool:
    """Control flow is always decomposed, and so is what writes to a tensor."""
    namespace = (name := operator_name(target)).partition(".")[0]
    is_plain = namespace == "python" or (
        namespace != "control" and not compat.writes_to_arguments(target)
    )
    return is_plain and name in RULES


def _explain_failure(error: Exception) -> str:
    # The second is what `torch.equal` and its like raise. Its class is not public.
    if isinstance(error, GuardOnDataDependentSymNode) or "DataDependent" in type(error).__name__:
        cause = (
            "a branch, a loop or a size depends on a tensor's values; "
            "write it with torch.where, torch.cond or torch.while_loop"
        )
    else:
        # Its first paragraph, without the advice on debugging PyTorch.
        text = re.sub(r" ?For more information, run with .*", "", str(error).strip())
        lines = text.partition("\n\n")[0].splitlines()[:_MOST_LINES_OF_CAUSE]
        cause = "\n".join(lines) or type(error).__name__
    line = line_of_error(error)
    return f"torch.export cannot trace the model: {cause}" + (f"\n  at {line}" if line else "")


def _advise_on_attention(model: nn.Module) -> str:
    configs = [one.config for one in model.modules() if hasattr(one, "set_attn_implementation")]
    if all(compat.attention_implementation(config) != compat.IMPLEMENTATION for config in configs):
        return ""
    return (
        "\nThe cause may be bw.set_attention, which reads the padding's values. "
        'model.set_attn_implementation("sdpa") undoes that, and drops its mask.'
    )


@contextmanager
def _hold_back_output() -> Iterator[None]:
    """A tracer that fails prints the whole graph so far. That becomes a note on its error."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Unable to find user code")  # which we do find

    logger = logging.getLogger(GuardOnDataDependentSymNode.__module__)
    logger.addFilter(is_wanted)
    try:
        with warnings.catch_warnings(), redirect_stderr(printed := io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        error.add_note(printed.getvalue())
        raise
    finally:
        logger.removeFilter(is_wanted)
    print(printed.getvalue(), end="", file=sys.stderr)


def capture_graph(
    flat: FlatModel, tensors: Sequence[Tensor], axes: Sequence[Any], *, always_decomposes: bool
) -> ExportedProgram:
    """Decomposing takes twice as long as tracing, and most transformers have no need of it."""
    try:
        with _hold_back_output(), on_grouped_products(flat):
            shapes = (tuple(axes),) if tensors else None
            traced = torch.export.export(flat, tuple(tensors), dynamic_shapes=shapes, strict=False)
            calls = {node.target for node in traced.graph.nodes if node.op == "call_function"}
            if not always_decomposes and all(map(_has_rule, calls)):
                return traced
            return traced.run_decompositions(_decompositions())  # type: ignore[no-any-return]
    except Exception as error:  # the tracer has dozens of exception classes
        message = _explain_failure(error) + _advise_on_attention(flat)
        raise ValueError(message) from None  # it stays as `__context__`
