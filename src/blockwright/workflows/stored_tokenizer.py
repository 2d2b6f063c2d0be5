"""The tokenizer that a program carries, checked from raw text against transformers' own."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from blockwright.core.errors import CheckFailedError
from blockwright.program.notes import Notes
from blockwright.runtime.text import Tokenizer
from blockwright.runtime.tokenizing.opening import store_with_limit
from blockwright.workflows.text_model import TextModel

_MOST_PROBED_TOKENS = 8192


def _make_probes(model: TextModel) -> Iterator[tuple[str, ...]]:
    """Texts on which each setting of a tokenizer shows."""
    yield ("A fine film, and one that I would see again.",)
    yield (" Café NAÏVE, ﬁve Straßen: 1234.56€ 東京 \N{GRINNING FACE}\n\tdon't  stop ",)
    yield (" and ".join(model.tokenizer.all_special_tokens[:8]) + " as typed",)
    yield "Is it good?", "It is dull."
    # Each word is a token or more, and the two ends differ.
    long = " ".join(map(str, range(min(model.max_tokens, _MOST_PROBED_TOKENS) + 8)))
    yield (f"the {long} film",)
    yield "a fine film", f"the {long} film"


def _check_tokens(model: TextModel, tokenizer: Tokenizer, names: Sequence[str]) -> None:
    for parts in _make_probes(model):
        wanted = model.add_pooling_mask(model.encode(*([part] for part in parts)))
        for name, actual in zip(names, tokenizer.encode(*parts), strict=True):
            if actual.tolist() != wanted[name][0].tolist():
                raise CheckFailedError(
                    f"the program's {name} differ from those of transformers' "
                    f"{type(model.tokenizer).__name__} for the text {parts[0][:40]!r}; "
                    "use bw.export, whose program takes token ids"
                )


def store_tokenizer(model: TextModel, notes: Notes, input_names: Sequence[str]) -> bytes | None:
    """With the length limit in it. None for a tokenizer that exists only in Python."""
    if (backend := getattr(model.tokenizer, "backend_tokenizer", None)) is None:
        return None
    saved = json.loads(backend.to_str())
    stored = store_with_limit(saved, model.max_tokens, model.tokenizer.truncation_side)
    for name in dict.fromkeys([notes.prompt_name, *notes.prompts]):
        prompted = replace(model, sentence_setup=replace(model.sentence_setup, prompt_name=name))
        tokenizer = Tokenizer(stored, input_names, replace(notes, prompt_name=name))
        _check_tokens(prompted, tokenizer, input_names)
    return stored
