"""Speech recognition with Whisper."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.formats import sound
from blockwright.formats.generation_settings import GenerationSettings
from blockwright.formats.listings import read_listed_files
from blockwright.program.notes import Notes
from blockwright.runtime.generating.choosing import Sampler, TokenRules
from blockwright.runtime.generating.decoding import Decoding
from blockwright.tasks.base import Answer, RunOptions, Task
from blockwright.tasks.datasets import DataOptions, Dataset
from blockwright.tasks.model import Model
from blockwright.tasks.pipeline import Pipeline, as_list
from blockwright.tasks.whisper_tokens import TICK_SECONDS, WhisperRules, language_of
from blockwright.tasks.word_errors import WORD_ERROR_RATE

_TICK = round(TICK_SECONDS * sound.RATE)
_LEAST_SAMPLES = 5 * _TICK
_TRANSCRIPT_COLUMNS = "text", "transcript", "transcription", "sentence"


class Transcriber(Pipeline):
    """Whisper. Call it as transformers' `automatic-speech-recognition` pipeline."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._stepper = model.scheduler.stepper
        self._settings = model.notes.generation or GenerationSettings()
        self._filters, self._frames = self.program.inputs[sound.FEATURES].shape[1:]
        self._languages = {language_of(name): at for name, at in self._settings.lang_to_id.items()}

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that it knows."""
        return sorted(self._languages) or ["en"]

    def _find_openings(self, language: str | None, task: str) -> list[list[int]]:
        if language is not None and language not in self.languages:
            raise ValueError(
                f"language must be a code such as 'en', got {language!r}; "
                f"this model has {', '.join(self.languages)}"
            )
        if task not in (tasks := self._settings.task_to_id or ["transcribe"]):
            raise ValueError(f"task must be {' or '.join(map(repr, tasks))} here, got {task!r}")
        if not self._languages:
            return []
        choices = [self._languages[language]] if language else list(self._languages.values())
        return [choices, [self._settings.task_to_id[task]]]

    def _decode_window(
        self, samples: np.ndarray, openings: list[list[int]], *, is_timed: bool
    ) -> tuple[WhisperRules, list[int]]:
        """The tokens after the first. Those that leave no choice are given as the prompt."""
        settings, scheduler = self._settings, self._model.scheduler
        openings = openings + [[settings.no_timestamps_token_id or 0]] * (not is_timed)
        known = [token for (token,) in openings] if all(len(one) == 1 for one in openings) else []
        prompt, whole = (
            [settings.decoder_start_token_id or 0, *known],
            WhisperRules(settings, openings, is_timed),
        )
        plain = replace(settings, suppress_tokens=(), begin_suppress_tokens=())
        most = self._stepper.context - len(prompt)
        rules = TokenRules(
            plain, len(prompt), most, lambda scores, new: whole(scores, [*known, *new])
        )
        source = {sound.FEATURES: sound.log_mel(samples, self._filters, self._frames)}
        scheduler.submit(decoding := Decoding(prompt, rules, Sampler(), source=source))
        try:
            while not decoding.has_ended:
                self._model.check_still_wanted()
                scheduler.step_or_wait(lambda: decoding.has_ended)
        finally:
            scheduler.cancel(decoding)
        if decoding.error:
            raise decoding.error
        return whole, known + decoding.new_tokens

    def _transcribe(
        self, recording: Any, language: str | None, task: str | None, *, is_timed: bool
    ) -> dict[str, Any]:
        language = self._settings.default_language if language is None else language
        task = self._settings.default_task if task is None else task
        openings, window = self._find_openings(language, task), self._frames * sound.HOP
        samples, first, chunks = sound.read_samples(recording), 0, []
        # A long recording is cut where a segment ends, so it needs their times.
        is_timed = is_timed or len(samples) > window
        while len(heard := samples[first : first + window]) >= _LEAST_SAMPLES:
            if not heard.any():  # Whisper would make up some words
                first += window
                continue
            rules, tokens = self._decode_window(heard, openings, is_timed=is_timed)
            openings = [[token] for token in tokens[: len(openings)]]
            segments, resumed = rules.split(tokens)
            for start, end, words in segments:
                if end is not None or resumed is None:
                    ends = (
                        min(start * _TICK, len(heard)),
                        min(end * _TICK if end else window, len(heard)),
                    )
                    times = tuple(round((first + at) / sound.RATE, 2) for at in ends)
                    chunks.append({"timestamp": times, "text": self._model.decode(words)})
            first += resumed * _TICK if resumed else window
        found = [code for code, at in self._languages.items() if [[at]] == openings[:1]]
        text = "".join(str(chunk["text"]) for chunk in chunks)
        return {
            "text": text,
            "language": next(iter(found), None if self._languages else "en"),
            "chunks": chunks,
        }

    def __call__(
        self,
        recordings: Any,
        *,
        language: str | None = None,
        task: str | None = None,
        return_timestamps: bool = False,
        return_language: bool = False,
    ) -> Any:
        """Write down what is said in a recording of up to six hours.

        Args:
            recordings: A WAV, FLAC, MP3 or OGG file, as a path, open or as bytes; an array of
                samples at 16 kHz; a dict with an array as `raw`, and its `sampling_rate`; or a list
                of any of those.
            language: The code of the language that is spoken, such as "de". The default is the one
                that the model's config names, or else the one that it hears at the start.
            task: "transcribe", or "translate" for a text in English. The default is the config's.
            return_timestamps: Whether the result has `chunks`: a list of `{"timestamp", "text"}`,
                each with its start and end in seconds.
            return_language: Whether the result has the `language`.

        Returns:
            A dict with the `text`, or a list of those. As in transformers, it begins with a space.

        Raises:
            FormatError: If a recording cannot be read, or is too long. It is named.
            ValueError: If the model does not have the language or the task.
            ImportError: If the `[audio]` extra is not installed.
        """
        if not isinstance(return_timestamps, bool):
            raise ValueError(f"return_timestamps must be True or False, got {return_timestamps!r}")
        is_one = sound.is_recording(recordings)
        keys = ["text", *["language"] * return_language, *["chunks"] * return_timestamps]
        results = []
        for recording in [recordings] if is_one else as_list(recordings, "recordings"):
            found = self._transcribe(recording, language, task, is_timed=return_timestamps)
            results.append({key: found[key] for key in keys})
        return results[0] if is_one else results


class SpeechTask(Task):
    name = "speech"
    architecture_table = "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"
    generates = True
    has_batch_axis = False
    run_options = "language", "translate", "timestamps"
    quality = agreement = (WORD_ERROR_RATE,)

    def matches_config(self, config: Any) -> bool:
        return bool(config.is_encoder_decoder) and getattr(config, "model_type", "") == "whisper"

    def answer_items(
        self, model: Model, items: Iterable[Any], options: RunOptions
    ) -> Iterator[Answer]:
        transcriber = Transcriber(model)
        for item in items:
            if not isinstance(item, Path):
                raise ValueError(
                    "this model takes recordings: a file, a folder or a table of paths"
                )
            found = transcriber(
                item,
                language=options.language,
                task="translate" if options.translate else None,
                return_timestamps=bool(options.timestamps),
                return_language=True,
            )
            yield Answer(found | {"text": found["text"].strip()}, {})

    def make_pipeline(self, model: Model) -> Pipeline:
        return Transcriber(model)

    def make_dataset(self, items: Sequence[Any], labels: Any = None) -> Dataset:
        def predict(model: Model) -> list[str]:
            return list(map(self.summarize, self.answer_items(model, items, RunOptions())))

        quality = () if labels is None else self.quality
        return Dataset(items, predict, quality, self.agreement, labels, noun="recordings")

    def read_dataset(self, path: Path, notes: Notes, options: DataOptions) -> Dataset:
        names = _TRANSCRIPT_COLUMNS if options.wants_labels else ()
        paths, table, summary = read_listed_files(path, sound.RECORDINGS, options.columns, names)
        if options.wants_labels and table is None and path.is_dir():
            summary += f"; it has no {sound.RECORDINGS.labels_file}"
        rows = (table.labels or []) if table else []
        texts = options.choose([str(cell) for cell, *_ in rows]) if rows else None
        return replace(self.make_dataset(options.choose(paths), texts), summary=summary)
