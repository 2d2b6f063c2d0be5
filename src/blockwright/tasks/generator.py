"""The pipeline of the models that write text: causal language models and encoder-decoders."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from blockwright.core.arguments import as_int, as_number
from blockwright.formats.generation_settings import GenerationSettings
from blockwright.layout import Mask
from blockwright.runtime.generating.beams import BeamSearch
from blockwright.runtime.generating.choosing import Sampler, TokenRules
from blockwright.runtime.generating.decoding import Decoding
from blockwright.runtime.generating.page_masks import PageMask
from blockwright.runtime.generating.scheduler import Scheduler
from blockwright.runtime.generating.stepper import MOST_SEQUENCES
from blockwright.tasks.chat import render_chat
from blockwright.tasks.model import Model
from blockwright.tasks.pipeline import Pipeline, as_list, check_texts
from blockwright.tasks.text_stream import TextStream

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int] | np.ndarray

_MOST_CHARACTERS_A_TOKEN = 64


class PromptTooLongError(ValueError):
    pass


@dataclass(frozen=True)
class Generation:
    """What a `Generator` wrote for one prompt.

    Args:
        text, token_ids, finish_reason, prompt_tokens, reused_tokens: As the attributes.

    Attributes:
        text: The new text, without special tokens, and cut before any stop string.
        token_ids: The new tokens. The one that ended the text is the last of them.
        finish_reason: "stop" after an end token or a stop string, or "length" if `max_new_tokens`
            or the context ran out.
        prompt_tokens: How many tokens the prompt had.
        reused_tokens: How many of those were in the cache already, from an earlier prompt.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    reused_tokens: int


def _as_real(number: Any, name: str, wanted: str, is_fine: Any) -> float:
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, got {type(number).__name__}")
    if not (math.isfinite(number) and is_fine(number)):
        raise ValueError(f"{name} must be {wanted}, got {number}")
    return float(number)


@dataclass(frozen=True, kw_only=True)
class _Options:
    """As `Generator.generate` takes them."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    repetition_penalty: float | None = None
    min_new_tokens: int | None = None
    num_beams: int | None = None
    mask: Mask | None = None
    drafts: bool = True
    timeout: float | None = None

    def make_sampler(self, settings: GenerationSettings) -> Sampler:
        top_p = settings.top_p if self.top_p is None else self.top_p
        return Sampler(
            _as_real(self.temperature, "temperature", "0 or more", lambda x: x >= 0),
            settings.top_k if self.top_k is None else as_int(self.top_k, "top_k", 0),
            _as_real(top_p, "top_p", "above 0 and at most 1", lambda x: 0 < x <= 1),
            None if self.seed is None else as_int(self.seed, "seed", 0),
        )

    def override(self, settings: GenerationSettings) -> GenerationSettings:
        changes: dict[str, Any] = {"num_beams": 1} if self.temperature else {}
        if (penalty := self.repetition_penalty) is not None:
            changes["repetition_penalty"] = _as_real(
                penalty, "repetition_penalty", "above 0", lambda x: x > 0
            )
        if self.min_new_tokens is not None:
            changes |= {
                "min_new_tokens": as_int(self.min_new_tokens, "min_new_tokens", 0),
                "min_length": 0,
            }
        if self.num_beams is not None:
            changes["num_beams"] = as_int(self.num_beams, "num_beams", 1, MOST_SEQUENCES)
            if self.temperature and self.num_beams > 1:
                raise ValueError("beam search does not sample, so it needs a temperature of 0")
        return replace(settings, **changes) if changes else settings

    @property
    def stops(self) -> list[str]:
        stops = check_texts(() if self.stop is None else self.stop, "stop")
        if "" in stops:
            raise ValueError("a stop string cannot be empty")
        return stops


class GenerationRequest:
    def __init__(
        self,
        scheduler: Scheduler,
        decoding: Decoding,
        text: TextStream,
        prompt_tokens: int,
        timeout: float | None,
    ) -> None:
        self._scheduler, self._decoding, self._text = scheduler, decoding, text
        self.prompt_tokens, self._pieces_taken = prompt_tokens, 0
        self._timeout = math.inf if timeout is None else as_number(timeout, "timeout")
        self._deadline = time.monotonic() + self._timeout

    @property
    def has_ended(self) -> bool:
        return self._decoding.has_ended

    @property
    def most_new(self) -> int:
        """As was asked, or what the context has room for."""
        return self._decoding.rules.most_new

    def start(self) -> "GenerationRequest":
        self._scheduler.submit(self._decoding)
        return self

    def close(self) -> None:
        self._scheduler.cancel(self._decoding)

    def _run_until(self, is_ready: Callable[[], object]) -> None:
        self._scheduler.run_until(
            lambda: self.has_ended or is_ready() or time.monotonic() > self._deadline
        )
        if not self.has_ended and time.monotonic() > self._deadline:
            raise TimeoutError(f"generating took longer than its timeout of {self._timeout:g} s")

    def result(self) -> Generation:
        decoding = self._decoding
        self._run_until(lambda: False)
        if decoding.error:
            raise decoding.error
        self._text.finish()
        counts = self.prompt_tokens, decoding.reused_tokens
        return Generation(
            "".join(self._text.pieces), decoding.new_tokens, str(decoding.finish_reason), *counts
        )

    def take_pieces(self) -> list[str]:
        """Those that have come since it was last asked. The last come with `result`."""
        new = self._text.pieces[self._pieces_taken :]
        self._pieces_taken += len(new)
        return new

    def pieces(self) -> Iterator[str]:
        with closing(self.start()):
            while not self.has_ended:
                self._run_until(lambda: len(self._text.pieces) > self._pieces_taken)
                yield from self.take_pieces()
            self.result()
            yield from self.take_pieces()


class Generator(Pipeline):
    """A language model or an encoder-decoder, which writes text.

    Calls from several threads run as one batch, and each gets the tokens that it would get alone.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._stepper = model.scheduler.stepper
        self._settings = model.notes.generation or GenerationSettings()

    @property
    def context_length(self) -> int:
        """The most tokens of a prompt and its continuation, or of an encoder-decoder's output."""
        return self._stepper.context

    @property
    def has_chat_template(self) -> bool:
        """Whether it takes messages."""
        return bool(self._settings.chat_template)

    @property
    def tokens_in_use(self) -> int:
        """How much of `cache_tokens` the running requests now take up."""
        return self._model.scheduler.tokens_in_use

    def _encode(self, prompt: Any, limit: int) -> tuple[list[int], bool]:
        """Its tokens, and whether the new text continues it."""
        given: list[Any] = [prompt] if isinstance(prompt, str) else as_list(prompt, "the prompt")
        is_chat = bool(given) and isinstance(given[0], Mapping)
        if is_chat or isinstance(prompt, str):
            text = render_chat(self._settings, given) if is_chat else prompt
            if len(text) > _MOST_CHARACTERS_A_TOKEN * (limit + 1):
                raise PromptTooLongError(
                    f"the prompt has {len(text):,} characters, far past {limit:,} tokens"
                )
            given = self._model.tokenizer.whole_ids(text, adds_special=not is_chat)
        elif given and isinstance(given[0], str):
            raise TypeError(
                "the prompt is a list of texts; for several prompts, use generate_batch"
            )
        if not given:
            raise ValueError("the prompt is empty")
        if len(given) > limit:
            raise PromptTooLongError(
                f"the prompt has {len(given):,} tokens, but this model takes at most {limit:,}"
            )
        most = self._stepper.vocabulary - 1
        return [as_int(token, "a token's id", 0, most) for token in given], not is_chat

    def _prepare(
        self, prompt: Any, options: _Options, room: int | None = None
    ) -> GenerationRequest:
        """With `room`, it writes no more tokens than the prompt leaves of so many."""
        stepper, sampler = self._stepper, options.make_sampler(self._settings)
        settings, mask = (
            options.override(self._settings),
            None if options.mask is None else PageMask(options.mask),
        )
        context = min(stepper.context, mask.length) if mask else stepper.context
        ids, continues = self._encode(prompt, stepper.source_limit or context - 1)
        start, source = ids, None
        if stepper.source_limit:
            start, source = [settings.decoder_start_token_id or 0], {"input_ids": np.array(ids)}
        most = min(as_int(options.max_new_tokens, "max_new_tokens", 1), context - len(start))
        most = most if room is None else max(min(most, room - len(ids)), 1)
        rules = TokenRules(settings, len(start), most)
        text = TextStream(
            self._model.decode,
            ids if continues and not source else (),
            options.stops,
            cleans=settings.clean_up_tokenization_spaces,
        )
        decoding = (
            BeamSearch(start, rules, text.add, source, mask)
            if settings.num_beams > 1
            else Decoding(
                start, rules, sampler, text.add, source, mask, drafts=bool(options.drafts)
            )
        )
        return GenerationRequest(self._model.scheduler, decoding, text, len(ids), options.timeout)

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """Continue a text, answer a chat, or give an encoder-decoder's output for a text.

        The model's generation config applies, as in transformers, except that the likeliest token
        is taken unless you give a `temperature`, and that its limits on length do not count.

        | Option | Default | Meaning |
        |---|---|---|
        | `max_new_tokens` | 256 | The most tokens to write |
        | `temperature` | 0.0 | Above 0, tokens are sampled, and more freely the higher it is |
        | `top_k` | The model's, or 50 | Sample among only so many tokens. 0 is no limit. |
        | `top_p` | The model's | Sample among the likeliest that have this share together |
        | `seed` | None | The same seed gives the same sample |
        | `stop` | None | A text, or a list of them, before which the output ends |
        | `repetition_penalty` | The model's | Above 1, tokens that have come are less likely |
        | `min_new_tokens` | The model's | So many come before an end token may |
        | `num_beams` | The model's | Above 1, beam search takes the place of the likeliest token |
        | `mask` | None | A `bw.Mask` that limits which earlier tokens each token sees |
        | `drafts` | True | Whether to guess ahead where the text repeats. It changes only speed. |
        | `timeout` | None | The seconds after which it stops, and raises `TimeoutError` |

        Args:
            prompt: A text, which is taken as it is; a list of `{"role", "content"}`, which goes
                through the model's chat template; or a list of token ids.
            **options: Those of the table.

        Returns:
            The `Generation`.

        Raises:
            ValueError: If the prompt is empty or past the context, or an option is out of range.
            TypeError: If the prompt or an option has another type, or an option is unknown.
        """
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Generation]:
        """Generate for several prompts at once, which is several times as fast as one by one.

        Args:
            prompts: The prompts, each as `generate` takes one.
            **options: As `generate` takes them.

        Returns:
            A `Generation` for each, the same as `generate` would give.
        """
        chosen = read_options(options)
        requests = [self._prepare(prompt, chosen) for prompt in as_list(prompts, "prompts")]
        with ExitStack() as stack:
            for request in requests:
                stack.enter_context(closing(request)).start()
            return [request.result() for request in requests]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Generate, and give the text as it comes.

        Leaving the loop, or closing the iterator, cancels the rest and frees its part of the cache.

        Args:
            prompt, **options: As `generate` takes them.

        Returns:
            An iterator of pieces, which together are the `text` that `generate` gives. No piece
            ends within a character.
        """
        return self._prepare(prompt, read_options(options)).pieces()


def read_options(given: Mapping[str, Any]) -> _Options:
    if unknown := given.keys() - (known := _Options.__annotations__.keys()):
        raise TypeError(f"there is no option {min(unknown)!r}; there are {', '.join(known)}")
    return _Options(**given)
