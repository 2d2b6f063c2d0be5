"""Small-world and scale-free patterns. All are symmetric, and include the diagonal."""

import math
from collections.abc import Sequence

import numpy as np

from blockwright.core.arguments import as_int, as_share
from blockwright.layout.geometry import BlockLike
from blockwright.layout.layout import Layout
from blockwright.layout.patterns.arguments import generator
from blockwright.layout.patterns.nodes import Ints, Nodes

# Bounded, because a node that is joined to all others has nowhere to move an edge to.
_REWIRE_ATTEMPTS = 32
# Nodes are attached one at a time in Python, so a million already take many seconds.
_MAX_ATTACHED_NODES = 2**20


def watts_strogatz(
    shape: Sequence[int], block: BlockLike, degree: int, rewire: float, *, seed: int | None = None
) -> Layout:
    """A ring of nodes, each joined to its `degree` nearest (an even number).

    Each edge then has the probability `rewire` of having one end moved to a random node.
    """
    nodes = Nodes.finest(shape, block)
    reach, rewire, rng = _half_degree(nodes, degree), as_share(rewire, "rewire"), generator(seed)
    first = np.repeat(np.arange(nodes.count), reach)
    second = (first + np.tile(np.arange(1, reach + 1), nodes.count)) % max(nodes.count, 1)
    return nodes.layout(first, _rewired(rng, first, second, nodes.count, rewire))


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

    `wrap` joins opposite edges of the square. A node has fewer than `degree` neighbours at an
    edge that does not wrap, or where the square is so small that two of them coincide.
    """
    nodes = Nodes.finest(shape, block)
    reach, rewire, rng = _half_degree(nodes, degree), as_share(rewire, "rewire"), generator(seed)
    first, second = _lattice(nodes.count, reach, wrap)
    return nodes.layout(first, _rewired(rng, first, second, nodes.count, rewire))


def barabasi_albert(
    shape: Sequence[int], block: BlockLike, links: int, *, seed: int | None = None
) -> Layout:
    """The first `links` nodes are all joined, and each later one joins `links` earlier ones.

    A node is chosen in proportion to the links it has, counting the one to itself.
    """
    nodes = Nodes.finest(shape, block)
    links = as_int(links, "links", 1, max(nodes.count, 1), str(nodes))
    if nodes.count > _MAX_ATTACHED_NODES:
        raise ValueError(f"{nodes}; barabasi_albert takes at most {_MAX_ATTACHED_NODES}")
    rng = generator(seed)
    links = min(links, nodes.count)
    later = nodes.count - links
    nodes.check_room(links * (links - 1) // 2 + later * links)

    # A node appears once for each of its links, so a uniform draw favours the well linked.
    tickets = np.empty(links * links + later * (2 * links + 1), np.int64)
    issued = links * links
    tickets[:issued] = np.repeat(np.arange(links), links)
    chosen = np.empty((later, links), np.int64)
    for node, targets in enumerate(chosen, start=links):
        targets[:] = _draw_distinct(rng, tickets[:issued], links)
        tickets[issued : issued + links] = targets
        tickets[issued + links : issued + 2 * links + 1] = node
        issued += 2 * links + 1
    core_first, core_second = np.triu_indices(links, 1)
    return nodes.layout(
        np.concatenate([core_first, np.repeat(np.arange(links, nodes.count), links)]),
        np.concatenate([core_second, chosen.ravel()]),
    )


def _half_degree(nodes: Nodes, degree: int) -> int:
    degree = as_int(degree, "degree", 0, max(nodes.count - 1, 0), str(nodes))
    if degree % 2:
        raise ValueError(f"degree must be even, as neighbours lie on both sides; got {degree}")
    nodes.check_room(nodes.count * degree // 2)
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
    own = np.arange(count)[:, None]
    row, col = own // side + down, own % side + across
    if wrap:
        # The last row may be short, and then so are the last columns.
        col %= np.minimum(count - own // side * side, side)
        row %= (count - col + side - 1) // side
    other = row * side + col
    inside = (col >= 0) & (col < side) & (other < count) & (other != own)
    first, second = np.broadcast_to(own, other.shape)[inside], other[inside]
    _, once = np.unique(_edge_keys(first, second, count), return_index=True)
    return first[once], second[once]


def _rewired(rng: np.random.Generator, first: Ints, second: Ints, count: int, share: float) -> Ints:
    """`second`, with about this share of its entries moved so as to make new edges."""
    second = second.copy()
    waiting = np.flatnonzero(rng.random(len(first)) < share)
    for _ in range(_REWIRE_ATTEMPTS):
        if len(waiting) == 0:
            break
        taken = np.sort(_edge_keys(first, second, count))
        ends = rng.integers(count, size=len(waiting))
        wanted, asker = np.unique(_edge_keys(first[waiting], ends, count), return_index=True)
        free = taken[np.searchsorted(taken, wanted) % len(taken)] != wanted
        granted = asker[free & (ends[asker] != first[waiting[asker]])]
        second[waiting[granted]] = ends[granted]
        waiting = np.delete(waiting, granted)
    return second


def _draw_distinct(rng: np.random.Generator, tickets: Ints, count: int) -> list[int]:
    """The first `count` different values met in drawing from `tickets` with replacement."""
    met: dict[int, None] = {}
    while len(met) < count:
        met.update(dict.fromkeys(tickets[rng.integers(len(tickets), size=2 * count)].tolist()))
    return list(met)[:count]
