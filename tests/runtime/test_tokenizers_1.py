"""`tokenizers` 1 gives what the installed one does. It lies apart, as transformers refuses it."""

import json
import os
import random
import subprocess
import sys

import pytest
import tokenizers
from generating_models import save_generator
from tiny_models import tiny_model
from tokenizers import decoders, normalizers, pre_tokenizers
from trained_tokenizers import KINDS, SENTENCES, train

from blockwright.workflows.export import ExportSettings, run_export

__all__ = ["tiny_model"]

ODD = [
    "Café",
    "NAÏVE,",
    "ﬁve",
    "1234.56€",
    "東京",
    "\N{GRINNING FACE}",
    "\n\t",
    " ",
    "don't",
    "[SEP]",
]
ODD += [
    "ab\N{SNOWMAN}cd",
    "x" * 150,
    "a\N{NO-BREAK SPACE}b",
    "한국어",
    "\N{SNOWMAN}\x85so",
    "\u201cAda\u201d's",
]
DECODERS = {"wordpiece": decoders.WordPiece(), "unigram": decoders.Metaspace()}


@pytest.fixture
def run_with_both():
    if not (folder := os.environ.get("BLOCKWRIGHT_TEST_TOKENIZERS_1")):
        pytest.skip("BLOCKWRIGHT_TEST_TOKENIZERS_1 is not set; see CONTRIBUTING.md")

    def run(code, *arguments):
        """The code prints JSON."""
        code = f"import json, sys, tokenizers; print(tokenizers.__version__[0])\n{code}"
        command = [sys.executable, "-c", code, *map(str, arguments)]
        old, new = (
            subprocess.check_output(command, env=os.environ | extra, text=True)
            for extra in ({}, {"PYTHONPATH": folder})
        )
        assert (old[0], new[0]) == ("0", "1")
        return json.loads(old[1:]), json.loads(new[1:])

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_and_their_places_are_the_same(run_with_both, tmp_path, kind):
    tokenizer = tokenizers.Tokenizer.from_str(train(kind).to_str())
    tokenizer.enable_truncation(30)
    tokenizer.decoder = DECODERS.get(kind, decoders.ByteLevel())
    if kind == "wordpiece":
        tokenizer.normalizer = normalizers.BertNormalizer()
    elif kind != "unigram":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "bare")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rng, words = random.Random(0), " ".join(SENTENCES).split()[:60] + ODD
    items = [
        ["A " + " ".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(1 + number % 2)]
        for number in range(200)
    ]
    (tmp_path / "items.json").write_text(json.dumps(items))
    code = """
from pathlib import Path
from blockwright.program.notes import Notes
from blockwright.runtime.text import TOKENIZER_INPUTS, Tokenizer

folder, rows = Path(sys.argv[1]), []
ours = Tokenizer((folder / "tokenizer.json").read_bytes(), [*TOKENIZER_INPUTS], Notes())
for parts in json.loads((folder / "items.json").read_text()):
    arrays, whole = ours.encode(*parts), ours.split(parts, len(parts) - 1, 1000, 0)
    arrays += [whole.offsets, whole.words]
    texts = ours.decode(arrays[0].tolist()), ours.join_tokens(whole.tokens)
    rows.append([parts, *(array.tolist() for array in arrays), *texts, ours.start_ids])
print(json.dumps(rows))
"""
    for old, new in zip(*run_with_both(code, tmp_path), strict=True):
        assert new == old, old[0]


def test_pipelines_answer_the_same(run_with_both, tiny_model, tmp_path):
    tags = dict(enumerate(["O", "B-PER", "I-PER"]))
    models = (
        tiny_model("BertForTokenClassification", id2label=tags, initializer_range=0.5),
        tiny_model("BertForQuestionAnswering", initializer_range=0.5),
        save_generator(tmp_path / "generator", "LlamaForCausalLM"),
    )
    files = [tmp_path / f"{number}.bwx" for number in range(len(models))]
    for model, file in zip(models, files, strict=True):
        run_export(ExportSettings(str(model)), file, print)
    code = """
import blockwright as bw

tagger, reader, generator = map(bw.pipeline, sys.argv[2:])
text = sys.argv[1]
entities = [tagger(text, aggregation_strategy=how) for how in ("simple", "first")]
answer = reader(question="Who is it?", context=text)
print(json.dumps([entities, answer, generator.generate(text[:30], max_new_tokens=8).text]))
"""
    old, new = run_with_both(code, " ".join([*SENTENCES[:3], *ODD]), *files)
    assert all(old[0])
    assert new == old
