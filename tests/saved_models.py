"""Editing the folders that transformers and sentence-transformers save."""

import json

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

LARGE = {"initializer_range": 0.5}


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def save_embedder(folder, *later, pooling="mean", include_prompt=True, **options):
    """Saves the encoder in `folder` again, as sentence-transformers does."""
    torch.manual_seed(1)
    encoder = modules.Transformer(str(folder))
    pooler = modules.Pooling(32, pooling, include_prompt=include_prompt)
    model = SentenceTransformer(modules=[encoder, pooler, *later], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder
