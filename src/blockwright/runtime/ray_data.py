"""Running a program over a Ray Data set, on a pool of workers that each load it once.

A batch's results depend on nothing but its rows, so Ray may run it again when a worker dies.
"""

import logging
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockwright.core.arguments import as_int
from blockwright.runtime import arguments
from blockwright.runtime.program import Program, assemble
from blockwright.runtime.ray_cluster import import_ray
from blockwright.runtime.requests import Outputs

_BATCHES_IN_A_TASK = 8  # enough to sort by length, and few enough to share out
_TASK_BYTES = 16 << 20


class _RayWorker:
    def __init__(
        self, stored: Sequence[Any], threads: int, batch_size: int, columns: Sequence[str] = ()
    ) -> None:
        # The weights stay in the node's shared memory, once for all its workers.
        self.program = assemble(*import_ray().get(stored[0]), threads=threads)
        self.batch_size, self.columns = batch_size, columns


def _make_column(cells: Sequence[Any]) -> np.ndarray:
    if all(isinstance(cell, str | float) for cell in cells):
        return np.array(cells)
    if all(isinstance(cell, np.ndarray) and cell.shape == cells[0].shape for cell in cells):
        return np.stack(cells)
    return np.fromiter(cells, object, len(cells))


def _unbox_cell(cell: Any) -> Any:
    """A list of lists comes as an array of arrays."""
    is_boxed = isinstance(cell, np.ndarray) and cell.dtype == object
    return [_unbox_cell(inner) for inner in cell] if is_boxed else cell


class _RowScorer(_RayWorker):
    def _read_items(self, batch: Mapping[str, np.ndarray]) -> Iterator[Any]:
        definition = self.program._definition
        for row in zip(*(batch[name] for name in self.columns), strict=True):
            if definition.tokenizer is not None and np.ndim(row[0]) == 0:
                if not all(isinstance(cell, str) for cell in row):
                    raise ValueError(f"a row of {', '.join(self.columns)} is {row!r}, and not text")
                yield row
            else:
                yield arguments.record_as_arrays(definition, map(_unbox_cell, row))

    def __call__(self, table: Any) -> Any:
        """Only the inputs leave Arrow. NumPy would round a column of integers that has a gap."""
        blocks = import_ray("ray.data.block").BlockAccessor
        batch = blocks.for_block(table).to_numpy(list(self.columns))
        results = self.program.map(self._read_items(batch), batch_size=self.batch_size)
        if rows := [self.program.answer(outputs) | outputs for outputs in results]:
            added = blocks.batch_to_arrow_block(
                {name: _make_column([row[name] for row in rows]) for name in rows[0]}
            )
            for name, column in zip(added.column_names, added.columns, strict=True):
                while name in table.column_names:  # such as the true labels
                    name = f"predicted_{name}"
                table = table.append_column(name, column)
        return table


def _chunks_as_table(chunks: list[bytes]) -> Any:
    arrow = import_ray("pyarrow")
    return arrow.table({"chunk": arrow.array(chunks, arrow.large_binary())})


class _ChunkRunner(_RayWorker):
    """Each row is a pickled run of items. An error is a result, so those before it are kept."""

    def __call__(self, table: Any) -> Any:
        done = []
        for chunk in table["chunk"].to_pylist():
            (items_before, items), results, failure = pickle.loads(chunk), [], None
            cut_before = self.program.truncated_texts
            try:
                stream = map(pickle.loads, items)
                for outputs in self.program._map(stream, self.batch_size, items_before):
                    results.append(outputs)
            except (ValueError, TypeError, MemoryError) as error:
                failure = error
            cut = self.program.truncated_texts - cut_before
            done.append(pickle.dumps((results, cut, failure)))
        return _chunks_as_table(done)


def _require_running_ray() -> Any:
    ray = import_ray()
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running; use blockwright.runtime.local_ray, or ray.init")
    return ray


class _PoolSize(NamedTuple):
    min_size: int
    max_size: int | None
    cpus_each: int


def _size_pool(nodes: Sequence[int], threads: int, workers: int | None) -> _PoolSize:
    """A pool that leaves a CPU for the tasks that read and write, given each node's CPUs.

    Ray starts a pool's minimum even if those tasks can then never run. It adds more workers only
    with CPUs that the tasks can spare.
    """
    if threads > max(nodes) > 0:
        raise ValueError(
            f"a worker would need {threads} CPUs, but the largest node has {max(nodes)}"
        )
    if workers is not None and workers > (capacity := sum(cpus // threads for cpus in nodes)):
        raise ValueError(
            f"{workers} workers were asked for, but the cluster has room for {capacity}"
        )
    if threads == sum(nodes):
        # There is room for only one worker, so it shares a CPU with the tasks.
        return _PoolSize(1, 1, threads - 1)
    if workers is not None and workers * threads == sum(nodes):
        return _PoolSize(workers - 1, workers, threads)
    return _PoolSize(workers or 1, workers, threads)


def _map_on_workers(
    dataset: Any,
    worker_class: type,
    rows: int,
    threads: int,
    workers: int | None,
    program: Program,
    *settings: Any,
) -> Any:
    ray, data = _require_running_ray(), import_ray("ray.data")
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    pool = _size_pool(nodes, threads, workers)
    return dataset.map_batches(
        worker_class,
        # In a list, or Ray would fetch it and copy it into each worker's arguments.
        fn_constructor_args=([ray.put(program.disassemble())], threads, *settings),
        batch_size=rows,
        batch_format="pyarrow",
        compute=data.ActorPoolStrategy(min_size=pool.min_size, max_size=pool.max_size),
        num_cpus=pool.cpus_each,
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
    """Run a program over a Ray Data set, and add its results to each row.

    Ray must be running already, through `local_ray` or `ray.init`. Every node needs Blockwright,
    but not the program's file, since the weights are sent through Ray's object store. If a worker
    dies, Ray runs its rows again, and each still gets one result. A bad row fails the whole job.

    Args:
        program: The program to run.
        dataset: A `ray.data.Dataset`.
        columns: The columns to read: one of texts, two for pairs of texts, or one for each of the
            program's inputs. The default is the columns that are named as the inputs are.
        batch_size: The most rows in one request.
        threads: The threads of each worker, and the CPUs that Ray reserves for it. A worker that
            would take the whole cluster shares one CPU with the tasks that read and write.
        workers: The number of workers. By default Ray starts as many as help. If they would take
            every CPU, the last starts only when reading and writing can spare its CPUs.

    Returns:
        A lazy `ray.data.Dataset` with the columns of `dataset`, one for each field of
        `Program.answer`, and one for each output. A name that is taken gets `predicted_` in front.

    Raises:
        TypeError: If `program` or `dataset` is of another type.
        ValueError: If the columns are missing or do not fit the program, or if the cluster has too
            few CPUs for `threads` or `workers`.
        RuntimeError: If Ray is not running.
        ImportError: If the `[ray]` extra is not installed.
    """
    if not isinstance(program, Program):
        raise TypeError(
            f"program must come from blockwright.runtime.load, got {type(program).__name__}"
        )
    if not isinstance(dataset, import_ray("ray.data").Dataset):
        raise TypeError(f"dataset must be a ray.data.Dataset, got {type(dataset).__name__}")
    as_int(batch_size, "batch_size", 1), as_int(threads, "threads", 1)
    workers = None if workers is None else as_int(workers, "workers", 1)
    columns = [columns] if isinstance(columns, str) else columns
    names = list(program.inputs if columns is None else columns)
    takes_text = program._definition.tokenizer is not None
    if len(names) != len(program.inputs) and not (takes_text and len(names) in (1, 2)):
        raise ValueError(
            f"columns has {len(names)} names, but the program takes {program._definition.signature}"
        )
    _require_running_ray()
    if (known := dataset.columns()) is not None and (missing := set(names) - set(known)):
        raise ValueError(f"the data set has no column {min(missing)!r}; give columns, from {known}")
    rows = _BATCHES_IN_A_TASK * batch_size
    return _map_on_workers(dataset, _RowScorer, rows, threads, workers, program, batch_size, names)


def _pickle_chunks(items: Iterable[Any], size: int) -> Iterator[bytes]:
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
    ray, data = _require_running_ray(), import_ray("ray.data")
    blocks, unreadable = [], None
    try:
        for chunk in _pickle_chunks(items, _BATCHES_IN_A_TASK * batch_size):
            blocks.append(ray.put(_chunks_as_table([chunk])))
    except (ValueError, TypeError, OSError) as error:
        unreadable = error
    if blocks:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = data.DataContext.get_current()
        context.enable_progress_bars, context.execution_options.preserve_order = False, True
        done = _map_on_workers(
            data.from_arrow_refs(blocks), _ChunkRunner, 1, threads, None, program, batch_size
        )
        for row in done.iter_rows():
            results, cut, failure = pickle.loads(row["chunk"])
            if cut:
                program._tokenizer.truncated_texts += cut
            yield from results
            if failure is not None:
                raise failure
    if unreadable is not None:
        raise unreadable
