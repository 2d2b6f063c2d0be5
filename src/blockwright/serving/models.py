"""The files that a server runs, and the ways in which its routes run them."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from blockwright.formats import sound
from blockwright.formats.pictures import Picture
from blockwright.runtime.batch_queue import BatchQueue, QueuedRequest, count_tokens
from blockwright.runtime.batching import QueuedItem, add_item_number
from blockwright.runtime.text import as_texts, is_text
from blockwright.serving.generating import GenerationLoop
from blockwright.serving.limits import Limits
from blockwright.serving.metrics import Metrics
from blockwright.serving.refusals import Cause, RefusalError
from blockwright.serving.workers import Workers
from blockwright.tasks.generator import Generation, Generator
from blockwright.tasks.model import Outputs, first_output
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.speech import Transcriber

Result = TypeVar("Result")

MOST_RECORDING_HOURS = 1
_BATCH_ITEMS = 64
_QUICK_CHARACTERS = 2000  # tokenising these takes less time than handing them to a thread
_ITEM_CHARACTERS = 200  # what an item takes beside its text, in those terms
# A long text's tokens, or a decoded picture or recording, can take hundreds of MB.
_MANY_WORKERS, _FEW_WORKERS = 32, 4
_LARGE_TEXT_BYTES, _LARGE_FILE_BYTES = 64 << 10, 2 << 20
_WARM_UP_WORDS = (4,), (24,), (8, 24, 48), (12,) * 16, (400,)
_HOW_TO_TRUNCATE = (
    '; shorten it, or start the server with --truncate, or send "truncate": true on TEI\'s routes'
)
_UNNAMED = None, "", "dummy", "tgi"  # huggingface_hub's client sends those for an address


class TextOptions(NamedTuple):
    prompt: str | None = None
    truncates: bool | None = None
    """None stands for the server's setting."""
    side: str | None = None


class ServedModel:
    def __init__(
        self, name: str, model: ProgramModel, limits: Limits, metrics: Metrics, truncates: bool
    ) -> None:
        self.name, self.limits, self.truncates, self._metrics = name, limits, truncates, metrics
        self.model, self.loaded_at, program = model, int(time.time()), model.program
        self.pipeline: Any = None
        # A language model that cannot generate here still takes tensors.
        with suppress(*[ValueError] * model.task.generates):
            if model.takes_raw_input or model.can_generate:
                self.pipeline = model.task.make_pipeline(model)
        engine = program._requests.state.engine
        self.queue = BatchQueue(program._make_mapper(_BATCH_ITEMS), engine, self._count)
        self.takes_files = bool(model.notes.preprocessing) or isinstance(self.pipeline, Transcriber)
        # Large bodies have workers of their own, so that they hold up no small ones.
        self._for_small = Workers(_FEW_WORKERS if self.takes_files else _MANY_WORKERS)
        self._for_large = Workers(_FEW_WORKERS)
        self._for_tokenising = Workers(1)  # more would only keep the GIL from the event loop
        if isinstance(self.pipeline, Generator):
            self.generation_loop = GenerationLoop(model.scheduler, self._count_generated)

    def _count(self, items: int, tokens: int) -> None:
        self._metrics.batch_items(self.name).observe(items)
        self._metrics.tokens(self.name, "input").inc(tokens)

    def _count_generated(self, result: Generation) -> None:
        self._metrics.tokens(self.name, "input").inc(result.prompt_tokens)
        self._metrics.tokens(self.name, "output").inc(len(result.token_ids))

    def warm_up(self) -> None:
        """Load the tokenizer, and the kernels for the usual sizes."""
        if isinstance(self.pipeline, Transcriber):
            self.pipeline(np.full(sound.RATE // 2, 0.001, np.float32))
        elif isinstance(self.pipeline, Generator):
            for tokens in (1, min(40, self.pipeline.context_length // 2)):
                self.pipeline.generate([0] * tokens, max_new_tokens=2)
        elif self.model.notes.preprocessing:
            list(self.model.map([Picture("of grey", np.full((64, 64, 3), 128, np.uint8))]))
        elif self.pipeline is not None:
            programs = [self.model.program]
            if self.model.notes.defers_below:  # whose first stage may defer none of these
                programs.append(self.model.program._with_notes(defers_below=0.0))
            for program, counts in product(programs, _WARM_UP_WORDS):
                list(program.map("a " * count for count in counts))
        elif not (program := self.model.program)._may_not_end:
            sizes = {name: max(least, 1) for name, (least, _) in program._definition.ranges.items()}
            types = [given.bind_sizes(sizes) for given in program.inputs.values()]
            with suppress(ValueError):  # it may not take ones
                program(*(np.ones(given.dims, given.dtype) for given in types))

    def check_count(self, count: int) -> None:
        if not count:
            raise RefusalError(Cause.EMPTY, "the request has no inputs")
        if count > (most := self.limits.max_items):
            message = f"the request has {count:,} items, and the limit is {most:,}"
            raise RefusalError(Cause.TOO_MANY, message)

    def check_tokens(self, count: int) -> None:
        if count > (most := self.limits.max_tokens):
            raise RefusalError(Cause.TOO_MANY, f"the request has over {most:,} tokens together")

    def _tokenize(self, item: Any, number: int, options: TextOptions) -> tuple[np.ndarray, ...]:
        tokenizer, most = self.model.tokenizer, self.model.max_tokens
        if not is_text(item):
            arrays, is_refused = tokenizer.inputs_for_ids(item), len(item) > most
        else:
            arrays, is_cut = tokenizer.encode_and_cut(as_texts(item), options.prompt, options.side)
            truncates = self.truncates if options.truncates is None else options.truncates
            is_refused = is_cut and not truncates
        if is_refused:
            cure = _HOW_TO_TRUNCATE if is_text(item) else "; token ids are never truncated"
            message = f"item {number} has more than the {most:,} tokens that this model reads{cure}"
            raise RefusalError(Cause.TOO_LONG, message)
        return tuple(arrays)

    def prepare_items(
        self, items: Iterable[Any], options: TextOptions, is_tokenized: Callable[[Any], bool]
    ) -> Iterator[QueuedItem]:
        """`is_tokenized` tells the items that go through the tokenizer."""
        tokens = 0
        for number, item in enumerate(items, 1):
            try:
                given = self._tokenize(item, number, options) if is_tokenized(item) else item
                prepared = self.queue.mapper.prepare_item(given)
            except (ValueError, TypeError) as error:
                raise add_item_number(error, number) from None
            self.check_tokens(tokens := tokens + count_tokens(prepared))
            yield prepared

    async def run_texts(self, items: Sequence[Any], options: TextOptions) -> tuple[np.ndarray, int]:
        """For texts, pairs or lists of ids: a row of the first output each, and all the tokens."""
        self.check_count(len(items))
        preparing = self.prepare_items(items, options, lambda item: True)
        size = sum(len(str(item)) + _ITEM_CHARACTERS for item in items)
        if size < _QUICK_CHARACTERS:
            prepared = list(preparing)
        else:
            prepared = await self.run_blocking(
                lambda model: model.collect(preparing), size, only_tokenises=True
            )
        outputs = await asyncio.wrap_future(self.queue.submit(prepared))
        rows = np.array(list(map(first_output, outputs)))
        if not np.isfinite(rows).all():
            raise RefusalError(Cause.FAILED, "the model's outputs are not finite")
        return rows, sum(map(count_tokens, prepared))

    async def run_blocking(
        self, work: Callable[["QueuedModel"], Result], size: int, *, only_tokenises: bool = False
    ) -> Result:
        """In a thread, for a body of `size` bytes. Its model stops if this is cancelled."""
        is_large = size > (_LARGE_FILE_BYTES if self.takes_files else _LARGE_TEXT_BYTES)
        for_small = self._for_tokenising if only_tokenises else self._for_small
        model = QueuedModel(self)
        try:
            return await (self._for_large if is_large else for_small).run(lambda: work(model))
        finally:
            model.cancel()


class QueuedModel(ProgramModel):
    """One request's view of a served model. Its items share batches with other requests'."""

    def __init__(self, served: ServedModel) -> None:
        vars(self).update(vars(served.model))
        self._served, self._is_cancelled = served, False
        self._request: QueuedRequest | None = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._request is not None:
            self._request.cancel()

    def check_still_wanted(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def collect(self, items: Iterable[Result]) -> list[Result]:
        collected = []
        for item in items:
            self.check_still_wanted()
            collected.append(item)
        return collected

    def map(
        self, items: Iterable[Any], *, prompt: str | None = None, batch_size: int | None = None
    ) -> Iterator[Outputs]:
        served = self._served
        prepared = self.collect(
            served.prepare_items(self.prepare(items), TextOptions(prompt), is_text)
        )
        self._request = request = served.queue.submit(prepared)
        if self._is_cancelled:
            request.cancel()
        return iter(request.result())


class ModelCatalog:
    def __init__(self, models: Iterable[ServedModel]) -> None:
        self.models = {served.name: served for served in models}
        self._unready: str | None = "the server is warming up"

    @cached_property
    def warming(self) -> Future[None]:
        """The first look at it starts that, in the background, so that `/health` can answer."""
        return ThreadPoolExecutor(1).submit(self.warm_up)

    def warm_up(self) -> None:
        for name, served in self.models.items() if self._unready else ():
            try:
                served.warm_up()
            except Exception as error:
                self._unready = f"the model {name!r} cannot run: {error}"
                raise
        self._unready = None

    def check_ready(self) -> None:
        if self._unready:
            self.warming.done()  # a mounted application is told of no start
            raise RefusalError(Cause.NOT_READY, self._unready)

    def _look_up(self, name: str) -> ServedModel:
        with suppress(KeyError):
            return self.models[name]
        on_hub = [one for one in self.models.values() if one.model.notes.model == name]
        if len(on_hub) != 1:
            message = f"there is no model {name[:80]!r}; this server has {', '.join(self.models)}"
            raise RefusalError(Cause.NO_MODEL, message, "model")
        return on_hub[0]

    def find(
        self,
        name: str | None,
        kind: Any = object,
        noun: str = "a model",
        suits: Callable[[ServedModel], bool] = lambda served: True,
    ) -> ServedModel:
        """`kind` is a class of pipeline. Without a name, there must be just one of that kind."""
        is_named = name in self.models or name not in _UNNAMED
        among = [self._look_up(str(name))] if is_named else self.models.values()
        found = [one for one in among if isinstance(one.pipeline, kind) and suits(one)]
        if not found:
            lack = f"{name!r} does another task" if is_named else "this server has none"
            raise RefusalError(Cause.OTHER_TASK, f"this route needs {noun}, and {lack}", "model")
        if len(found) > 1:
            names = ", ".join(one.name for one in found)
            message = f"name one of {names}: as the model, or with /models/NAME before the route"
            raise RefusalError(Cause.INVALID, message, "model")
        return found[0]
