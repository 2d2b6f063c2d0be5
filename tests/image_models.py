"""Tiny random image models with their processors, and pictures for them."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

LABELS = dict(enumerate(["goldfish, Carassius auratus", "hen", "jay", "lion", "fly", "slug"]))
_VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.3,
}
_RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "resample": 3}
_PROCESSORS = {
    "ViT": {"image_processor_type": "ViTImageProcessor", "size": 32},
    "ResNet": {"image_processor_type": "ConvNextImageProcessor", "size": 32, **_IMAGENET},
    "Dinov2": {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 40},
        "crop_size": {"height": 32, "width": 32},
    },
}


def save_image_model(folder, class_name, **options):
    torch.manual_seed(0)
    family = next(name for name in _PROCESSORS if class_name.startswith(name))
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**(_RESNET if family == "ResNet" else _VIT), id2label=LABELS)
    model_class(config, **options).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSORS[family]))
    return folder


def make_picture(seed):
    """Smooth, and of a size and colours of its own."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
    return coarse.resize(rng.integers(20, 90, 2).tolist(), Image.Resampling.BICUBIC)


def save_pictures(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:02}.{'png' if number % 3 else 'JPG'}" for number in range(count)]
    for number, path in enumerate(paths):
        make_picture(number).save(path)
    return paths
