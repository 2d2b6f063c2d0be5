"""T5 and Whisper beside CTranslate2, on the same items, one at a time, with greedy decoding.

Both start from a text or from samples. The peer is given this file's tokens and spectrograms, and
Whisper is told the language, which neither then has to detect.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from blockwright.bench import sampling
from blockwright.bench.results import Result
from blockwright.core.extras import require
from blockwright.formats import sound
from blockwright.formats.generation_settings import GenerationSettings
from blockwright.tasks.datasets import Dataset
from blockwright.tasks.generator import Generator
from blockwright.tasks.programs import ProgramModel
from blockwright.tasks.speech import SpeechTask, Transcriber
from blockwright.tasks.word_errors import word_error_rate

Writer = Callable[[Any], str]

_MOST_NEW_TOKENS = 256
_PAUSE_SECONDS = 0.3  # for OpenMP's threads to stop spinning


def _is_speech(model: ProgramModel) -> bool:
    return isinstance(model.task, SpeechTask)


def _source_ids(model: ProgramModel, item: Sequence[str]) -> list[int]:
    return list(model.tokenizer.encode(item[0])[0].tolist())


def _make_ours(model: ProgramModel, language: str) -> Writer:
    if _is_speech(model):
        transcriber = Transcriber(model)
        return lambda samples: str(transcriber(samples, language=language)["text"])
    generate = partial(Generator(model).generate, num_beams=1, max_new_tokens=_MOST_NEW_TOKENS)
    return lambda item: generate(_source_ids(model, item)).text


def _make_peer(folder: Path, model: ProgramModel, language: str) -> Writer:
    library = require("ctranslate2", extra="peers", purpose="blockwright bench llm --ctranslate2")
    kind = library.models.Whisper if _is_speech(model) else library.Translator
    try:
        peer = kind(str(folder), intra_threads=model.program.threads)
    except RuntimeError as error:
        raise ValueError(f"CTranslate2 cannot load {folder}: {error}") from None
    settings, vocabulary = model.notes.generation or GenerationSettings(), model.tokenizer._inner

    def transcribe(samples: Any) -> str:
        features = sound.log_mel(samples, *model.program.inputs[sound.FEATURES].dims[1:])
        steering = settings.lang_to_id.get(f"<|{language}|>"), settings.task_to_id.get("transcribe")
        prompt = [
            settings.decoder_start_token_id,
            *filter(None, steering),
            settings.no_timestamps_token_id,
        ]
        given = library.StorageView.from_array(features[None])
        return model.decode(peer.generate(given, [prompt], beam_size=1)[0].sequences_ids[0])

    def translate(item: Any) -> str:
        tokens = list(map(vocabulary.id_to_token, _source_ids(model, item)))
        (found,) = peer.translate_batch([tokens], beam_size=1, max_decoding_length=_MOST_NEW_TOKENS)
        return model.decode(list(map(vocabulary.token_to_id, found.hypotheses[0])))

    return transcribe if _is_speech(model) else translate


def measure(
    models: dict[Path, ProgramModel],
    peers: Sequence[Path],
    dataset: Dataset,
    language: str,
    rounds: int,
) -> Iterator[Result]:
    """Without labels, errors are counted against the first file's texts."""
    first = next(iter(models.values()))
    writers = {file.name: _make_ours(model, language) for file, model in models.items()}
    writers |= {f"CTranslate2 {peer.name}": _make_peer(peer, first, language) for peer in peers}
    items = list(map(sound.read_samples, dataset.items)) if _is_speech(first) else dataset.items
    texts: dict[str, list[str]] = {}

    def write_all(name: str) -> None:
        texts[name] = list(map(writers[name], items))

    runs = {name: partial(write_all, name) for name in writers}
    times = sampling.measure(runs, rounds=rounds, pauses=dict.fromkeys(runs, _PAUSE_SECONDS))
    wanted = next(iter(texts.values())) if dataset.labels is None else dataset.labels
    for name, path in zip(writers, [*models, *peers], strict=True):
        files = path.iterdir() if path.is_dir() else [path]
        yield Result(f"llm/{name}/size", "B", [sum(file.stat().st_size for file in files)])
        yield Result(f"llm/{name}/word error rate", "", [word_error_rate(texts[name], wanted)])
        yield sampling.as_result(f"llm/{name}/items", times[name], len(items), "items/s")
