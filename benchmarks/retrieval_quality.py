"""nDCG@10 of exported embedding models on a search set in BEIR's formats.

    python benchmarks/retrieval_quality.py scifact float.bwx int8.bwx

The folder holds corpus.jsonl, queries.jsonl and qrels.tsv.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

import blockwright as bw

DISCOUNTS = 1 / np.log2(np.arange(2, 12))


def read_texts(path, prefix):
    records = map(json.loads, path.read_text().splitlines())
    return {r["_id"]: prefix + f"{r.get('title', '')} {r['text']}".strip() for r in records}


def embed(program, texts):
    vectors = np.stack([outputs["embedding"] for outputs in program.map(texts)])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def ndcg(ranked, gains):
    best = sorted(gains.values(), reverse=True)[: len(DISCOUNTS)]
    return DISCOUNTS @ [gains.get(name, 0) for name in ranked] / (DISCOUNTS[: len(best)] @ best)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("programs", nargs="+")
    parser.add_argument("--query-prefix", default="")
    parser.add_argument("--document-prefix", default="")
    arguments = parser.parse_args()
    documents = read_texts(arguments.folder / "corpus.jsonl", arguments.document_prefix)
    queries = read_texts(arguments.folder / "queries.jsonl", arguments.query_prefix)
    judged = defaultdict(dict)
    with (arguments.folder / "qrels.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            judged[row["query-id"]][row["corpus-id"]] = int(row["score"])
    for path in arguments.programs:
        program = bw.runtime.load(path)
        scores = embed(program, map(queries.get, judged)) @ embed(program, documents.values()).T
        ranked = np.array([*documents])[np.argsort(-scores)[:, : len(DISCOUNTS)]]
        print(f"{path}: nDCG@10 is {100 * np.mean([*map(ndcg, ranked, judged.values())]):.2f}")
