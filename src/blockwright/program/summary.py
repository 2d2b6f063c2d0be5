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
from blockwright.program.definition import LARGEST_SIZE
from blockwright.program.graph import Node
from blockwright.program.operators import Conv, Gather, Linear


def _layer(node: Node) -> dict[str, Any] | None:
    op, operands = node.op, [own for own in node.inputs if own and own.array is not None]
    stored = (
        node.inputs[0 if isinstance(op, Gather) else 1]
        if isinstance(op, Linear | Conv | Gather)
        else None
    )
    if (
        stored is None
        or stored.array is None
        or stored.type.rank < 2
        or stored.dtype in ("int64", "bool")
    ):
        return None
    layout, dims = getattr(op, "layout", None), stored.type.dims
    outs = getattr(op, "outs", None) or getattr(op, "packed_rows", None)
    shape = layout.shape if layout else (outs, dims[1]) if outs else (dims[0], math.prod(dims[1:]))
    has_residual = not isinstance(op, Gather) and node.inputs[4] is not None
    return {
        "name": node.layer,
        "operator": op.name,
        "shape": list(shape),
        "block": list(layout.block) if layout and layout.density < 1 else None,
        "sparsity": 1 - layout.density if layout else 0.0,
        "storage": stored.dtype,
        "fused": ["residual"] * has_residual
        + [own for own in [getattr(op, "activation", None)] if own],
        "bytes": sum(own.type.nbytes for own in operands),
    }


def summarise_file(path: PathLike) -> dict[str, Any]:
    definition = file.read(path)
    nodes = definition.graph.all_nodes()
    layers = [own for own in map(_layer, nodes) if own]
    products = [
        (math.prod(own["shape"]), own["sparsity"]) for own in layers if own["operator"] != "gather"
    ]
    return {
        "format_version": file.FORMAT_VERSION,
        "model": definition.notes.model,
        "task": definition.notes.task,
        **{
            side: {
                name: {
                    "dtype": own.dtype,
                    "shape": [n if isinstance(n, int) else str(n) for n in own.shape],
                }
                for name, own in kinds.items()
            }
            for side, kinds in (("inputs", definition.inputs), ("outputs", definition.outputs))
        },
        "sizes": {name: list(own) for name, own in definition.ranges.items()},
        "conditions": [own.words for own in definition.conditions],
        "labels": list(definition.notes.labels),
        "has_tokenizer": definition.tokenizer is not None,
        "batches": definition.notes.batches,
        "pads": bool(definition.notes.padding),
        "operators": dict(Counter(node.op.name for node in definition.graph.nodes).most_common()),
        "layers": layers,
        "sparsity": sum(size * share for size, share in products)
        / max(sum(size for size, _ in products), 1),
        "file_bytes": os.path.getsize(path),
    }


def _plain(text: object) -> str:
    """Without anything that a terminal would obey."""
    return "".join(own if own.isprintable() else repr(own)[1:-1] for own in str(text))


def as_text(found: dict[str, Any]) -> Iterator[object]:
    lines = [f"Model: {found['model']}"] * bool(found["model"])
    for side in ("inputs", "outputs"):
        for name, own in found[side].items():
            lines.append(
                f"{side[:-1].title()}: {name}: {own['dtype']}[{', '.join(map(str, own['shape']))}]"
            )
    for name, (low, high) in found["sizes"].items():
        lines.append(f"Size: {name} from {low}" + f" to {high:,}" * (high < LARGEST_SIZE))
    lines += [f"Condition: {own}" for own in found["conditions"]]
    if labels := found["labels"]:
        lines.append(
            f"Labels: {', '.join(labels[:8])}" + f" and {len(labels) - 8} more" * (len(labels) > 8)
        )
    lines.append(f"Takes text: {'yes' if found['has_tokenizer'] else 'no'}")
    lines.append(
        "Operators: " + ", ".join(f"{count} {name}" for name, count in found["operators"].items())
    )
    yield Text("\n".join(map(_plain, lines)) + "\n")
    table = Table(
        "layer",
        "operator",
        "out x in",
        "block",
        "sparsity",
        "storage",
        "fused",
        "size",
        box=None,
        pad_edge=False,
    )
    for own in found["layers"]:
        shape, block = ("x".join(map(str, own[key] or ())) for key in ("shape", "block"))
        cells = (
            own["name"],
            own["operator"],
            shape,
            block,
            f"{own['sparsity']:.0%}",
            own["storage"],
            ", ".join(own["fused"]),
            format_bytes(own["bytes"]),
        )
        table.add_row(*(Text(_plain(cell)) for cell in cells))
    yield from [table] * bool(found["layers"])
    size = format_bytes(found["file_bytes"])
    yield Text(f"\n{found['sparsity']:.1%} sparse over all products; {size} in all.")
