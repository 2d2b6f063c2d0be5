"""What `blockwright generate` does: a user's messages, answered in turn."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

from blockwright.runtime import Program
from blockwright.tasks import TASKS
from blockwright.tasks.generator import Generation, Generator, PromptTooLongError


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

    def _prompt(self, message: str) -> Any:
        return (
            [*self._opening, *self._turns, {"role": "user", "content": message}]
            if self._is_chat
            else message
        )

    def answer_once(self, message: str) -> Generation:
        return self._generator.generate(self._prompt(message), **self._options)

    def _start(self, message: str, announce: Callable[[str], object]) -> Iterator[str]:
        while True:
            try:
                return self._generator.stream(self._prompt(message), **self._options)
            except PromptTooLongError:
                if not self._turns:
                    raise
                # Half at once, since each cut means reading all the rest again.
                del self._turns[: max(len(self._turns) // 4 * 2, 2)]
                announce("The context is full, so the oldest messages are forgotten.")

    def answer(
        self, message: str, show: Callable[[str], object], announce: Callable[[str], object] = print
    ) -> None:
        """An answer that is interrupted is remembered as far as it came."""
        pieces: list[str] = []
        with closing(self._start(message, announce)) as stream:  # type: ignore[type-var]
            try:
                for piece in stream:
                    pieces.append(piece)
                    show(piece)
            finally:
                turn = {"user": message, "assistant": "".join(pieces)} if self._is_chat else {}
                self._turns += [{"role": role, "content": text} for role, text in turn.items()]
