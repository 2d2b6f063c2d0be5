"""A small tokenizer of each kind, trained by the library on our own sentences."""

import functools

import tokenizers
from tokenizers import models, pre_tokenizers, processors, trainers

from blockwright.workflows.demo import read_sentences

SENTENCES = read_sentences("calibration.txt")
SPECIAL = ["[UNK]", "[CLS]", "[SEP]"]
KINDS = {
    "wordpiece": lambda: (
        models.WordPiece(),
        pre_tokenizers.BertPreTokenizer(),
        trainers.WordPieceTrainer,
        processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1)),
    ),
    "bytes": lambda: (
        models.BPE(),
        pre_tokenizers.ByteLevel(),
        trainers.BpeTrainer,
        processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1)),
    ),
    "bare": lambda: (models.BPE(), pre_tokenizers.ByteLevel(), trainers.BpeTrainer, None),
    "unigram": lambda: (
        models.Unigram(),
        pre_tokenizers.Metaspace(),
        functools.partial(trainers.UnigramTrainer, unk_token="[UNK]"),
        processors.TemplateProcessing(
            "$A [SEP]", "$A [SEP] $B:1 [CLS]:1", [("[CLS]", 1), ("[SEP]", 2)]
        ),
    ),
}


@functools.cache
def train(kind):
    model, splitter, trainer, processor = KINDS[kind]()
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    options = {"vocab_size": 400, "special_tokens": SPECIAL, "show_progress": False}
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        options["initial_alphabet"] = splitter.alphabet()
    tokenizer.train_from_iterator(SENTENCES, trainer(**options))
    if processor:
        tokenizer.post_processor = processor
    return tokenizer
