"""Attention's products on their own, with the scores stored as in `softmax`.

They take whole blocks, full or partial. What lies outside the mask is written as zeros and ignored
when read. The features number `head_dim`.
"""

from dataclasses import dataclass

from blockwright.core.integers import round_up
from blockwright.cpu.attention.arguments import AttentionSpec, Job, Keys, padded_size
from blockwright.cpu.attention.products import Chunks, Factors, multiply, next_block
from blockwright.cpu.attention.rows import Rows, Seen, by_key
from blockwright.cpu.attention.tiles import AttentionTile
from blockwright.cpu.sparse.arguments import Matrix
from blockwright.jit.builder import Builder
from blockwright.jit.pointers import CACHE_LINE
from blockwright.jit.values import Value
from blockwright.layout.geometry import Pair

BLOCKS, BY_QUERY, BY_KEY = range(3)
_QUERIES, _BLOCK, _KEYS = range(3)


@dataclass(frozen=True)
class _Step:
    form: AttentionSpec
    tile: AttentionTile

    @property
    def name(self) -> str:
        return f"{type(self).__name__.lower()}_{self.form.name}"

    def scratch(self, block: Pair) -> list[int]:
        (queries, keys), width, size = block, self.tile.width, self.form.head_dim
        return [
            max(Chunks.room(width, queries, size), queries * padded_size(size, self.form.real)),
            keys * round_up(queries, width),
            keys * size + CACHE_LINE,
        ]

    def _read(self, stored: Matrix, keys: Keys, count: Value, to: Matrix) -> None:
        with count.k.loop(keys.count, name="read") as key:
            to.at(key).store(stored.at(key).load_first(count, self.tile.width))


class Score(_Step):
    """blocks = scale by_query @ by_key.T. A task is `share` block rows of one head."""

    def emit(self, k: Builder) -> None:
        job, width, size = Job(k, self.form), self.tile.width, self.form.head_dim
        q, scores = Chunks(k, job.area(_QUERIES), width, size), Matrix(job.area(_BLOCK), width)
        with job.row_tasks() as (head, row):
            queries, all_keys = job.queries(row), job.matrix(BY_KEY, job.key_head(head))
            q.fill(job.matrix(BY_QUERY, head), queries)
            with job.key_blocks(head, row) as keys:
                rows = job.plain_block(all_keys, keys, size, job.area(_KEYS))
                ahead = next_block(job, all_keys, keys, size)
                with k.loop(job.plan.block_queries, step=width, name="chunk") as start:
                    with k.when(start < queries.count):
                        factors = Factors(rows.start, size, 1, q[start], size)
                        multiply(job, self.tile, factors, (0, keys.count), scores, ahead=ahead)
                    stored = job.stored_block(BLOCKS, head, keys, start)
                    inside = k.first_lanes((queries.count - start).at_least(0), width)
                    with k.loop(job.plan.block_keys, name="write") as key:
                        score = scores.at(key).load(width) * job.number(job.plan.scale)
                        score = score.where(inside & (key < keys.count), 0)
                        stored.at(key).store_first(job.plan.block_queries - start, score)


class Mix(_Step):
    """by_query = scale blocks @ by_key. A task is `share` block rows of one head."""

    def emit(self, k: Builder) -> None:
        job, width, size = Job(k, self.form), self.tile.width, self.form.head_dim
        out, weights = Chunks(k, job.area(_QUERIES), width, size), Matrix(job.area(_BLOCK), width)
        with job.row_tasks() as (head, row):
            queries, values = job.queries(row), job.matrix(BY_KEY, job.key_head(head))
            out.clear(queries)
            with job.key_blocks(head, row) as keys:
                rows = job.plain_block(values, keys, size, job.area(_KEYS))
                ahead = next_block(job, values, keys, size)
                with k.loop(queries.count, step=width, name="chunk") as start:
                    stored = job.stored_block(BLOCKS, head, keys, start)
                    self._read(stored, keys, queries.count - start, weights)
                    factors = Factors(rows.start, 1, size, weights, keys.count)
                    multiply(job, self.tile, factors, (0, size), out[start], adds=True, ahead=ahead)
            with k.loop(queries.count, step=width, name="finish") as start:
                out.change(start, lambda total: total * job.number(job.plan.scale))
            out.drain(job.matrix(BY_QUERY, head), queries)


class MixTransposed(_Step):
    """by_key = scale blocks.T @ by_query, as `Job.key_head_tasks` describes."""

    def emit(self, k: Builder) -> None:
        job, tile = Job(k, self.form), self.tile
        with job.key_head_tasks(BY_KEY) as (head, row, (sums,)):
            queries = job.queries(row)
            rows = Rows(job, tile, job.area(_QUERIES), queries, self.form.head_dim)
            rows.fill(job.matrix(BY_QUERY, head), job.number(job.plan.scale))
            with job.key_blocks(head, row) as keys:
                seen = Seen(k, tile.width, keys)
                with k.loop(queries.count, step=tile.width, name="chunk") as start:
                    stored = job.stored_block(BLOCKS, head, keys, start)
                    weights = by_key(job, tile, job.area(_BLOCK), start)
                    self._read(stored, keys, queries.count - start, weights)
                    seen.note(start, 0, keys.count)
                rows.add_product(job.area(_BLOCK), seen, sums.from_(keys.first))
