"""Prune a text classifier in each of two ways, and print its accuracy before and after.

    python examples/prune_model.py FOLDER

FOLDER holds train.tsv and dev.tsv, each a header and then rows of `sentence<TAB>label`, as in
GLUE's SST-2. Sentences from train.tsv calibrate the refit; their labels are not used.
"""

import argparse
import copy
import random
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import blockwright as bw


def read_rows(path):
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8").split("\n")[1:], start=2):
        text, tab, label = line.rstrip().rpartition("\t")
        if tab and label.strip().isdecimal():
            rows.append((text, int(label)))
        elif line.strip():
            raise SystemExit(f"{path}, line {number}: expected sentence<TAB>label, got {line!r}")
    if not rows:
        raise SystemExit(f"{path} has no rows below its header")
    return rows


def in_batches(rows, tokenizer, size=32):
    rows = sorted(rows, key=lambda row: len(row[0]))  # similar lengths need little padding
    for start in range(0, len(rows), size):
        texts, labels = zip(*rows[start : start + size], strict=True)
        inputs = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        yield inputs, torch.tensor(labels)


@torch.no_grad()
def accuracy(model, batches):
    hits = [model(**inputs).logits.argmax(dim=-1) == labels for inputs, labels in batches]
    return torch.cat(hits).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    parser.add_argument("--sparsity", type=float, default=0.5)
    parser.add_argument("--block", type=int, nargs=2, default=(16, 1), metavar=("ROWS", "COLS"))
    parser.add_argument("--sentences", type=int, default=1024, help="how many to calibrate on")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    dense = AutoModelForSequenceClassification.from_pretrained(args.model)
    train = read_rows(args.folder / "train.tsv")
    sample = random.Random(0).sample(train, min(args.sentences, len(train)))
    calibration = [inputs for inputs, _ in in_batches(sample, tokenizer)]
    dev = list(in_batches(read_rows(args.folder / "dev.tsv"), tokenizer))

    print(f"dense          {accuracy(dense, dev):.1%}")
    for method in ("magnitude", "least_squares"):
        model = copy.deepcopy(dense)
        bw.sparsify(model, args.sparsity, block=args.block, calibration=calibration, method=method)
        print(f"{method:<14} {accuracy(model, dev):.1%}")


if __name__ == "__main__":
    main()
