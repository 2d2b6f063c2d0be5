import re

import pytest
import torch
import transformers

from blockwright.workflows.demo import read_sentences


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Makes a folder that holds a tiny random model of a transformers class, and a tokenizer."""
    words = sorted(set(re.findall(r"\w+", " ".join(read_sentences("calibration.txt")).lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]

    def make(class_name, num_hidden_layers=1, max_position_embeddings=24, **options):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(class_name)
        model_class = getattr(transformers, class_name)
        config = model_class.config_class(
            vocab_size=len(tokens),
            hidden_size=32,
            num_hidden_layers=num_hidden_layers,
            num_attention_heads=2,
            intermediate_size=64,
            max_position_embeddings=max_position_embeddings,
            **options,
        )
        model_class(config).save_pretrained(folder)
        tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
        if class_name.startswith("GPT2"):
            tokenizer.pad_token = None
        tokenizer.save_pretrained(folder)
        return folder

    return make
