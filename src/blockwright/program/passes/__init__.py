"""Optimisations that run once, at export. Each pass takes a graph and returns a new one.

`run_passes` below applies them in order, and `rewriting.py` has the two walks that they use.
Those that narrow a program (`unfold_convolutions`, `narrow_attention` and `store_weights`) run
later, after export has checked it in float32. Dead code needs no pass, since a graph holds only
what its outputs use.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node
from blockwright.program.passes import attention, fusion, hoisting, products, storage
from blockwright.program.passes.rewriting import rewrite_graph


def run_passes(graph: Graph, *, consumes: bool = False) -> Graph:
    """A graph that it `consumes` loses each weight as that is packed, and cannot be used again."""

    def optimise_bodies(builder: GraphBuilder, node: Node, operands: list[object]) -> object:
        bodies = {name: run_passes(body) for name, body in node.op.bodies.items()}
        return builder.add_all(replace(node.op, **bodies), *operands)  # type: ignore[arg-type]

    graph = rewrite_graph(graph, optimise_bodies)
    passes: tuple[Callable[[Graph], Graph], ...] = (
        attention.fuse_attention,
        attention.drop_open_masks,
        partial(products.pack_weights, consumes=consumes),
        products.fuse_epilogues,
        hoisting.hoist_slices,
        products.merge_siblings,
        storage.share_tables,
        fusion.fuse_rows,
    )
    for apply in passes:
        graph = apply(graph)
    return graph
