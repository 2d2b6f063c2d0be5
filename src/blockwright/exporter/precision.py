"""The types in which an exported program stores its weights, and multiplies."""

from typing import NamedTuple

from blockwright.cpu.common import dtypes
from blockwright.cpu.packed import STORAGE_TYPES
from blockwright.jit.scalars import Scalar, f32, q8
from blockwright.program.graph import Graph
from blockwright.program.passes.integers import use_integer_arithmetic
from blockwright.program.passes.storage import narrow_weights


class Precision(NamedTuple):
    weights: Scalar = f32
    embeddings: Scalar = f32
    activations: Scalar = f32

    @classmethod
    def named(
        cls, storage: str | None, embeddings: str | None, activations: str, prefix: str = ""
    ) -> "Precision":
        """Weights follow the activations, and embeddings the weights, unless they are given."""
        of_activations = dtypes.parse_scalar(activations, (f32, q8), f"{prefix}activations")
        of_weights = dtypes.parse_scalar(
            storage := storage or activations, STORAGE_TYPES, f"{prefix}storage"
        )
        if of_activations is q8 and of_weights is not q8:
            raise ValueError(f"int8 {prefix}activations need int8 {prefix}storage, got {storage!r}")
        of_tables = dtypes.parse_scalar(embeddings or storage, STORAGE_TYPES, f"{prefix}embeddings")
        return cls(of_weights, of_tables, of_activations)

    def applied(self, graph: Graph) -> Graph:
        if self != Precision():
            graph = narrow_weights(graph, self.weights, self.embeddings)
        return use_integer_arithmetic(graph) if self.activations is q8 else graph
