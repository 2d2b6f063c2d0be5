"""The formats in which an exported program stores its weights."""

from collections.abc import Mapping
from typing import NamedTuple

from blockwright.core.dtypes import parse_dtype_name
from blockwright.program.graph import Graph, Value
from blockwright.program.operators import IntegerLinear
from blockwright.program.operators.products import WeightProduct
from blockwright.program.passes.attention import narrow_attention
from blockwright.program.passes.convolution import round_images, unfold_convolutions
from blockwright.program.passes.sparse_convolution import unfold_sparse_convolutions
from blockwright.program.passes.storage import LayerChoice, store_weights
from blockwright.weights.base import WeightFormat
from blockwright.weights.int4_dot import Int4DotFormat
from blockwright.weights.table import (
    INT8_DOT,
    activation_types,
    formats_for,
    parse_storage,
    storage_names,
)

_FLOAT32, _INT8 = parse_storage("float32"), parse_storage("int8")


class Precision(NamedTuple):
    weight_format: WeightFormat = _FLOAT32
    table_format: WeightFormat = _FLOAT32
    linear_format: WeightFormat = _FLOAT32
    """It takes the activations that were asked for, and the other two take float32."""
    wider_share: float = 0.015
    """Of int4's weights: those that gain most from eight bits get them."""

    @classmethod
    def parse(
        cls, storage: str | None, embeddings: str | None, activations: str, prefix: str = ""
    ) -> "Precision":
        """`storage` defaults to `activations`, and `embeddings` to `storage`.

        int4 is only for linear layers on int8 activations. It implies those, and int8 elsewhere.
        Messages put `prefix` before the name of an argument.
        """
        storage = storage or activations
        activations = parse_dtype_name(activations, activation_types(), f"{prefix}activations")
        name = parse_dtype_name(storage, storage_names(), f"{prefix}storage")
        weight_format = formats_for().get(name, _INT8)
        if name not in formats_for() and activations == "float32":
            activations = IntegerLinear.activations
        if name not in (usable := formats_for(activations)):
            needed = f"{' or '.join(usable)} {prefix}storage"
            raise ValueError(f"{activations} {prefix}activations need {needed}, got {storage!r}")
        table_format = parse_storage(embeddings or weight_format.name, f"{prefix}embeddings")
        return cls(weight_format, table_format, usable[name])

    @property
    def has_nibbles(self) -> bool:
        return isinstance(self.linear_format, Int4DotFormat)

    @property
    def rounds_inputs(self) -> bool:
        """Whether linear layers multiply in integers, which is what calibration is for."""
        return self.linear_format.activations == IntegerLinear.activations

    @property
    def cache_type(self) -> str:
        """Of a KV cache. A float32 model keeps the very tokens that its source library gives."""
        return "float32" if self.weight_format is _FLOAT32 else "float16"

    def check_takes_data(self, prefix: str = "") -> None:
        if not self.rounds_inputs:
            raise ValueError(
                f"{prefix}data calibrates int8 activations, so it needs {prefix}activations int8, "
                f"got {self.linear_format.activations}"
            )

    def reshape_layers(self, graph: Graph) -> Graph:
        """The float32 graph with the layers that will be calibrated and stored."""
        if self.linear_format.activations == "float32":
            return graph
        if self.rounds_inputs:
            graph = unfold_sparse_convolutions(graph, INT8_DOT)
        return unfold_convolutions(graph, for_bfloat16=not self.rounds_inputs)

    def store_weights(
        self, graph: Graph, choices: Mapping[Value, LayerChoice] | None = None
    ) -> Graph:
        if self == Precision():
            return graph
        graph = narrow_attention(graph, self.linear_format.activations)
        formats = self.weight_format, self.table_format, self.linear_format
        return round_images(store_weights(graph, *formats, choices or {}))

    def float_layers(self, graph: Graph) -> tuple[str, ...]:
        """The layers of a stored graph that do not multiply in the type that was asked for."""
        wanted = self.linear_format.activations
        names = (
            node.layer
            for node in graph.all_nodes()
            if isinstance(node.op, WeightProduct) and node.op.activations != wanted
        )
        return tuple(dict.fromkeys(names))  # a grouped or reused layer has several products
