"""A loaded program, as users call it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from blockwright.core.arguments import as_int, as_number
from blockwright.core.caching import cached_property
from blockwright.core.errors import LayerError
from blockwright.core.extras import require
from blockwright.core.files import PathLike
from blockwright.jit.cpus import usable_cpus
from blockwright.jit.native_pool import MAX_THREADS
from blockwright.program import file, interpreter, parsing, printing
from blockwright.program.definition import Definition
from blockwright.program.graph import Type
from blockwright.program.known_tasks import known_tasks
from blockwright.program.operators import Custom, While
from blockwright.runtime import arguments, batching, text
from blockwright.runtime.cascade import run_stages, warn_of_skipped_stage
from blockwright.runtime.counters import Counters
from blockwright.runtime.futures import ProgramFuture
from blockwright.runtime.profile import Profile
from blockwright.runtime.requests import Outputs, RequestRunner
from blockwright.runtime.state import State, as_entry

if TYPE_CHECKING:
    from blockwright.exporter.on_device import DeviceEngine

_TEXT_INPUTS = {*text.TOKENIZER_INPUTS, text.POOLING_MASK}


class Program:
    """A model that runs on the CPU without PyTorch, or on a GPU. Get one from `load` or `assemble`.

    Any number of threads may use one program at once. At most `threads` requests run at a time,
    each as one native call without the GIL, and each kernel also takes the threads that no request
    is using. Results do not depend on the load. A program can be pickled, with its weights, and it
    works in a forked child.

    The first request with each set of input shapes makes a plan, in milliseconds, and the last 256
    plans are kept. Kernels are compiled on first use, and cached on disk.

    On a GPU, requests run one at a time, and take and give the same arrays. A forked child cannot
    use its parent's GPU.

    Args:
        definition: The verified contents of a program's file, which `load` and `assemble` supply.
        threads: The most threads that its requests use together. The default is all that this
            process may use, by its CPU affinity and cgroup quota.
        device, dtype: As for `load`.

    Attributes:
        threads: The number of threads that its requests share.
        device: Where it runs, such as "cpu" or "cuda:0".
    """

    def __init__(
        self,
        definition: Definition,
        threads: int | None = None,
        *,
        device: str = "cpu",
        dtype: str = "float32",
    ) -> None:
        if not isinstance(definition, Definition):
            raise TypeError("get a Program from bw.runtime.load(path) or bw.runtime.assemble(text)")
        self._asked_threads, threads = threads, usable_cpus() if threads is None else threads
        self.threads = as_int(threads, "threads", 1, MAX_THREADS)
        self._definition, self._dtype = definition, dtype
        operators = (node.op for node in definition.graph.all_nodes())
        self._may_not_end = any(isinstance(op, While | Custom) for op in operators)
        device_engine = _start_device_engine(definition, device, dtype)
        self._requests = RequestRunner(definition, self.threads, device_engine)
        self.device = str(device_engine.device) if device_engine else "cpu"

    @property
    def inputs(self) -> dict[str, Type]:
        """Each input's type by name, in order. A size in its `shape` is an int, or is named."""
        return self._definition.inputs

    @property
    def outputs(self) -> dict[str, Type]:
        """Each output's type by name, in order."""
        return self._definition.outputs

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's name for each of its logits. Other models have none."""
        return self._definition.notes.labels

    @property
    def prompts(self) -> dict[str, str]:
        """The prompts that a sentence-transformers model was saved with, by name."""
        return dict(self._definition.notes.prompts)

    @property
    def skips_padding(self) -> bool:
        """Whether it computes only a batch's real tokens, so that `map` repeats in any batch."""
        return self._requests.unpadded_runner is not None

    @property
    def truncated_texts(self) -> int:
        """How many of the texts and pairs given to it so far were cut at the length limit."""
        return self._tokenizer.truncated_texts if "_tokenizer" in vars(self) else 0

    @property
    def entries(self) -> dict[str, str]:
        """The signature of each of its further entry points, by name. A `State` calls them."""
        return {name: entry.signature for name, entry in self._definition.entries.items()}

    def with_entry(
        self, name: str, program: "Program", state: Mapping[str, str] | None = None
    ) -> "Program":
        """Make a program that has another as a further entry point.

        A file stores equal tensors once, so entries that come from one model share its weights.

        Args:
            name: What the entry is called.
            program: What it computes.
            state: The inputs of `program` that are buffers, which persist between calls. For each
                it gives the output that is the buffer's new value. Entries share a buffer by name.

        Returns:
            The new program, on the CPU.

        Raises:
            ValueError: If a name is unknown, or a buffer's types differ.
            TypeError: If an argument has another type.
        """
        if not (
            isinstance(name, str)
            and isinstance(program, Program)
            and isinstance(state or {}, Mapping)
        ):
            raise TypeError("with_entry takes a name, a loaded Program, and a dict for its state")
        warn_of_skipped_stage(program._definition, "an entry")
        entries = {**self._definition.entries, name: as_entry(program._definition, state or {})}
        return Program(replace(self._definition, entries=entries), self._asked_threads)

    def new_state(self, **sizes: int) -> State:
        """Make the buffers that its entries keep for one sequence.

        Args:
            **sizes: A number for each named size of the buffers.

        Returns:
            The `State`, through which you call the entries.

        Raises:
            ValueError: If a size is missing or unknown.
        """
        return self._new_state(self._definition.entries, sizes)

    def _new_state(self, entries: Mapping[str, Definition], sizes: Mapping[str, int]) -> State:
        if self._requests.device_engine is not None:
            raise ValueError("entries, and so generating, run only on the CPU")
        return State(entries, lambda: self._requests.state.engine, sizes)

    def with_prompt(self, name: str | None) -> "Program":
        """Make a program that puts one of `prompts` in front of each text, and not the default.

        It shares this one's weights.

        Args:
            name: A key of `prompts`, such as "query", or None for no prompt.

        Returns:
            The new program.

        Raises:
            ValueError: If the model has no prompt of this name.
        """
        self._definition.notes.choose_prompt(name)
        return self._with_notes(prompt_name=name or "")

    def _with_notes(self, **changes: Any) -> "Program":
        notes = replace(self._definition.notes, **changes)
        other = Program(replace(self._definition, notes=notes), self._asked_threads)
        other.device, other._dtype = self.device, self._dtype
        other._requests.device_engine = self._requests.device_engine
        return other

    @property
    def counters(self) -> Counters:
        """The requests that it has served in this process so far, and their times."""
        return self._requests.state.counter.read()

    def __repr__(self) -> str:
        return f"Program{self._definition.signature}"

    def __reduce__(self) -> tuple[Any, ...]:
        """The weights travel too, so the receiver needs no file. It compiles the kernels."""
        options: Any = {"threads": self._asked_threads, "device": self.device, "dtype": self._dtype}
        return partial(assemble, **options), self.disassemble()

    @cached_property
    def _tokenizer(self) -> text.Tokenizer:
        definition = self._definition
        if definition.tokenizer is None or not (self._takes_text or definition.notes.generation):
            raise self._no_text_error()
        names = [name for name in definition.input_names if name in _TEXT_INPUTS] or ["input_ids"]
        return text.Tokenizer(definition.tokenizer.tobytes(), names, definition.notes)

    @property
    def _takes_text(self) -> bool:
        return set(self._definition.input_names) <= _TEXT_INPUTS

    def _no_text_error(self) -> TypeError:
        signature = self._definition.signature
        if self._definition.tokenizer is not None and self._definition.entries:
            return TypeError(f"give texts to bw.pipeline; the program itself takes {signature}")
        return TypeError(f"this program has no tokenizer, so it takes no text, but {signature}")

    def _order_inputs(self, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        if given and not named and all(map(text.is_text, given)):
            if not self._takes_text:
                raise self._no_text_error()
            given = self._tokenizer.encode_batch(*given)
        elif given and isinstance(given[0], list | tuple) and str in map(type, given[0]):
            raise TypeError("texts must all be strings, and be given alone")
        return arguments.order_arguments(self._definition, given, named)

    def __call__(self, /, *arrays: Any, **named: Any) -> Outputs:
        """Run one request, and wait for its outputs.

        An input is a NumPy array, a tensor, a nested list, or a future as for `submit`. An array is
        converted to the input's dtype only if nothing is lost, so float64 is refused; a list's
        numbers are rounded. A program that carries a tokenizer also takes a text or a list of
        texts, or two of either for pairs. Texts get the model's default prompt, and are cut at the
        stored length limit, and padded.

        Args:
            *arrays: The inputs in the order of `inputs`, or the texts.
            **named: The remaining inputs, by name. Unless an input has that name, `timeout` is the
                seconds after which the request is stopped.

        Returns:
            A dict of new arrays, with the names and the order of `outputs`.

        Raises:
            TypeError: If an input is missing, unknown or of the wrong dtype, or if texts are given
                to a program with no tokenizer. The message shows the signature.
            ValueError: If an input has a shape or a number that the program cannot take.
            LayerError: If a layer fails on these values, as with an index that is out of range.
            ImportError: If texts are given and the `[text]` extra is not installed.
            TimeoutError: If the `timeout` has passed.
        """
        is_endless = self._may_not_end and threading.current_thread() is threading.main_thread()
        if is_endless or self._has_timeout(named):
            # Ctrl-C can stop only a thread that waits in Python, and not one in a native call.
            future = self.submit(*arrays, **named)
            try:
                return future.result()
            finally:
                future.cancel()
        return self._requests.call(partial(self._order_inputs, arrays, named))

    def submit(self, /, *arrays: Any, **named: Any) -> ProgramFuture:
        """Start a request in the background, and return at once.

        The inputs are copied, so their arrays may be reused straight away. An input may also be a
        future, and then the request starts when that is done, with no thread waiting meanwhile.
        Another request's future stands for its only output, or else for the one named as the input
        is. If an input's future fails, only the outputs that depend on it fail.

        Args:
            *arrays, **named: The inputs and any `timeout`, as a call takes them.

        Returns:
            The request's `ProgramFuture`, through which any failure but those below arrives.

        Raises:
            TypeError: If the inputs' names or number are wrong, or if it is not clear which output
                of another request is meant.
            ValueError: If texts cannot be made into one batch.
        """
        given = named.pop("timeout") if self._has_timeout(named) else None
        seconds = None if given is None else as_number(given, "timeout", 0, threading.TIMEOUT_MAX)
        future = self._requests.submit(partial(self._order_inputs, arrays, named))
        if seconds is not None:
            future._expire_after(seconds)
        return future

    def _has_timeout(self, named: Mapping[str, Any]) -> bool:
        return "timeout" in named and "timeout" not in self._definition.input_names

    def map(self, items: Iterable[Any], *, batch_size: int = 32) -> Iterator[Outputs]:
        """Run a stream of items in batches, and yield each one's outputs in order.

        It reads up to 16 batches or 64 MiB at a time, sorts those items by length, and runs the
        next such window while you take the results of this one. So memory stays bounded, and the
        stream may be endless. A model whose rows affect one another runs item by item. Items of
        different lengths share a batch only if export found that an `attention_mask` hides padding.

        If an item is bad, the results before it come first, and the error gives its number,
        counted from 1.

        Args:
            items: Any iterable, such as an open file or a `DataLoader`. An item is a text, a pair
                of texts, an array, or a tuple or dict of arrays, with or without a batch axis. A
                dict's keys that are not inputs are ignored.
            batch_size: The most rows in one request. Long texts come in smaller batches: of a few
                hundred tokens if the program `skips_padding`, and otherwise of at most 8,192.

        Yields:
            A dict of each item's outputs, without padding. They have a batch axis if the item did.

        Raises:
            TypeError: If `items` is a single string or dict.
            TypeError, ValueError, LayerError: While iterating, what a call raises for a bad item.
        """
        as_int(batch_size, "batch_size", 1)
        if isinstance(items, str | Mapping):
            raise TypeError(
                f"items must be a list or other iterable of them, got one {type(items).__name__}"
            )
        return self._map(items, batch_size, 0)

    def _map(self, items: Iterable[Any], batch_size: int, items_before: int) -> Iterator[Outputs]:
        """Errors number the items as if `items_before` had come first."""
        return self._make_mapper(batch_size, items_before).run(iter(items))

    def _make_mapper(self, batch_size: int, items_before: int = 0) -> batching.BatchMapper:
        requests, limits = self._requests, batching.BatchLimits(batch_size)
        if runner := requests.first_stage_runner or requests.unpadded_runner:
            # A cascade's second stage reads all its weights for the few rows that are deferred.
            tokens = runner.tokens_in_cache * (2 if self._definition.notes.defers_below else 1)
            mixes_lengths = not runner.unpadded.needs_exact_length
            limits = batching.BatchLimits(batch_size, tokens, mixes_lengths)
        return batching.BatchMapper(
            self._definition, requests.start, lambda: self._tokenizer, limits, items_before
        )

    def answer(self, outputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Say what one item's outputs mean, by the task that `blockwright export` stored.

        | Model | Answer |
        |---|---|
        | Classifier | `label`, and its softmax probability as `score` |
        | Multi-label classifier | `labels`, those whose logit is positive |
        | Reranker or regression model | `score`, the output through the model's activation |
        | Token classifier | `labels`, one for each token |
        | Causal language model | `next_token`, the text of the likeliest |
        | Embedding model, or any other | Nothing |

        Args:
            outputs: What `map` yielded for an item, or what a call returned for a batch of one.

        Returns:
            A dict with those fields. It is empty for a program that `bw.export` wrote.

        Raises:
            ValueError: If these are the outputs of several items.
        """
        definition = self._definition
        task, output = known_tasks()[definition.notes.task], outputs[definition.output_names[0]]
        if task.has_batch_axis and output.ndim == definition.graph.outputs[0].type.rank:
            if len(output) != 1:
                raise ValueError(f"these are the outputs of {len(output)} items; give one's")
            output = output[0]
        decode = None if definition.tokenizer is None else self._decode_token
        return task.answer(output, definition.notes, decode)

    def _decode_token(self, token_id: int) -> str:
        """The tokenizer needs the [text] extra, so it is built only if a task decodes."""
        return self._tokenizer.decode_token(token_id)

    def profile(self, /, *arrays: Any, **named: Any) -> Profile:
        """Run a request once to warm up, and once more with each kernel timed.

        On a GPU each operator is timed, and marked with an NVTX range that Nsight Systems shows.

        Args:
            *arrays, **named: The inputs, as a call takes them.

        Returns:
            The times, which print as a table and can be saved as a Chrome trace.
        """
        run = partial(self._requests.run, self._definition, self._order_inputs(arrays, named))
        self._requests.name_outputs(run().results)
        return Profile(run(timed=True).timings)

    def interpret(self, /, *arrays: Any, **named: Any) -> Outputs:
        """Compute the outputs slowly in plain NumPy, with sums in float64, to check the kernels.

        Args:
            *arrays, **named: The inputs, as a call takes them.

        Returns:
            A dict of arrays, as a call returns it.
        """
        return self._interpret(arrays, named, None)

    def intermediates(self, /, *arrays: Any, **named: Any) -> list[tuple[str, str, Any]]:
        """Run the interpreter and keep every node's result, to find where a value goes wrong.

        A layer that fails raises no `LayerError` here, so the results before it can be read.

        Args:
            *arrays, **named: The inputs, as a call takes them.

        Returns:
            For each node that ran, in order, its operator's name, its layer and its first result.
        """
        trace: list[tuple[str, str, Any]] = []
        with suppress(LayerError):
            self._interpret(
                arrays,
                named,
                lambda node, results: trace.append((node.op.name, node.layer, results[0])),
            )
        return trace

    def _interpret(
        self, given: Sequence[Any], named: Mapping[str, Any], observe: Callable[..., object] | None
    ) -> Outputs:
        definition = self._definition
        arrays = arguments.as_arrays(definition, self._order_inputs(given, named))

        def run_stage(stage: Definition, inputs: Sequence[np.ndarray]) -> list[Any]:
            try:
                graph = stage.graph.bind_sizes(stage.sizes_for([array.shape for array in inputs]))
            except ValueError as error:
                raise arguments.signature_error(ValueError, error, definition) from None
            return list(interpreter.run(graph, inputs, observe))

        outputs = self._requests.name_outputs(run_stages(definition, arrays, run_stage))
        return {name: np.array(array) for name, array in outputs.items()}

    def disassemble(self) -> tuple[str, Outputs]:
        """Give the program as text that can be read and edited. `assemble` takes it back.

        Returns:
            The text, and a dict of the tensors that it names.
        """
        return printing.print_program(self._definition)

    def save(self, path: PathLike) -> None:
        """Write the program as a `.bwx` file.

        Args:
            path: The file to write. An existing one is replaced atomically.

        Raises:
            OSError: If the file cannot be written.
        """
        file.write(self._definition, path)


def _start_device_engine(definition: Definition, device: str, dtype: str) -> "DeviceEngine | None":
    if str(device) == "cpu":
        if str(dtype).removeprefix("torch.") != "float32":
            raise ValueError(f"a dtype of {dtype!r} is only for a GPU; the CPU follows the file")
        return None
    require("torch", extra="gpu", purpose=f"a program on {device}")
    from blockwright.exporter.on_device import DeviceEngine

    warn_of_skipped_stage(definition, "a GPU")
    return DeviceEngine(definition, device, dtype)


def load(
    path: PathLike, *, threads: int | None = None, device: str = "cpu", dtype: str = "float32"
) -> Program:
    """Open a `.bwx` file as a `Program`.

    The file is mapped into memory, not copied. Its checksums and its graph are verified, and it
    holds no code that could be run. Windows does not let a mapped file be replaced or deleted.

    Args:
        path: A file that `bw.export`, `blockwright export` or `Program.save` wrote.
        threads: The most threads that its requests use together. The default is all that this
            process may use, by its CPU affinity and cgroup quota.
        device: "cpu", or a GPU such as "cuda" or "cuda:1", which needs the `[gpu]` extra. There the
            program runs as `bw.to_module` does, with CUDA graphs unless it has a branch or a loop.
        dtype: What a GPU holds the weights and multiplies in: "float32", "bfloat16" or "float16".
            Inputs and outputs keep their own dtypes.

    Returns:
        The program.

    Raises:
        FormatError: If the file is damaged, is not a program, or has a newer format version.
        OSError: If it cannot be opened.
        ValueError: If the device or the dtype cannot be used.
    """
    return Program(file.read(path), threads, device=device, dtype=dtype)


def assemble(
    text: str,
    tensors: Mapping[str, np.ndarray] | None = None,
    *,
    threads: int | None = None,
    device: str = "cpu",
    dtype: str = "float32",
) -> Program:
    """Make a `Program` from its text, such as `Program.disassemble` gives.

    It is verified as a file is. The tensors are used in place, so do not change them afterwards.

    Args:
        text: The program in its text form.
        tensors: The arrays that the text refers to as `@name`, by name.
        threads, device, dtype: As for `load`.

    Returns:
        The program.

    Raises:
        FormatError: If the text is not a valid program. The message gives the line.
    """
    arrays = {name: np.asarray(tensor) for name, tensor in (tensors or {}).items()}
    for name, array in arrays.items():
        arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return Program(parsing.assemble(text, arrays), threads, device=device, dtype=dtype)
