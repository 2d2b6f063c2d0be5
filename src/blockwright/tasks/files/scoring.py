"""Running a program over a file, and keeping what is finished after a bad record or a signal."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.core.files import atomic_path
from blockwright.core.interrupts import Interrupts
from blockwright.program.stepping import ENCODE
from blockwright.runtime.profile import Profile
from blockwright.runtime.program import Program
from blockwright.runtime.text import is_text
from blockwright.tasks.base import Answer, RunOptions, Task
from blockwright.tasks.files.inputs import TENSOR_FORMATS, ItemReader
from blockwright.tasks.files.results import Result, ResultFile
from blockwright.tasks.programs import ProgramModel


def check_options(task: Task, options: RunOptions) -> None:
    for name, value in vars(options).items():
        if value and name not in task.run_options:
            raise ValueError(
                f"--{name.replace('_', '-')} does not apply to a model whose task is {task.name}"
            )


def check_output(model: ProgramModel, output: ResultFile, *, is_on_ray: bool) -> None:
    writes_text = ENCODE in model.program._definition.entries
    if output.holds_subtitles and "timestamps" not in model.task.run_options:
        raise ValueError(f"a .{output.format} file is for a speech model")
    if writes_text and output.format in TENSOR_FORMATS:
        raise ValueError(
            f"this model gives texts, which .{output.format} cannot hold; write .jsonl or .csv"
        )
    if writes_text and is_on_ray:
        raise ValueError("--ray is not for a model that generates")


def drop_outputs(answer: Answer) -> Answer:
    """Unless they are all that it has, as an embedder's are."""
    return answer._replace(outputs={}) if answer.fields else answer


def _blank_out(array: np.ndarray) -> np.ndarray:
    return np.full_like(array, 0 if array.dtype.kind in "biu" else np.nan)


class _ResultStream:
    """It ends quietly at a failure, and keeps that in `failure`."""

    def __init__(
        self,
        reader: ItemReader,
        results: Iterator[Answer],
        output: ResultFile,
        on_result: Callable[[int], object],
    ) -> None:
        self._reader, self._results, self._output = reader, results, output
        self._on_result, self.count = on_result, 0
        self.failure: BaseException | None = None

    def __iter__(self) -> Iterator[Result]:
        try:
            for fields, outputs in self._results:
                origin = self._reader.origins.popleft()
                self._output.check_fits(origin.kept, self.count + 1)
                if origin.has_no_tokens:
                    outputs = {name: _blank_out(array) for name, array in outputs.items()}
                self._on_result(self.count + 1)
                self.count += 1
                yield Result(origin, outputs, fields)
        except (Exception, KeyboardInterrupt) as error:
            self.failure = error


def profile_first_item(program: Program, reader: ItemReader) -> Profile:
    item = next(iter(ProgramModel(program).prepare(islice(reader.items, 1))), None)
    if item is None:
        raise FormatError(f"{reader.name} is empty: it holds no records")
    if is_text(item):
        return program.profile(*([item] if isinstance(item, str) else item))
    item = (item,) if isinstance(item, np.ndarray) else item
    batch = (
        np.asarray(array)[None] if np.ndim(array) < input_type.rank else array
        for array, input_type in zip(item, program.inputs.values(), strict=True)
    )
    return program.profile(*batch)


class _NothingToKeepError(Exception):
    """Leaves `atomic_path` without replacing the file."""


def _unused_partial_path(path: Path) -> Path:
    names = (f"partial{f'-{number}' * (number > 1)}-{path.name}" for number in range(1, 10**6))
    return next(candidate for candidate in map(path.with_name, names) if not candidate.exists())


def write_results(
    program: Program,
    reader: ItemReader,
    results: Iterator[Answer],
    output: ResultFile,
    on_result: Callable[[int], object],
    stdout: TextIO,
) -> int:
    """Write the `results` of the reader's items as they come, and return their number.

    After a failure or a signal, those before it are kept, but never replace an existing file.
    """
    interrupts, kept = Interrupts(), output.path
    stream = _ResultStream(reader, interrupts.iterate(results), output, on_result)
    if output.path is None:  # signals are not held, since a full pipe could hold them for good
        stdout.writelines(line.decode() for line in output.encode(program, stream))
    else:
        with (
            interrupts.hold(),
            suppress(_NothingToKeepError),
            atomic_path(output.path) as temporary,
        ):
            output.write(temporary, program, reader, stream)
            if stream.count and stream.failure and output.path.exists():
                kept = temporary.rename(_unused_partial_path(output.path))
            if not stream.count or kept != output.path:
                raise _NothingToKeepError
    count, failure = stream.count, stream.failure
    which = f"{'all' if failure is None else 'the first'} {count}"
    where = f"; the results of {which} are in {kept}" if count and kept else ""
    if interrupts.received or isinstance(failure, KeyboardInterrupt):
        print(f"Interrupted{where}", file=sys.stderr)
        sys.exit(128 + (interrupts.received or signal.SIGINT))
    if failure is None and count:
        return count
    if failure is None:
        raise FormatError(f"{reader.name} is empty: it holds no records")
    if not isinstance(failure, ValueError | TypeError | OSError | MemoryError):
        failure.add_note(f"The run stopped{where}")
        raise failure
    cause = str(failure).replace(f"item {count + 1}", f"record {count + 1}", 1)
    raise FormatError(f"{reader.name}: " * (reader.name not in cause) + cause + where)
