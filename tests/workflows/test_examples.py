"""Pruning reads a file's texts as the model's tokenizer does, a little at a time."""

import pytest
from saved_models import save_embedder

from blockwright.nn.hf.loading import ModelLoader
from blockwright.tasks import language_model
from blockwright.tasks.datasets import DataOptions
from blockwright.workflows import examples
from blockwright.workflows.demo import read_sentences
from blockwright.workflows.text_model import load_text_model

SENTENCES = read_sentences("calibration.txt")


@pytest.fixture
def make_rows(tmp_path, monkeypatch):
    def make(model, lines):
        """Each example's token ids, and the longest text that the tokenizer was given."""
        (file := tmp_path / "data.txt").write_text("\n".join(lines))
        call, sizes = type(model.tokenizer).__call__, []

        def call_and_note(self, texts, **options):
            sizes.append(len(texts) if isinstance(texts, str) else max(map(len, texts)))
            return call(self, texts, **options)

        with monkeypatch.context() as patch:
            patch.setattr(type(model.tokenizer), "__call__", call_and_note)
            made = examples.make_examples(
                model.task.read_dataset(file, model.notes, DataOptions()), model
            )
        return [row["input_ids"] for row in made.rows], max(sizes)

    return make


def test_texts_get_the_prompt_and_little_of_a_long_one_is_read(tiny_model, make_rows):
    options = {"prompts": {"query": "the story "}, "default_prompt_name": "query"}
    model = load_text_model(ModelLoader(str(save_embedder(tiny_model("BertModel"), **options))))
    lines = ["a film", " ".join(SENTENCES * 5)]
    rows, longest = make_rows(model, lines)
    prompted = [f"the story {line}" for line in lines]
    assert rows == model.tokenizer(prompted, truncation=True, max_length=24)["input_ids"]
    assert longest < 2000 < len(lines[1])


def test_running_text_is_tokenised_in_pieces(tiny_model, make_rows, monkeypatch):
    monkeypatch.setattr(language_model, "_CHARACTERS_AT_ONCE", 100)
    model = load_text_model(ModelLoader(str(tiny_model("GPT2LMHeadModel"))))
    rows, longest = make_rows(model, SENTENCES)
    whole = model.tokenizer("\n".join(SENTENCES), add_special_tokens=False)["input_ids"]
    assert rows == [whole[at : at + 24] for at in range(0, len(whole) - 1, 24)]
    assert longest <= 200
