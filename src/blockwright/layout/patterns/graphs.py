"""Small-world and scale-free patterns. All are symmetric, and include the diagonal."""

import math
from collections.abc import Sequence

import numpy as np

from blockwright.core.arguments import as_int, as_share
from blockwright.layout.geometry import BlockLike, Ints
from blockwright.layout.layout import Layout
from blockwright.layout.patterns.arguments import make_generator
from blockwright.layout.patterns.nodes import GraphNodes

# Bounded, because a node that is joined to all others has nowhere to move an edge to.
_REWIRE_ATTEMPTS = 32
# Nodes are attached one at a time in Python, so a million already take many seconds.
_MAX_ATTACHED_NODES = 2**20


def watts_strogatz(
    shape: Sequence[int], block: BlockLike, degree: int, rewire: float, *, seed: int | None = None
) -> Layout:
    """A small-world pattern: a ring of nodes, some of whose edges are moved at random.

    The pattern is a symmetric graph that includes the diagonal. It has one node for each block
    along the grid's shorter side, and the longer side is shared evenly among the nodes. So a
    1024x1024 matrix in 16x1 blocks has 64 nodes, and each edge is 16 blocks side by side.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        degree: How many of its nearest nodes each is joined to. It is even, and less than the
            number of nodes.
        rewire: The probability that an edge has one end moved to a random node.
        seed: The same seed gives the same layout under one version of NumPy. None gives a new one.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, `degree` is odd, or the layout would be too large.
    """
    nodes = GraphNodes.finest(shape, block)
    reach, rewire, rng = (
        _half_degree(nodes, degree),
        as_share(rewire, "rewire"),
        make_generator(seed),
    )
    first = np.repeat(np.arange(nodes.count), reach)
    second = (first + np.tile(np.arange(1, reach + 1), nodes.count)) % max(nodes.count, 1)
    return nodes.layout(first, _rewire_edges(rng, first, second, nodes.count, rewire))


def watts_strogatz_grid(
    shape: Sequence[int],
    block: BlockLike,
    degree: int,
    rewire: float,
    *,
    wrap: bool = True,
    seed: int | None = None,
) -> Layout:
    """As `watts_strogatz`, with the nodes set out row by row in the smallest square that fits.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        degree: How many of its nearest nodes each is joined to, which is even. A node has fewer at
            an edge that does not wrap, or where the square is so small that two of them coincide.
        rewire: The probability that an edge has one end moved to a random node.
        wrap: Whether opposite edges of the square are joined.
        seed: The same seed gives the same layout under one version of NumPy. None gives a new one.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, `degree` is odd, or the layout would be too large.
    """
    nodes = GraphNodes.finest(shape, block)
    reach, rewire, rng = (
        _half_degree(nodes, degree),
        as_share(rewire, "rewire"),
        make_generator(seed),
    )
    first, second = _lattice(nodes.count, reach, wrap)
    return nodes.layout(first, _rewire_edges(rng, first, second, nodes.count, rewire))


def barabasi_albert(
    shape: Sequence[int], block: BlockLike, links: int, *, seed: int | None = None
) -> Layout:
    """A scale-free pattern, in which a few nodes have many links.

    The first `links` nodes are all joined, and each later one joins `links` earlier ones. A node is
    chosen in proportion to the links that it has, counting the one to itself.

    The pattern is a symmetric graph that includes the diagonal. It has one node for each block
    along the grid's shorter side, and the longer side is shared evenly among the nodes.

    Args:
        shape: The matrix's `(out, in)`.
        block: The size of a block, as an int or `(rows, cols)`, from 1 to 128 a side.
        links: How many earlier nodes each new one joins, from 1 to the number of nodes.
        seed: The same seed gives the same layout under one version of NumPy. None gives a new one.

    Returns:
        The `Layout`.

    Raises:
        ValueError: A number is out of range, there are more than 2^20 nodes, or the layout would be
            too large.
    """
    nodes = GraphNodes.finest(shape, block)
    links = as_int(links, "links", 1, max(nodes.count, 1), str(nodes))
    if nodes.count > _MAX_ATTACHED_NODES:
        raise ValueError(f"{nodes}; barabasi_albert takes at most {_MAX_ATTACHED_NODES}")
    rng = make_generator(seed)
    links = min(links, nodes.count)
    later = nodes.count - links
    nodes.check_size(links * (links - 1) // 2 + later * links)

    # A node appears once for each of its links, so a uniform draw favours the well linked.
    endpoints = np.empty(links * links + later * (2 * links + 1), np.int64)
    filled = links * links
    endpoints[:filled] = np.repeat(np.arange(links), links)
    chosen = np.empty((later, links), np.int64)
    for node, targets in enumerate(chosen, start=links):
        targets[:] = _draw_distinct(rng, endpoints[:filled], links)
        endpoints[filled : filled + links] = targets
        endpoints[filled + links : filled + 2 * links + 1] = node
        filled += 2 * links + 1
    core_first, core_second = np.triu_indices(links, 1)
    return nodes.layout(
        np.concatenate([core_first, np.repeat(np.arange(links, nodes.count), links)]),
        np.concatenate([core_second, chosen.ravel()]),
    )


def _half_degree(nodes: GraphNodes, degree: int) -> int:
    degree = as_int(degree, "degree", 0, max(nodes.count - 1, 0), str(nodes))
    if degree % 2:
        raise ValueError(f"degree must be even, as neighbours lie on both sides; got {degree}")
    nodes.check_size(nodes.count * degree // 2)
    return degree // 2


def _edge_keys(first: Ints, second: Ints, count: int) -> Ints:
    """One number for each edge, the same whichever end comes first."""
    keys: Ints = np.minimum(first, second) * count + np.maximum(first, second)
    return keys


def _lattice(count: int, reach: int, wrap: bool) -> tuple[Ints, Ints]:
    """The edges from each node of a square along its `reach` shortest steps, each edge once."""
    if reach == 0:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    side, radius = math.isqrt(count - 1) + 1, math.isqrt(reach) + 1
    # Half the plane is enough, since an edge goes both ways.
    steps = [(dy, dx) for dy in range(radius + 1) for dx in range(-radius, radius + 1)]
    steps = sorted((s for s in steps if s > (0, 0)), key=lambda s: math.hypot(*s))
    down, across = np.array(steps[:reach]).T
    node = np.arange(count)[:, None]
    row, col = node // side + down, node % side + across
    if wrap:
        # The last row may be short, and then so are the last columns.
        col %= np.minimum(count - node // side * side, side)
        row %= (count - col + side - 1) // side
    other = row * side + col
    inside = (col >= 0) & (col < side) & (other < count) & (other != node)
    first, second = np.broadcast_to(node, other.shape)[inside], other[inside]
    _, once = np.unique(_edge_keys(first, second, count), return_index=True)
    return first[once], second[once]


def _rewire_edges(
    rng: np.random.Generator, first: Ints, second: Ints, count: int, share: float
) -> Ints:
    """`second`, with about this share of its entries moved so as to make new edges."""
    second = second.copy()
    waiting = np.flatnonzero(rng.random(len(first)) < share)
    for _ in range(_REWIRE_ATTEMPTS):
        if len(waiting) == 0:
            break
        taken = np.sort(_edge_keys(first, second, count))
        ends = rng.integers(count, size=len(waiting))
        wanted, claimant = np.unique(_edge_keys(first[waiting], ends, count), return_index=True)
        free = taken[np.searchsorted(taken, wanted) % len(taken)] != wanted
        granted = claimant[free & (ends[claimant] != first[waiting[claimant]])]
        second[waiting[granted]] = ends[granted]
        waiting = np.delete(waiting, granted)
    return second


def _draw_distinct(rng: np.random.Generator, endpoints: Ints, count: int) -> list[int]:
    """The first `count` different values met in drawing from `tickets` with replacement."""
    distinct: dict[int, None] = {}
    while len(distinct) < count:
        distinct.update(
            dict.fromkeys(endpoints[rng.integers(len(endpoints), size=2 * count)].tolist())
        )
    return list(distinct)[:count]
