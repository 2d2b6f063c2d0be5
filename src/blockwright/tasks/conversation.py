"""What `blockwright generate` does: a user's messages, answered in turn."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from blockwright.runtime import Program
from blockwright.tasks import TASKS
from blockwright.tasks.generator import (
    Generation,
    GenerationRequest,
    Generator,
    PromptTooLongError,
    read_options,
)


class Conversation:
    """Without a chat template, or if `is_raw`, each message is a prompt of its own.

    A temperature of None in `options` stands for the model's.
    """

    def __init__(
        self, generator: Generator, system: str | None, options: Mapping[str, Any], *, is_raw: bool
    ) -> None:
        self._generator, self._is_chat = generator, generator.has_chat_template and not is_raw
        if system is not None and not self._is_chat:
            raise ValueError(
                "--system needs a chat template, which this model lacks or --raw leaves out"
            )
        self._opening = [{"role": "system", "content": system}] if system is not None else []
        self._turns: list[dict[str, str]] = []
        self._options, settings = dict(options), generator._settings
        if options["temperature"] is None:
            is_asked = any(options[key] is not None for key in ("top_k", "top_p"))
            samples = (settings.do_sample or is_asked) and (options["num_beams"] or 1) == 1
            self._options["temperature"] = settings.temperature * samples

    @staticmethod
    def check_writes_text(program: Program, name: str) -> None:
        task = TASKS[program._definition.notes.task]
        if not task.generates or "timestamps" in task.run_options:
            raise ValueError(
                f"{name} is no language model, since its task is {task.name}; use blockwright run"
            )

    def _prompt(self, message: str, forgotten: int = 0) -> Any:
        if not self._is_chat:
            return message
        return [*self._opening, *self._turns[forgotten:], {"role": "user", "content": message}]

    def answer_once(self, message: str) -> Generation:
        return self._generator.generate(self._prompt(message), **self._options)

    def _prepare(self, message: str, announce: Callable[[str], object]) -> GenerationRequest:
        """A message that is too long by itself raises, and then nothing has been forgotten."""
        options, forgotten = read_options(self._options), 0
        wanted = min(options.max_new_tokens, self._generator.context_length // 4)
        while forgotten < len(self._turns):
            with suppress(PromptTooLongError):
                if (
                    self._generator._prepare(self._prompt(message, forgotten), options).most_new
                    >= wanted
                ):
                    break
            # Half at once, since each cut means reading all the rest again.
            forgotten += max((len(self._turns) - forgotten) // 4 * 2, 2)
        request = self._generator._prepare(self._prompt(message, forgotten), options)
        if forgotten:
            del self._turns[:forgotten]
            announce("The context is full, so the oldest messages are forgotten.")
        return request

    def answer(
        self, message: str, show: Callable[[str], object], announce: Callable[[str], object]
    ) -> None:
        """An answer that is interrupted is remembered as far as it came."""
        pieces, request = list[str](), self._prepare(message, announce)
        with closing(request):
            try:
                for piece in request.pieces():
                    pieces.append(piece)
                    show(piece)
            finally:
                turn = {"user": message, "assistant": "".join(pieces)} if self._is_chat else {}
                self._turns += [{"role": role, "content": text} for role, text in turn.items()]
                show("\n")
        if request.result().finish_reason == "length":
            is_asked = request.most_new == self._options["max_new_tokens"]
            limit = "--max-new-tokens" if is_asked else "the end of the context"
            announce(f"The answer was cut at {limit}, after {request.most_new:,} tokens.")
