"""The paged cache and its attention, against dense attention in float64."""

import numpy as np
import pytest
from integer_builds import build_that_runs_here
from layout_cases import normal

from blockwright.cpu.common.launch import Machine
from blockwright.jit import native_pool
from blockwright.program.graph import Graph, Node, Type, Value
from blockwright.program.operators import PagedAttention, StorePages
from blockwright.program.operators.paged import cache_type
from blockwright.runtime.engine import Engine
from blockwright.runtime.plan import Plan

TABLE = np.array([[7, 0, 5, 2, 9, 8], [3, 1, -1, -1, -1, -1]])
LENGTHS = 330, 70


def run(op, dtype, isa, q, k, v, owners, positions, asked, visible=None, bias=None):
    """Store all the tokens in a cache that holds NaN, and attend with those that are `asked`."""
    kept = cache_type(dtype, 10, len(k), k.shape[2], v.shape[2])
    cache = np.full(kept.nbytes, -1, np.int8).view(dtype).reshape(kept.dims)
    arrays = [cache, k[None], v[None], TABLE, owners, positions]
    arrays += [q[None, :, asked], owners[asked], positions[asked], visible, bias]
    values = [None if x is None else Value(Type(x.dtype.name, x.shape)) for x in arrays]
    stored = Node(StorePages(), values[:6]).outputs[0]
    result = Node(op, [values[6], stored, values[3], *values[7:]]).outputs
    graph, given = Graph(tuple(filter(None, values)), result), [x for x in arrays if x is not None]
    plan = Plan(graph, Machine(build_that_runs_here(isa), native_pool.shared_pool(), 2))
    (found,) = Engine(2).run(plan, list(map(np.ascontiguousarray, given))).results
    reference = op.reference(arrays[6], StorePages().reference(*arrays[:6]), TABLE, *arrays[7:])
    return found[0], reference[0]


def attend_densely(op, q, k, v, owners, positions, allowed, bias):
    k, v = (x.astype(float).repeat(len(q) // len(k), 0) for x in (k, v))
    scores, behind = q @ k.mT * op.scale, positions[:, None] - positions
    scores = np.tanh(scores / op.softcap) * op.softcap if op.softcap else scores
    scores += 0 if bias is None else bias.take(behind, 1, mode="clip")
    is_seen = (owners[:, None] == owners) & (behind >= 0) & (behind < (op.window or 1000))
    weights = np.exp(np.where(is_seen & allowed[:, positions], scores, -np.inf))
    return weights / weights.sum(2, keepdims=True) @ v


@pytest.mark.parametrize(
    ("isa", "dtype", "heads", "sizes", "options"),
    [
        ("host", "float32", (6, 2), (64, 64), {}),
        ("host", "float16", (8, 1), (20, 36), {"window": 100}),
        ("host", "int8", (2, 2), (80, 80), {"softcap": 2.0, "is_masked": True}),
        ("avx2", "float16", (3, 1), (32, 7), {"is_masked": True}),
        ("generic", "int8", (2, 1), (8, 8), {"window": 1}),
    ],
    ids=str,
)
def test_any_tokens_attend_to_their_own_sequence(isa, dtype, heads, sizes, options):
    options, count = dict(options), sum(LENGTHS)
    owners, positions = np.repeat([0, 1], LENGTHS), np.r_[: LENGTHS[0], : LENGTHS[1]]
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    q, k, v = (normal(n, count, size, seed=i).astype("f") for i, (n, size) in enumerate(shapes))
    allowed, words, bias = np.ones((count, 384), bool), None, None
    if options.pop("is_masked", False):
        allowed, bias = (
            np.random.default_rng(0).random(allowed.shape) < 0.7,
            normal(heads[0], 9).astype("f"),
        )
        allowed[:, 0] = True
        words = np.packbits(allowed, 1, "little").view(np.int64)
    op = PagedAttention(sizes[0] ** -0.5, sizes[1], **options)
    wanted = attend_densely(op, q, k, v, owners, positions, allowed, bias)
    results = []
    for asked in np.r_[250:count], np.array([329, 399, 256]):
        visible = None if words is None else words[asked]
        found, reference = run(op, dtype, isa, q, k, v, owners, positions, asked, visible, bias)
        tolerance = {"float32": 1e-5, "float16": 2e-3, "int8": 0.04}[dtype]
        np.testing.assert_allclose(found, wanted[:, asked], atol=tolerance)
        np.testing.assert_allclose(found, reference, atol=1e-3 if dtype == "int8" else 1e-5)
        results.append(found)
    np.testing.assert_array_equal(results[0][:, asked - 250], results[1])


def test_a_token_that_the_table_does_not_place_touches_nothing():
    owners = np.array([0, -1, 2, 1, 0, 0, 2**62])
    positions = np.array([0, 0, 0, 200, -1, 2**62, 0])
    q, k, v = normal(3, 1, 7, 16).astype("f")
    owners[3] = 5
    found, _ = run(
        PagedAttention(1.0, 16), "float32", "host", q, k, v, owners, positions, np.r_[:7]
    )
    np.testing.assert_allclose(found[0, 0], v[0, 0], rtol=1e-6)
    assert not found[0, 1:].any()
