"""Trained models' float32 answers beside those of their source libraries, from raw input.

    python benchmarks/source_parity.py DATA FILES [CASE ...]

DATA holds sst2/, scifact/, xquad/ and images/. FILES keeps the exported models for later runs.
transformers 5 has no pipeline for readers, so run that case again with transformers 4.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import transformers

import blockwright as bw

COUNT = 100


def read_sentences(data):
    lines = (data / "sst2/dev.tsv").read_text().splitlines()[1 : COUNT + 1]
    return [line.split("\t")[0] for line in lines]


def read_abstracts(data):
    lines = (data / "scifact/corpus.jsonl").read_text().splitlines()[:20]
    return [json.loads(line)["text"] for line in lines]


def read_paragraphs(data):
    articles = json.loads((data / "xquad/xquad.en.json").read_text())["data"]
    return [paragraph for article in articles for paragraph in article["paragraphs"]]


def embed(name, ours, data):
    from sentence_transformers import SentenceTransformer

    texts = read_sentences(data) + read_abstracts(data)
    return [side.encode(texts, prompt="query: ") for side in (ours, SentenceTransformer(name))]


def rerank(name, ours, data):
    from sentence_transformers import CrossEncoder

    queries, documents = read_sentences(data)[:5], read_abstracts(data)
    return [[side.rank(q, documents) for q in queries] for side in (ours, CrossEncoder(name))]


def choose_labels(name, ours, data):
    texts, labels = read_sentences(data)[:10], ["praise", "complaint", "a summary"]
    theirs = transformers.pipeline("zero-shot-classification", name)
    return [side(texts, candidate_labels=labels) for side in (ours, theirs)]


def find_entities(name, ours, data):
    texts = [paragraph["context"][:1500] for paragraph in read_paragraphs(data)[:COUNT]]
    theirs = transformers.pipeline("ner", name)
    return [side(texts, aggregation_strategy="simple") for side in (ours, theirs)]


def find_answers(name, ours, data):
    paragraphs = read_paragraphs(data)
    contexts = [paragraph["context"] for paragraph in paragraphs]
    questions = [paragraph["qas"][0]["question"] for paragraph in paragraphs]
    theirs = transformers.pipeline("question-answering", name)
    return [side(question=questions, context=contexts) for side in (ours, theirs)]


def label_pictures(name, ours, data):
    paths = sorted(map(str, data.glob("images/*.JPEG")))[:COUNT]
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    theirs = transformers.pipeline("image-classification", name, image_processor=processor)
    return [side(paths) for side in (ours, theirs)]


CASES = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", embed),
    "e5": ("intfloat/e5-small-v2", embed),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", rerank),
    "nli": ("facebook/bart-large-mnli", choose_labels),
    "ner": ("dslim/bert-base-NER", find_entities),
    "reader": ("distilbert/distilbert-base-cased-distilled-squad", find_answers),
    "resnet": ("microsoft/resnet-50", label_pictures),
    "vit": ("google/vit-base-patch16-224", label_pictures),
}


def difference(ours, theirs):
    """The largest between their real numbers. It is infinite if anything else differs."""
    if isinstance(theirs, dict):
        ours, theirs = [ours.get(key) for key in theirs], list(theirs.values())
    if isinstance(theirs, list | np.ndarray):
        is_as_long = len(ours) == len(theirs)
        return max(map(difference, ours, theirs), default=0) if is_as_long else np.inf
    if isinstance(theirs, float | np.floating):
        return abs(ours - theirs)
    return 0 if ours == theirs else np.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("files", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    arguments = parser.parse_args()
    arguments.files.mkdir(exist_ok=True)
    for case in arguments.cases:
        (name, run), path = CASES[case], arguments.files / f"{case}.bwx"
        if not path.exists():
            export = sys.executable, "-m", "blockwright", "export", name, "-o", path
            subprocess.run(export, check=True, capture_output=True)
        if case == "reader" and not hasattr(transformers, "QuestionAnsweringPipeline"):
            print(f"{name}: skipped, since it needs transformers 4")
            continue
        found = np.array(list(map(difference, *run(name, bw.pipeline(path), arguments.data))))
        same = found[np.isfinite(found)]
        print(f"{name}: {len(same)} of {len(found)} are the same, within {same.max():.1e}")


if __name__ == "__main__":
    main()
