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
from blockwright.program.passes.storage import InputChoice, store_weights
from blockwright.weights.base import WeightFormat
from blockwright.weights.table import activation_types, formats_for, parse_storage

_FLOAT32 = parse_storage("float32")


class Precision(NamedTuple):
    weight_format: WeightFormat = _FLOAT32
    table_format: WeightFormat = _FLOAT32
    linear_format: WeightFormat = _FLOAT32
    """It differs from `weight_format` only in the activations that it takes."""

    @classmethod
    def parse(
        cls, storage: str | None, embeddings: str | None, activations: str, prefix: str = ""
    ) -> "Precision":
        """`storage` defaults to `activations`, and `embeddings` to `storage`.

        Messages put `prefix` before the name of an argument.
        """
        storage = storage or activations
        activations = parse_dtype_name(activations, activation_types(), f"{prefix}activations")
        weight_format = parse_storage(storage, f"{prefix}storage")
        if weight_format.name not in (usable := formats_for(activations)):
            needed = f"{' or '.join(usable)} {prefix}storage"
            raise ValueError(f"{activations} {prefix}activations need {needed}, got {storage!r}")
        table_format = parse_storage(embeddings or storage, f"{prefix}embeddings")
        return cls(weight_format, table_format, usable[weight_format.name])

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
            graph = unfold_sparse_convolutions(graph, self.linear_format)
        # Winograd's method gains more on a larger window than bfloat16 does.
        return unfold_convolutions(graph, only_pointwise=not self.rounds_inputs)

    def store_weights(
        self, graph: Graph, choices: Mapping[Value, InputChoice] | None = None
    ) -> Graph:
        if self == Precision():
            return graph
        graph = narrow_attention(graph, self.linear_format.activations)
        return round_images(store_weights(graph, *self, choices or {}))

    def float_layers(self, graph: Graph) -> tuple[str, ...]:
        """The layers of a stored graph that do not multiply in the type that was asked for."""
        wanted = self.linear_format.activations
        return tuple(
            node.layer
            for node in graph.all_nodes()
            if isinstance(node.op, WeightProduct) and node.op.activations != wanted
        )
