"""A program as the model of its task, and `bw.pipeline`."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from blockwright.core.arguments import as_int
from blockwright.core.files import PathLike
from blockwright.formats.preprocessing import PIXEL_VALUES
from blockwright.program.definition import LARGEST_SIZE
from blockwright.program.notes import parse_prompts
from blockwright.program.stepping import STEP
from blockwright.runtime import Program, load
from blockwright.runtime.generating.scheduler import Scheduler
from blockwright.runtime.generating.stepper import Stepper
from blockwright.runtime.text import Tokenizer, as_texts
from blockwright.tasks import TASKS
from blockwright.tasks.model import Model, Outputs

Mapper = Callable[[Iterable[Any], int], Iterator[Outputs]]
"""Takes items and a batch size, as `Program.map` does."""


class ProgramModel(Model):
    def __init__(
        self,
        program: Program,
        batch_size: int = 32,
        mapper: Mapper | None = None,
        cache: str | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        self._cache, self._schedulers = (cache, cache_tokens), dict[int, Scheduler]()
        self.program, self.notes = program, program._definition.notes
        self.task, self._batch_size = TASKS[self.notes.task], batch_size
        self._mapper = mapper or (lambda items, size: program.map(items, batch_size=size))

    @property
    def tokenizer(self) -> Tokenizer:
        tokenizer: Tokenizer = self.program._tokenizer
        return tokenizer

    @property
    def can_generate(self) -> bool:
        return STEP in self.program._definition.entries

    @property
    def scheduler(self) -> Scheduler:
        """A forked child gets its own, since its parent's may be in the middle of a step."""
        if (process := os.getpid()) not in self._schedulers:
            if not self.can_generate:
                obstacle = self.notes.generation and self.notes.generation.obstacle
                cause = (
                    obstacle
                    or "it is from an earlier release; write it again with blockwright export"
                )
                raise ValueError(f"this file cannot generate: {cause}")
            self._schedulers.setdefault(process, Scheduler(Stepper(self.program, *self._cache)))
        return self._schedulers[process]

    def decode(self, ids: Sequence[int]) -> str:
        return "" if self.program._definition.tokenizer is None else super().decode(ids)

    @property
    def max_tokens(self) -> int:
        return self.tokenizer.truncation.limit if self.tokenizer.truncation else LARGEST_SIZE

    @property
    def takes_raw_input(self) -> bool:
        return self.program._definition.tokenizer is not None or bool(self.notes.preprocessing)

    def prepare(self, items: Iterable[Any]) -> Iterable[Any]:
        """As `Program.map` takes them."""
        steps = self.notes.preprocessing
        return steps.apply_ahead(items, self.program.threads) if steps else items

    def map(
        self, items: Iterable[Any], *, prompt: str | None = None, batch_size: int | None = None
    ) -> Iterator[Outputs]:
        size = self._batch_size if batch_size is None else as_int(batch_size, "batch_size", 1)
        if prompt is not None:
            items = (tuple(self.tokenizer.encode(*as_texts(x), prompt=prompt)) for x in items)
        return self._mapper(self.prepare(items), size)

    def answer(self, outputs: Outputs) -> dict[str, Any]:
        types = self.program.outputs
        is_one_item = all(array.ndim < types[name].rank for name, array in outputs.items())
        return dict(self.program.answer(outputs)) if is_one_item else {}


def add_prompts(program: Program, flags: Sequence[str], used: Collection[str]) -> Program:
    """With the prompts that `--prompt` gives. `used` are the names that will be looked up."""
    if not flags:
        return program
    notes, (prompts, default) = program._definition.notes, parse_prompts(flags)
    TASKS[notes.task].check_takes_prompts()
    if idle := prompts.keys() - {*used, default or notes.prompt_name}:
        raise ValueError(
            f"nothing here would use the prompt called {min(idle)!r}; for every text, give it as "
            f"--prompt {prompts[min(idle)]!r}, and for a search set, call it query or document"
        )
    return program._with_notes(
        prompts={**notes.prompts, **prompts}, prompt_name=default or notes.prompt_name
    )


def pipeline(
    path: PathLike | Program,
    *,
    threads: int | None = None,
    device: str = "cpu",
    cache: str | None = None,
    cache_tokens: int | None = None,
) -> Any:
    """Open a `.bwx` file as its task, to go from raw input to answers, without PyTorch.

    Calls and results are those of sentence-transformers, or of transformers' pipelines.

    | The file holds | You get |
    |---|---|
    | An embedding model | An `Embedder` |
    | A text classifier, an NLI model or a reranker | A `TextClassifier` |
    | A token classifier | An `EntityRecognizer` |
    | An extractive reader | A `QuestionAnswerer` |
    | An image classifier | An `ImageClassifier` |
    | A vision model with no head | An `ImageEmbedder` |
    | A causal language model, T5 or BART | A `Generator` |
    | Whisper | A `Transcriber` |

    Args:
        path: A file that `blockwright export` wrote, or a `Program`.
        threads, device: As `bw.runtime.load` takes them. A `Program` has its own.
        cache: The dtype of the KV cache of a model that generates: "float32", "float16" or "int8".
            The default is float32 if the weights are, and otherwise float16.
        cache_tokens: How many tokens that cache holds, for all requests together. The default is as
            many as fit in 2 GiB. Only the part that is in use takes memory.

    Returns:
        The pipeline.

    Raises:
        FormatError: If the file is damaged, or is not a program.
        ValueError: If the file does not say what its task is, or cannot prepare its own input.
    """
    if isinstance(path, Program) and (threads, device) != (None, "cpu"):
        raise ValueError("a Program has its threads and its device already")
    if isinstance(path, str) and not (path.endswith(".bwx") or os.path.isfile(path)):
        raise FileNotFoundError(
            f"{path} is no .bwx file; make one with: blockwright export {path} -o model.bwx"
        )
    program = path if isinstance(path, Program) else load(path, threads=threads, device=device)
    if (cache, cache_tokens) != (None, None) and not program._definition.notes.generation:
        raise ValueError("cache and cache_tokens are for a model that generates")
    room = None if cache_tokens is None else as_int(cache_tokens, "cache_tokens", 1)
    model, name = (
        ProgramModel(program, 32, None, cache, room),
        "the program" if program is path else path,
    )
    made = (
        model.task.make_pipeline(model) if model.takes_raw_input or model.notes.generation else None
    )
    if made is None:
        lacks = "preprocessing" if PIXEL_VALUES in program.inputs else "tokenizer"
        again = f"carries no {lacks}, which blockwright export adds where it can"
        cause = "has no task with a pipeline" if model.takes_raw_input else again
        raise ValueError(f"{name} {cause}; call it through bw.runtime.load")
    return made
