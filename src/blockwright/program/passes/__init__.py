"""What is decided once, at export. Dead code needs no pass: a graph holds only what it uses."""

from dataclasses import replace

from blockwright.program.build.builder import GraphBuilder
from blockwright.program.graph import Graph, Node
from blockwright.program.passes import fusion, hoisting, products, storage
from blockwright.program.passes.rewriting import rewrite_graph

_IN_ORDER = (
    products.pack_weights,
    products.fuse_epilogues,
    hoisting.hoist_slices,
    products.merge_siblings,
    storage.share_tables,
    fusion.fuse_rows,
)


def run_passes(graph: Graph) -> Graph:
    def with_bodies(builder: GraphBuilder, node: Node, operands: list[object]) -> object:
        bodies = {name: run_passes(body) for name, body in node.op.bodies.items()}
        return builder.add_all(replace(node.op, **bodies), *operands)  # type: ignore[arg-type]

    graph = rewrite_graph(graph, with_bodies)
    for apply in _IN_ORDER:
        graph = apply(graph)
    return graph
