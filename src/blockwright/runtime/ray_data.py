"""Running a program over a Ray Data set, on a pool of workers that each load it once.

A batch's results depend on nothing but its rows, so Ray may run it again when a worker dies.
"""

import logging
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.runtime import arguments
from blockwright.runtime.program import Outputs, Program, assemble
from blockwright.runtime.ray_cluster import import_ray

_BATCHES_IN_A_TASK = 8  # enough to sort by length, and few enough to share out
_TASK_BYTES = 16 << 20


class _Worker:
    def __init__(self, stored: Sequence[Any], batch_size: int, columns: Sequence[str] = ()) -> None:
        ray = import_ray()
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        # The weights stay in the node's shared memory, once for all its workers.
        self.program = assemble(*ray.get(stored[0]), threads=max(int(cpus), 1))
        self.batch_size, self.columns = batch_size, columns


def _column(parts: Sequence[Any]) -> np.ndarray:
    if all(isinstance(own, str | float) for own in parts):
        return np.array(parts)
    if all(isinstance(own, np.ndarray) and own.shape == parts[0].shape for own in parts):
        return np.stack(parts)
    return np.fromiter(parts, object, len(parts))


def _nested(cell: Any) -> Any:
    """A list of lists comes as an array of arrays."""
    is_boxed = isinstance(cell, np.ndarray) and cell.dtype == object
    return [_nested(own) for own in cell] if is_boxed else cell


class _Scorer(_Worker):
    def _items(self, batch: Mapping[str, np.ndarray]) -> Iterator[Any]:
        inputs = self.program.inputs.items()
        for row in zip(*(batch[name] for name in self.columns), strict=True):
            if self.program._definition.tokenizer is not None and np.ndim(row[0]) == 0:
                if not all(isinstance(own, str) for own in row):
                    raise ValueError(f"a row of {', '.join(self.columns)} is {row!r}, and not text")
                yield row
            else:
                pairs = zip(row, inputs, strict=True)
                yield tuple(
                    arguments.as_array(_nested(own), name, kind.dtype, is_lenient=True)
                    for own, (name, kind) in pairs
                )

    def __call__(self, table: Any) -> Any:
        """Only the inputs leave Arrow. NumPy would round a column of integers that has a gap."""
        blocks = import_ray("ray.data.block").BlockAccessor
        batch = blocks.for_block(table).to_numpy(list(self.columns))
        results = self.program.map(self._items(batch), batch_size=self.batch_size)
        if rows := [self.program.answer(own) | own for own in results]:
            added = blocks.batch_to_arrow_block(
                {name: _column([row[name] for row in rows]) for name in rows[0]}
            )
            for name, column in zip(added.column_names, added.columns, strict=True):
                while name in table.column_names:  # such as the true labels
                    name = f"predicted_{name}"
                table = table.append_column(name, column)
        return table


def _table_of(chunks: list[bytes]) -> Any:
    arrow = import_ray("pyarrow")
    return arrow.table({"chunk": arrow.array(chunks, arrow.large_binary())})


class _ChunkRunner(_Worker):
    """Each row is a pickled run of items. An error is a result, so those before it are kept."""

    def __call__(self, table: Any) -> Any:
        done = []
        for chunk in table["chunk"].to_pylist():
            (before, items), results, failure = pickle.loads(chunk), [], None
            try:
                for outputs in self.program._map(map(pickle.loads, items), self.batch_size, before):
                    results.append(outputs)
            except (ValueError, TypeError, MemoryError) as error:
                failure = error
            done.append(pickle.dumps((results, failure)))
        return _table_of(done)


def _running_ray() -> Any:
    ray = import_ray()
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running; use blockwright.runtime.local_ray, or ray.init")
    return ray


def _mapped(
    dataset: Any,
    kind: type,
    rows: int,
    threads: int,
    workers: int | None,
    program: Program,
    *settings: Any,
) -> Any:
    ray, data = _running_ray(), import_ray("ray.data")
    nodes = [int(own["Resources"].get("CPU", 0)) for own in ray.nodes() if own["Alive"]]
    if threads > max(nodes) > 0:
        raise ValueError(
            f"a worker would need {threads} CPUs, but the largest node has {max(nodes)}"
        )
    if workers is not None and workers > (room := sum(cpus // threads for cpus in nodes)):
        raise ValueError(f"{workers} workers were asked for, but the cluster has room for {room}")
    pool = (
        data.ActorPoolStrategy(min_size=1)
        if workers is None
        else data.ActorPoolStrategy(size=workers)
    )
    return dataset.map_batches(
        kind,
        # In a list, or Ray would fetch it and copy it into each worker's arguments.
        fn_constructor_args=([ray.put(program.disassemble())], *settings),
        batch_size=rows,
        batch_format="pyarrow",
        compute=pool,
        num_cpus=threads,
    )


def map_dataset(
    program: Program,
    dataset: Any,
    *,
    columns: Sequence[str] | None = None,
    batch_size: int = 32,
    threads: int = 1,
    workers: int | None = None,
) -> Any:
    """A `ray.data.Dataset` with the rows of `dataset`, and each one's outputs and answer added.

    `columns` are one or two of text, or one for each input; by default, those named as the inputs.
    Ray gives each worker `threads` CPUs, and unless `workers` is given, starts as many as help.
    """
    if not isinstance(program, Program):
        raise TypeError(
            f"program must come from blockwright.runtime.load, got {type(program).__name__}"
        )
    if not isinstance(dataset, import_ray("ray.data").Dataset):
        raise TypeError(f"dataset must be a ray.data.Dataset, got {type(dataset).__name__}")
    as_int(batch_size, "batch_size", 1), as_int(threads, "threads", 1)
    workers = None if workers is None else as_int(workers, "workers", 1)
    names = (
        [columns]
        if isinstance(columns, str)
        else list(program.inputs if columns is None else columns)
    )
    takes_text = program._definition.tokenizer is not None
    if len(names) != len(program.inputs) and not (takes_text and len(names) in (1, 2)):
        raise ValueError(
            f"columns has {len(names)} names, but the program takes {program._definition.signature}"
        )
    _running_ray()
    if (known := dataset.columns()) is not None and (missing := set(names) - set(known)):
        raise ValueError(f"the data set has no column {min(missing)!r}; give columns, from {known}")
    return _mapped(
        dataset,
        _Scorer,
        _BATCHES_IN_A_TASK * batch_size,
        threads,
        workers,
        program,
        batch_size,
        names,
    )


def _chunks(items: Iterable[Any], size: int) -> Iterator[bytes]:
    """Items before one that cannot be read still come."""
    before, held, held_bytes = 0, list[bytes](), 0
    try:
        for item in items:
            held.append(pickle.dumps(item))
            held_bytes += len(held[-1])
            if len(held) == size or held_bytes >= _TASK_BYTES:
                yield pickle.dumps((before, held))
                before, held, held_bytes = before + len(held), [], 0
    except (ValueError, TypeError, OSError):
        if held:
            yield pickle.dumps((before, held))
        raise
    if held:
        yield pickle.dumps((before, held))


def map_items(
    program: Program, items: Iterable[Any], batch_size: int, threads: int
) -> Iterator[Outputs]:
    """`Program.map`, on Ray. The items wait in its object store, which spills to disk."""
    ray, data = _running_ray(), import_ray("ray.data")
    blocks, unreadable = [], None
    try:
        for chunk in _chunks(items, _BATCHES_IN_A_TASK * batch_size):
            blocks.append(ray.put(_table_of([chunk])))
    except (ValueError, TypeError, OSError) as error:
        unreadable = error
    if blocks:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = data.DataContext.get_current()
        context.enable_progress_bars, context.execution_options.preserve_order = False, True
        done = _mapped(
            data.from_arrow_refs(blocks), _ChunkRunner, 1, threads, None, program, batch_size
        )
        for row in done.iter_rows():
            results, failure = pickle.loads(row["chunk"])
            yield from results
            if failure is not None:
                raise failure
    if unreadable is not None:
        raise unreadable
