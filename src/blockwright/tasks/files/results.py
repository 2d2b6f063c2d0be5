"""Records' results in the form of each output format, with the columns that they keep."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from blockwright.formats import columns, records, subtitles, tensors
from blockwright.formats.spools import ArraySpool, ColumnSpool, Tensor
from blockwright.runtime.program import Program
from blockwright.runtime.requests import Outputs
from blockwright.tasks.files.inputs import TENSOR_FORMATS, ItemReader, Origin, format_of

LARGEST_TEXT_ARRAY = 1 << 32
"""In bytes. NumPy gives every text the room of the longest."""


class Result(NamedTuple):
    origin: Origin
    outputs: Outputs
    fields: dict[str, Any]


def _merge(kept: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A user's column keeps its name, as in `map_dataset`."""
    return {**kept, **{_free_name(name, kept, fields): value for name, value in fields.items()}}


def _free_name(
    name: str, kept: Collection[str], others: Collection[str], prefix: str = "predicted_"
) -> str:
    free = name
    while free in kept or free + records.SHAPE_SUFFIX in kept or (free != name and free in others):
        free = prefix + free
    return free


def _with_line(line: Any, fields: dict[str, Any]) -> dict[str, Any]:
    return fields if line is None else {_free_name("line", fields, (), "input_"): line, **fields}


class _SpooledResults:
    """Each output and each kept column, in a temporary file of its own."""

    def __init__(self, open_file: Callable[[], IO[bytes]]) -> None:
        self._open_file, self.lines = open_file, ColumnSpool(open_file())
        self.kept, self.outputs = dict[str, ColumnSpool](), dict[str, ArraySpool]()

    def add(self, kept: Mapping[str, Any], line: int | None, outputs: Outputs) -> None:
        for name in [name for name in kept if name not in self.kept]:
            self.kept[name] = ColumnSpool(self._open_file())
            for _ in range(self.lines.count):
                self.kept[name].append(None)
        for name, column in self.kept.items():
            column.append(kept.get(name))
        for name, array in outputs.items():
            if name not in self.outputs:
                self.outputs[name] = ArraySpool(self._open_file())
            self.outputs[name].append(array)
        self.lines.append(line)

    def add_request(self, kept: Mapping[str, Sequence[Any]]) -> None:
        """The columns of a single request, which are lists."""
        for name, values in kept.items():
            self.kept[name] = ColumnSpool(self._open_file())
            for value in values:
                self.kept[name].append(value)


class ResultFile:
    """Where results go. A `path` of None stands for JSON Lines on standard output."""

    def __init__(self, path: Path | None, as_coo: bool = False) -> None:
        suffix = "" if path is None else path.suffix.lower()
        file_format = "jsonl" if path is None else format_of(path)
        file_format = suffix[1:] if suffix[1:] in ("csv", *subtitles.FORMATS) else file_format
        if file_format is None or suffix in (".npy", ".json"):
            raise ValueError(
                f"the output, {path}, must end in .jsonl, .csv, .npz, .safetensors, .btf, "
                ".tfrecord or .tfrecord.gz, or for a recording in .srt or .vtt"
            )
        if as_coo and file_format != "btf":
            raise ValueError("--coo applies only to a .btf output")
        self.path, self.format, self.as_coo = path, file_format, as_coo
        self.is_gzip = suffix == ".gz"
        self._first_names: Collection[str] = ()
        self._longest = 0

    @property
    def holds_subtitles(self) -> bool:
        return self.format in subtitles.FORMATS

    def check_fits(self, kept: Mapping[str, Any], number: int) -> None:
        """Refuse a record that the file could not hold, while those before it can be written."""
        if number == 1:
            self._first_names = kept.keys()
        elif self.holds_subtitles:
            raise ValueError(
                f"a .{self.format} file holds one recording; for several, write .jsonl"
            )
        if self.format == "csv" and (late := kept.keys() - self._first_names):
            raise ValueError(
                f"record {number} has {min(late)!r}, but the first has none, so the CSV has no "
                f"such column; give --keep {min(late)}"
            )
        if self.format == "safetensors" and "__metadata__" in kept:
            raise ValueError("safetensors cannot hold a column called '__metadata__'")
        if self.format == "npz" and kept:
            self._longest = max(self._longest, *(len(columns.as_text(v)) for v in kept.values()))
            if 4 * self._longest * number > LARGEST_TEXT_ARRAY:
                raise ValueError(
                    f"record {number}: a kept text of {self._longest:,} characters would make an "
                    f"array of over {LARGEST_TEXT_ARRAY:,} bytes; write .jsonl or .safetensors"
                )

    def encode(self, program: Program, results: Iterable[Result]) -> Iterator[bytes]:
        """For a format of records: each one's line, kept columns, answer and outputs."""
        if self.holds_subtitles:
            chunks = (chunk for result in results for chunk in result.fields["chunks"])
            return subtitles.encode(chunks, self.format)
        is_csv = self.format == "csv"
        if self.format == "tfrecord":
            results = map(_spell_kept_reals, results)
        rows = (_as_record(program, result, is_flat=is_csv) for result in results)
        if is_csv:
            return records.encode_csv(rows)
        return map(records.encode_json if self.format == "jsonl" else records.encode_example, rows)

    def write(
        self, path: Path, program: Program, reader: ItemReader, results: Iterable[Result]
    ) -> None:
        if self.format not in TENSOR_FORMATS:
            records.write(path, self.encode(program, results), as_gzip=self.is_gzip)
            return
        with ExitStack() as stack:
            spooled = _SpooledResults(lambda: stack.enter_context(TemporaryFile(dir=path.parent)))
            stacked: dict[str, Tensor] = {}
            for origin, outputs, _ in results:
                if reader.is_one_request:
                    spooled.add_request(origin.kept)
                    stacked = {_free_name(k, spooled.kept, outputs): x for k, x in outputs.items()}
                else:
                    spooled.add(origin.kept, origin.line, outputs)
            kept = _with_line(spooled.lines if reader.has_gaps else None, spooled.kept)
            for name, rows in spooled.outputs.items():
                stacked[free := _free_name(name, kept, spooled.outputs)] = rows.stack()
                if rows.is_ragged:
                    stacked[free + records.SHAPE_SUFFIX] = rows.stack_shapes()
            if stacked:
                tensors.write(path, self.format, stacked, kept, as_coo=self.as_coo)


def _spell_kept_reals(result: Result) -> Result:
    """A tf.Example would round them to float32."""
    kept = {k: repr(v) if type(v) is float else v for k, v in result.origin.kept.items()}
    return result._replace(origin=result.origin._replace(kept=kept))


def _as_record(program: Program, result: Result, *, is_flat: bool) -> dict[str, Any]:
    """With `is_flat`, a vector whose length is fixed has a field for each of its numbers."""
    (origin, outputs, answer), types = result, program.outputs
    fields = dict.fromkeys(answer) if origin.has_no_tokens else dict(answer)
    for name, array in outputs.items():
        is_vector = is_flat and array.ndim == 1
        if is_vector and (name not in types or isinstance(types[name].shape[-1], int)):
            fields |= {f"{name}_{index}": number for index, number in enumerate(array.tolist())}
        else:
            fields[name] = array
    return _with_line(origin.line, _merge(origin.kept, fields) if origin.kept else fields)
