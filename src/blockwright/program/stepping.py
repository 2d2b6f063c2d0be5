"""From a model's graph on whole texts to the entries that generate, with a paged KV cache.

The entry `step` takes tokens of any sequences, laid end to end, with each one's position. It is the
model's own graph at a batch of one, with three changes. Wherever that counts along the tokens, it
reads the positions. Attention stores its keys and values in pages, and reads them from there. And
only the wanted tokens reach the last layer. Any other operator must treat each token alone.

An encoder-decoder also gets the entry `encode`, which runs the encoder on one input, and stores the
keys and values that its decoder attends to.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from blockwright.program import operators as ops
from blockwright.program.build.builder import GraphBuilder
from blockwright.program.definition import LARGEST_SIZE, Definition
from blockwright.program.graph import Graph, Node, Operator, Type, Value, constant, require
from blockwright.program.mask_reading import compute_scores_added, read_relative, sample_rows
from blockwright.program.notes import MASK
from blockwright.program.operators.paged import cache_type
from blockwright.program.passes.rewriting import rewrite_graph
from blockwright.program.sizes import Shape, evaluate, names_in, product, size_named
from blockwright.program.uniform import reduces

STEP, ENCODE = "step", "encode"
DECODER_IDS = "decoder_input_ids"
PAGES = "pages"
"""The size that says how many pages each cache has."""
CACHE, SOURCE_CACHE = "cache_", "source_cache_"
"""How the buffers' names begin."""

_TRIED_SOURCE = 8


def _integers(*names: str) -> Value:
    return Value(Type("int64", tuple(map(size_named, names))))


def _without_repeats(x: Value) -> Value:
    """The heads of keys or values from before a model repeated them for each group of queries."""
    if isinstance(x.op, ops.Reshape) and isinstance((wide := x.operands[0]).op, ops.Expand):
        inner = wide.operands[0]
        if len(inner.shape) == 5 and inner.shape == (*wide.shape[:2], 1, *x.shape[2:]):
            return Node(ops.Reshape((*inner.shape[:2], *x.shape[2:])), [inner]).outputs[0]
    # A single head is expanded in place.
    is_single = isinstance(x.op, ops.Expand) and x.operands[0].shape == (
        x.shape[0],
        1,
        *x.shape[2:],
    )
    return x.operands[0] if is_single else x


def _make_entry(
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    caches: Mapping[str, tuple[Value, Value]],
    ranges: Mapping[str, tuple[int, int]],
) -> Definition:
    """`caches` has each buffer before and after."""
    given = {**inputs, **{name: old for name, (old, _) in caches.items()}}
    results = {**outputs, **{name: new for name, (_, new) in caches.items()}}
    names = {name for value in given.values() for size in value.shape for name in names_in(size)}
    limits = {name: ranges.get(name, (1, LARGEST_SIZE)) for name in sorted(names)}
    graph = Graph(tuple(given.values()), tuple(results.values()))
    return Definition(graph, tuple(given), tuple(results), limits, state=tuple(caches))


class _Deriver:
    def __init__(self, definition: Definition, cache: str) -> None:
        self.old, self.b, self.dtype = definition, GraphBuilder(), cache
        self.given = dict(zip(definition.input_names, definition.graph.inputs, strict=True))
        self.ids = self.given[DECODER_IDS if DECODER_IDS in self.given else "input_ids"]
        self.batch, self.length = self.ids.shape
        require(str(self.length) in definition.ranges, "the length of its texts is fixed")
        self.at_one: dict[str, Any] = {name: size_named(name) for name in definition.ranges}
        self.at_one[str(self.batch)] = 1
        tokens = str(self.length)
        self.inputs = {name: _integers(tokens) for name in ("token_ids", "positions", "owners")}
        self.inputs |= {
            "table": _integers("sequences", "width"),
            "visible": _integers("masked_tokens", "masked_width"),
            "wanted": _integers("rows"),
        }
        if DECODER_IDS in self.given:
            self.inputs["source_table"] = _integers("sequences", "source_width")
            self.inputs["source_ends"] = _integers(tokens)
        self.caches: dict[str, tuple[Value, Value]] = {}
        self.sources: dict[str, tuple[Value, Value]] = {}
        """The old keys and values that each cache of the encoder's holds."""
        self.new: dict[Value | None, Value | None] = {}
        self.obstacles: dict[Value | None, str] = {}
        self._masks: dict[Value | None, np.ndarray] = {None: np.zeros((1, 1, 1), np.float32)}
        self.longest = definition.ranges[tokens][1]
        self.rows = sample_rows(self.longest)

    def _token_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if str(self.length) in names_in(size)]

    def _scores_added(self, mask: Value | None) -> np.ndarray:
        if mask is not None and mask not in self._masks:
            sizes = {name: min(_TRIED_SOURCE, most) for name, (_, most) in self.old.ranges.items()}
            sizes |= {str(self.batch): 1, str(self.length): self.longest}
            inputs = {
                value: np.ones(value.type.bind_sizes(sizes).dims, value.dtype)
                if name == MASK
                else None
                for name, value in self.given.items()
            }
            self._masks[mask] = compute_scores_added(mask, inputs, sizes, self.length, self.rows)
        return self._masks[mask]

    def _add_cache(self, k: Value, v: Value) -> Value:
        return Value(cache_type(self.dtype, size_named(PAGES), k.shape[1], k.shape[3], v.shape[3]))

    def _attend(self, op: ops.Attention, node: Node) -> Value:
        old: list[Any] = list(node.inputs)
        require(op.pattern is None and old[4] is None, "its attention has a pattern or slopes")
        q, k, v = map(self.new.get, old[:3])
        require(q, self.obstacles.get(old[0], "its queries are not the decoder's"))
        given, added = self.inputs, self._scores_added(old[3])
        if DECODER_IDS in self.given and old[1].shape[2] != self.length:
            require(not (added.any() or op.causal), "its attention to the encoder has a mask")
            name, sides = (
                f"{SOURCE_CACHE}{len(self.sources)}",
                tuple(map(_without_repeats, old[1:3])),
            )
            cache = self._add_cache(*sides)
            self.caches[name], self.sources[name] = (cache, cache), (sides[0], sides[1])
            source = given["source_table"], given["owners"], given["source_ends"], None, None
            return self.b.add(
                ops.PagedAttention(op.scale, old[2].shape[3], None, op.softcap), q, cache, *source
            )
        if k is None or v is None:
            raise ValueError(self.obstacles[old[1 if k is None else 2]])
        window, bias = read_relative(added, self.rows, is_causal=op.causal)
        k, v = _without_repeats(k), _without_repeats(v)
        cache, tables = self._add_cache(k, v), (given["table"], given["owners"], given["positions"])
        stored = self.b.add(ops.StorePages(), cache, k, v, *tables)
        self.caches[f"{CACHE}{len(self.caches) - len(self.sources)}"] = cache, stored
        biases = None if bias is None else constant(bias.repeat(old[0].shape[1] // len(bias), 0))
        paged = ops.PagedAttention(op.scale, old[2].shape[3], window, op.softcap)
        return self.b.add(paged, q, stored, *tables, given["visible"], biases)

    def _keeps_tokens_apart(self, op: Operator, shapes: list[Shape], result: Shape) -> bool:
        axes = [self._token_axes(shape) for shape in shapes]
        if not (own := self._token_axes(result)):
            return not any(axes) and not (
                isinstance(op, ops.SizeOf) and self._token_axes((op.size,))
            )
        if [result[axis] for axis in own] != [self.length]:
            return False
        if isinstance(op, ops.Reshape):
            return product(shapes[0][axes[0][0] + 1 :]) == product(result[own[0] + 1 :])
        if isinstance(op, ops.Slice | ops.Concat):
            return own != [op.axis] and not any(op.axis in one for one in axes)
        if isinstance(op, ops.Gather | ops.MatMul):
            return not axes[isinstance(op, ops.MatMul)] and len(shapes[0]) - 1 not in axes[0]
        if isinstance(op, ops.Linear | ops.CumSum | ops.Sort) or reduces(op):
            return not any(len(shape) - 1 in one for shape, one in zip(shapes, axes, strict=True))
        return isinstance(op, ops.Elementwise | ops.Fused | ops.Expand | ops.Transpose)

    def _apply(self, node: Node) -> tuple[Value, ...]:
        b, op, positions = self.b, node.op.bind_sizes(self.at_one), self.inputs["positions"]
        if isinstance(op, ops.Attention) and node.outputs[0].shape[2] == self.length:
            return (self._attend(op, node),)
        operands: list[Any] = [
            x if x is None or x.array is not None else self.new.get(x) for x in node.inputs
        ]
        if op == ops.Iota(self.length):
            return (positions,)
        if missing := [x for x, new in zip(node.inputs, operands, strict=True) if x and not new]:
            raise _UnavailableError(self.obstacles.get(missing[0], "it needs the encoder's input"))
        shapes = [x.shape for x in operands if x]
        if (
            isinstance(op, ops.Slice)
            and op.count == self.length
            and not self._token_axes(shapes[0])
        ):
            places = b.apply("add", b.apply("mul", positions, op.step), b.as_value(op.start))
            rows = b.add(ops.Gather(), b.move_axis(operands[0], op.axis, 0), places, None)
            return (b.move_axis(rows, 0, op.axis),)
        result = tuple(evaluate(size, self.at_one) for size in node.outputs[0].shape)
        if not self._keeps_tokens_apart(op, shapes, result):
            raise _UnavailableError(f"its {op.name} in {node.layer!r} works across the tokens")
        return b.add_all(op, *operands)

    def _keep_wanted(self, y: Value) -> Value:
        """`y` for the wanted tokens. They are picked before the last linear layer, if near."""
        b, node = self.b, y.node
        varying = [x for x in y.operands if x and self._token_axes(x.shape)]
        is_local = isinstance(y.op, ops.Linear | ops.Elementwise | ops.Fused)
        if (
            node is None
            or not is_local
            or len(varying) != 1
            or varying[0].shape[:-1] != y.shape[:-1]
        ):
            return self._pick(y)
        x = (
            self._pick(varying[0])
            if isinstance(y.op, ops.Linear)
            else self._keep_wanted(varying[0])
        )
        sizes: dict[str, Any] = self.at_one | {str(self.length): size_named("rows")}
        b.layer, op = node.layer, node.op.bind_sizes(sizes)
        return b.add(op, *(x if one is varying[0] else one for one in node.inputs))

    def _pick(self, x: Value) -> Value:
        rows = self.b.add(ops.Gather(), self.b.reshape(x, x.shape[1:]), self.inputs["wanted"], None)
        return self.b.reshape(rows, (1, *rows.shape))

    def step(self) -> Definition:
        b, logits = self.b, self.old.graph.outputs[0]
        require(logits.shape[:-1] == self.ids.shape, "its output is not a row for each token")
        self.new[self.ids] = b.reshape(self.inputs["token_ids"], (1, self.length))
        for name, fill in {MASK: 1, "token_type_ids": 0}.items():
            if name in self.given and DECODER_IDS not in self.given:
                self.new[self.given[name]] = b.expand(b.as_value(fill), (1, self.length))
        for node in Graph(self.old.graph.inputs, (logits,)).nodes:
            b.layer = node.layer
            try:
                self.new.update(zip(node.outputs, self._apply(node), strict=False))
            except _UnavailableError as error:
                self.obstacles.update(dict.fromkeys(node.outputs, str(error)))
        if (found := self.new.get(logits)) is None:
            raise ValueError(self.obstacles[logits])
        require(len(self.caches) > len(self.sources), "no attention was found in it")
        wanted = self._keep_wanted(found)
        return _make_entry(
            self.inputs, {"logits": b.reshape(wanted, wanted.shape[1:])}, self.caches, {}
        )

    def encode(self) -> Definition:
        b, sides = GraphBuilder(), [side for pair in self.sources.values() for side in pair]
        given = {name: value for name, value in self.given.items() if name != DECODER_IDS}
        encoder = Graph(tuple(given.values()), tuple(sides))
        require(self.ids not in encoder.users, "its encoder reads the decoder's tokens")
        encoder = rewrite_graph(encoder.bind_sizes(self.at_one), lambda *_: None)
        inputs = dict(zip(given, encoder.inputs, strict=True))
        count = encoder.outputs[0].shape[2]
        inputs |= {
            "owners": Value(Type("int64", (count,))),
            "table": _integers("sequences", "width"),
        }
        tables, caches = (inputs["table"], inputs["owners"], b.add(ops.Iota(count))), {}
        for name, k, v in zip(
            self.sources, encoder.outputs[::2], encoder.outputs[1::2], strict=True
        ):
            cache = self._add_cache(k, v)
            caches[name] = cache, b.add(ops.StorePages(), cache, k, v, *tables)
        return _make_entry(inputs, {}, caches, self.old.ranges)


class _UnavailableError(Exception):
    """A value has no form in the step. That matters only if the logits need it."""


def derive_entries(definition: Definition, cache: str) -> dict[str, Definition]:
    """`cache` is its dtype. A `ValueError` says why the model cannot be run in steps."""
    deriver = _Deriver(definition, cache)
    step = deriver.step()
    return {STEP: step, ENCODE: deriver.encode()} if deriver.sources else {STEP: step}


def with_cache_type(entries: Mapping[str, Definition], dtype: str) -> dict[str, Definition]:
    """The same entries, on caches of another dtype."""
    step, types = entries[STEP], {}
    names: dict[Value | None, str] = dict(
        zip(
            step.graph.inputs + step.graph.outputs,
            step.input_names + step.output_names,
            strict=True,
        )
    )
    for node in step.graph.nodes:
        if isinstance(node.op, ops.PagedAttention) and (name := names.get(node.inputs[1])):
            q, (pages, heads, _) = node.outputs[0].operands[0], step.inputs[name].shape
            types[name] = cache_type(dtype, pages, heads, q.shape[3], node.op.value_size)

    def retype(entry: Definition) -> Definition:
        inputs = tuple(Value(types.get(name, given)) for name, given in entry.inputs.items())
        outputs = entry.graph.evaluate(inputs, lambda node, x: Node(node.op, x, node.layer).outputs)
        return replace(entry, graph=Graph(inputs, outputs))

    return {name: retype(entry) for name, entry in entries.items()}
