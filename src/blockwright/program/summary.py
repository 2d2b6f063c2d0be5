"""What `blockwright inspect FILE` shows."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from blockwright.core.files import PathLike
from blockwright.core.units import format_bytes
from blockwright.program import file
from blockwright.program.definition import LARGEST_SIZE, Definition
from blockwright.program.graph import Node, Type
from blockwright.program.notes import FIRST_STAGE
from blockwright.program.operators.products import WeightProduct
from blockwright.program.operators.routed import RoutedLinear
from blockwright.program.operators.weights import WeightOperator

_COLUMNS = "layer", "operator", "out x in", "block", "sparsity", "storage", "fused", "size"


def _describe_layer(node: Node) -> dict[str, Any] | None:
    """None unless the node has a stored weight, or a stored table that is not of indices."""
    if not isinstance(op := node.op, WeightOperator):
        return None
    weight = op.weight(*node.inputs)
    values, layout = weight.values, weight.layout
    if values.array is None or values.type.rank < 2 or values.dtype in ("int64", "bool"):
        return None
    last_operand = f"{op.experts} experts" if isinstance(op, RoutedLinear) else "residual"
    fused = (
        [node.inputs[4] and last_operand, op.activation] if isinstance(op, WeightProduct) else []
    )
    return {
        "name": node.layer,
        "operator": op.name,
        "shape": list(weight.matrix_shape),
        "block": list(layout.block) if layout and layout.density < 1 else None,
        "sparsity": 1 - layout.density if layout else 0.0,
        "storage": weight.format.name if weight.format else values.dtype,
        "fused": list(filter(None, fused)),
        "bytes": sum(arg.type.nbytes for arg in node.inputs if arg and arg.array is not None),
    }


def _describe_type(value_type: Type) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else str(size) for size in value_type.shape]
    return {"dtype": value_type.dtype, "shape": shape}


def describe_layers(definition: Definition) -> list[dict[str, Any]]:
    return list(filter(None, map(_describe_layer, definition.graph.all_nodes())))


def summarise_file(path: PathLike) -> dict[str, Any]:
    definition = file.read(path)
    layers = describe_layers(definition)
    if definition.notes.is_cascade:
        first = describe_layers(definition.entries[FIRST_STAGE])
        layers = [layer | {"name": f"{FIRST_STAGE}: {layer['name']}"} for layer in first] + layers
    products = [layer for layer in layers if layer["operator"] != "gather"]
    weight_count = sum(math.prod(layer["shape"]) for layer in products)
    absent_count = sum(math.prod(layer["shape"]) * layer["sparsity"] for layer in products)
    return {
        "format_version": file.version_of(definition),
        "model": definition.notes.model,
        "commit": definition.notes.commit or None,
        "task": definition.notes.task,
        "inputs": {name: _describe_type(type_) for name, type_ in definition.inputs.items()},
        "outputs": {name: _describe_type(type_) for name, type_ in definition.outputs.items()},
        "sizes": {name: list(bounds) for name, bounds in definition.ranges.items()},
        "conditions": [text for _, text in definition.conditions],
        "entries": list(definition.entries),
        "defers_below": definition.notes.defers_below or None,
        "defers_shorter_than": definition.notes.defers_shorter_than or None,
        "labels": list(definition.notes.labels),
        "has_tokenizer": definition.tokenizer is not None,
        "prompts": dict(definition.notes.prompts),
        "prompt_name": definition.notes.prompt_name or None,
        "similarity": definition.notes.similarity or None,
        "score_activation": definition.notes.score_activation or None,
        "batches": definition.notes.batches,
        "pads": bool(definition.notes.padding),
        "operators": dict(Counter(node.op.name for node in definition.graph.nodes).most_common()),
        "layers": layers,
        "sparsity": absent_count / max(weight_count, 1),
        "file_bytes": os.path.getsize(path),
    }


def _escape(text: str) -> str:
    """Escape whatever a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def render_summary(summary: dict[str, Any]) -> Iterator[object]:
    lines = [f"Model: {summary['model']}"] * bool(summary["model"])
    lines += [f"Commit: {summary['commit']}"] * bool(summary["commit"])
    for title, types in (("Input", summary["inputs"]), ("Output", summary["outputs"])):
        for name, value_type in types.items():
            shape = ", ".join(map(str, value_type["shape"]))
            lines.append(f"{title}: {name}: {value_type['dtype']}[{shape}]")
    for name, (low, high) in summary["sizes"].items():
        lines.append(f"Size: {name} from {low}" + f" to {high:,}" * (high < LARGEST_SIZE))
    lines += [f"Condition: {condition}" for condition in summary["conditions"]]
    lines += [f"Entries: {', '.join(summary['entries'])}"] * bool(summary["entries"])
    if threshold := summary["defers_below"]:
        lines.append(f"Cascade: the first stage defers if its confidence is under {threshold:.6g}")
    if tokens := summary["defers_shorter_than"]:
        lines.append(
            f"Cascade: texts of under {tokens} tokens skip the first stage, for the larger model"
        )
    if labels := summary["labels"]:
        more = f" and {len(labels) - 8} more" if len(labels) > 8 else ""
        lines.append(f"Labels: {', '.join(labels[:8])}{more}")
    lines.append(f"Takes text: {'yes' if summary['has_tokenizer'] else 'no'}")
    for name, prompt in summary["prompts"].items():
        lines.append(f"Prompt {name}{' (default)' * (name == summary['prompt_name'])}: {prompt!r}")
    for title, key in (("Similarity", "similarity"), ("Score activation", "score_activation")):
        lines += [f"{title}: {summary[key]}"] * bool(summary[key])
    counts = (f"{count} {name}" for name, count in summary["operators"].items())
    lines.append(f"Operators: {', '.join(counts)}")
    yield Text("\n".join(map(_escape, lines)) + "\n")
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for layer in summary["layers"]:
        shape, block = ("x".join(map(str, layer[key] or ())) for key in ("shape", "block"))
        sparsity, fused = f"{layer['sparsity']:.0%}", ", ".join(layer["fused"])
        cells = layer["name"], layer["operator"], shape, block, sparsity, layer["storage"], fused
        table.add_row(*(Text(_escape(cell)) for cell in (*cells, format_bytes(layer["bytes"]))))
    if summary["layers"]:
        yield table
    size = format_bytes(summary["file_bytes"])
    sparsity = f"{summary['sparsity']:.1%} sparse over all products; " * (summary["sparsity"] > 0)
    yield Text(f"\n{sparsity}{size} in all.")
